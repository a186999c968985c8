"""A model server for the tests: serve.py JOB REPORT_FOLDER [stay]. It reports what it generates."""

import json
import os
import sys
import warnings
from pathlib import Path

import shardfs
import torch

PROMPT = [[11, 50, 23, 7, 90, 41]]


def generate(model):
    prompt = torch.tensor(PROMPT, device=model.device)
    mask = torch.ones_like(prompt)
    settings = {"max_new_tokens": 12, "min_new_tokens": 12, "do_sample": False}
    return model.generate(prompt, attention_mask=mask, **settings)[0].tolist()


def is_attached(tensor):
    """Asks the kernel or the GPU's allocator, not the package, where a pointer leads."""
    address = tensor.data_ptr()
    if tensor.is_cuda:
        own = [(s["address"], s["total_size"]) for s in torch.cuda.memory_snapshot()]
        return not any(start <= address < start + size for start, size in own)
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(word, 16) for word in line.split()[0].split("-"))
        if start <= address < end:
            return "memfd:" in line
    return False


def parts(model):
    named = model.named_parameters(remove_duplicate=False)
    return {name: p.to_local() if hasattr(p, "to_local") else p for name, p in named}


def copies(model):
    return [name for name, part in parts(model).items() if not is_attached(part)]


def main(job, folder, stay=None):
    warnings.filterwarnings("error", "transformers repacks")
    if "RANK" in os.environ:  # NCCL takes ranks on one GPU only if they seem to be on two machines
        os.environ.update(NCCL_HOSTID=f"host{os.environ['RANK']}", NCCL_SOCKET_IFNAME="lo")
    model = shardfs.hf.load_model(job)
    report = {
        "peak": torch.cuda.max_memory_reserved() if model.device.type == "cuda" else 0,
        "device": model.device.type,
        "copies": copies(model),
        "shapes": {name: list(part.shape) for name, part in parts(model).items()},
    }
    while True:
        report["tokens"] = generate(model)
        path = Path(folder, f"{os.environ.get('RANK', os.getpid())}.json")
        path.with_suffix(".part").write_text(json.dumps(report))
        path.with_suffix(".part").replace(path)
        if not stay or not sys.stdin.readline():
            break
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
