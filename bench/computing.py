"""op=compute and lora=, beside PyTorch. Kernel time runs from first launch to last end."""

from __future__ import annotations

import json
import time
from collections.abc import Callable
from functools import partial

import peers
import shardfs
import torch
from daemon import Mount
from report import Bench, rate_row, row, time_row
from safetensors.torch import save_file


def _torch_seconds(work: Callable[[], object]) -> float:
    time.sleep(0.1)  # as before a job, so that both find the GPU equally cool
    peers.synchronize()
    start = time.perf_counter()
    kept = work()
    peers.synchronize()
    seconds = time.perf_counter() - start
    del kept
    return seconds


def _kernel_seconds(mount: Mount, whole: list[float], *lines: object) -> float:
    time.sleep(0.1)
    with mount.job(*lines) as (job, seconds):
        whole.append(seconds)
        return float(json.loads((job / "result.json").read_text())["kernel_seconds"])


def _compare(bench: Bench, mount: Mount, line: str, eager: Callable[[], object]) -> float:
    whole: list[float] = []
    ours = partial(_kernel_seconds, mount, whole, "op=compute", line)
    ours(), _torch_seconds(eager)
    kernels, theirs = bench.medians(ours, partial(_torch_seconds, eager))
    time_row("  PyTorch", theirs)
    row("  shardfs's kernels", f"{kernels * 1e3:.2f} ms", f"{theirs / kernels:.2f}x as fast")
    time_row("  the whole job", sorted(whole[1:])[len(whole[1:]) // 2])
    time_row("  the whole job, the first time", whole[0])
    return kernels


def _average(bench: Bench, mount: Mount) -> None:
    print("  0.5 * a + 0.5 * b, over two copies of the checkpoint")
    with (
        mount.job(bench.checkpoint, name="a") as (one, _),
        mount.job(bench.checkpoint, name="b") as (two, _),
    ):
        a, b = shardfs.attach(one), shardfs.attach(two)
        line = "let * = 0.5 * {a:*} + 0.5 * {b:*}"
        kernels = _compare(bench, mount, line, lambda: [0.5 * a[k] + 0.5 * b[k] for k in a])
    source = torch.randint(0, 1 << 62, (bench.size // 16,), device=peers.DEVICE)
    target = source.clone()
    copying = 2 * source.nbytes / bench.median(lambda: _torch_seconds(lambda: target.copy_(source)))
    rate_row("  a copy on the device, read and written", copying)
    rate_row("  the kernels, read and written", 3 * bench.size / kernels, copying, "the copy")


def _product(bench: Bench, mount: Mount) -> None:
    side = 16384 if mount.on_gpu else 256
    print(f"  a BF16 product of two matrices of side {side}")
    path = bench.folder / "matrices.safetensors"
    save_file({k: torch.randn(side, side, device=peers.DEVICE).bfloat16() for k in "ab"}, path)
    with mount.job(path, name="m") as (job, _):
        a, b = shardfs.attach(job).values()
        _compare(bench, mount, "let c = matmul({m:a}, {m:b})", lambda: a @ b)
    path.unlink()


def _lora(bench: Bench, mount: Mount) -> None:
    print("  a LoRA of rank 16 on every projection")
    folder, tensors = bench.folder / "lora", {}
    folder.mkdir()
    with mount.job(bench.checkpoint) as (job, _):
        shapes = {k: v.shape for k, v in shardfs.attach(job).items() if "_proj" in k}
    for name, (rows, columns) in shapes.items():
        tensors[name.replace(".weight", ".lora_A.weight")] = torch.randn(16, columns)
        tensors[name.replace(".weight", ".lora_B.weight")] = torch.randn(rows, 16)
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 16, "lora_alpha": 32}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    plain, merged = bench.medians(
        lambda: mount.load(bench.checkpoint), lambda: mount.load(bench.checkpoint, f"lora={folder}")
    )
    time_row("  the load with it", merged, plain, "the time without")


def compute(bench: Bench, mount: Mount) -> None:
    """Arithmetic on resident tensors, beside eager PyTorch on the same memory."""
    for case in (_average, _product, _lora):
        case(bench, mount)
        torch.cuda.empty_cache()
