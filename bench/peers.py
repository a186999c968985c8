"""Other loaders. Each runs in a process of its own: peers.py NAME REPEATS FILE...

It prints its times, which leave out imports and CUDA's start, and a fingerprint of its tensors.
"""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import data
import torch

Tensors = dict[str, torch.Tensor]
DEVICE = "cuda:0" if torch.cuda.is_available() else "cpu"


def _load_file(path: str) -> Tensors:
    from safetensors.torch import load_file

    tensors = load_file(path, device=DEVICE)
    # On the host it only maps the file, and a load has to read it.
    return {k: v.clone() for k, v in tensors.items()} if DEVICE == "cpu" else tensors


def safetensors_plain(files: list[str]) -> Iterator[Tensors]:
    yield {k: v for file in files for k, v in _load_file(file).items()}


def safetensors_threads(files: list[str]) -> Iterator[Tensors]:
    with ThreadPoolExecutor(len(files)) as pool:
        yield {k: v for part in pool.map(_load_file, files) for k, v in part.items()}


def fastsafetensors(files: list[str]) -> Iterator[Tensors]:
    from fastsafetensors import fastsafe_open

    with fastsafe_open(filenames=files, nogds=True, device=DEVICE) as opened:
        names = opened.keys()
        yield {name: opened.get_tensor(name) for name in names}


def instanttensor(files: list[str]) -> Iterator[Tensors]:
    from instanttensor import safe_open

    with safe_open(files, framework="pt", device=0) as opened:
        yield dict(opened.tensors())


def runai(files: list[str]) -> Iterator[Tensors]:
    from runai_model_streamer import SafetensorsStreamer

    with SafetensorsStreamer() as streamer:
        streamer.stream_files(files)
        yield {name: tensor.to(DEVICE, copy=True) for name, tensor in streamer.get_tensors()}


# The module that must be installed, whether it needs a GPU, and the loader.
PEERS: dict[str, tuple[str, bool, Callable[[list[str]], Iterator[Tensors]]]] = {
    "safetensors": ("safetensors", False, safetensors_plain),
    "safetensors, a thread a file": ("safetensors", False, safetensors_threads),
    "fastsafetensors": ("fastsafetensors", False, fastsafetensors),
    "instanttensor": ("instanttensor", True, instanttensor),
    "runai-model-streamer": ("runai_model_streamer", False, runai),
}


def synchronize() -> None:
    if DEVICE != "cpu":
        torch.cuda.synchronize()


def fingerprint(tensors: Tensors) -> dict[str, int]:
    """A sum for each tensor that depends on every byte, and on the order of its rows."""
    sums = {}
    for name, tensor in tensors.items():
        rows = tensor.view(torch.int64).reshape(-1, tensor.shape[-1] // 4).sum(1)
        sums[name] = int((rows * torch.arange(1, 2 * len(rows), 2, device=rows.device)).sum())
    return sums


def main(name: str, repeats: str, *files: str) -> None:
    module, _, loader = PEERS[name]
    importlib.import_module(module)
    torch.zeros(1, device=DEVICE)
    times = []
    for repeat in range(int(repeats)):
        if os.environ.get("COLD"):
            data.evict([Path(file) for file in files])
        else:
            data.cache([Path(file) for file in files])
        start = time.perf_counter()
        with contextlib.contextmanager(loader)(list(files)) as tensors:
            synchronize()
            times.append(time.perf_counter() - start)
            if repeat == 0:
                sums = fingerprint(tensors)
        del tensors
    print(json.dumps({"seconds": times, "fingerprint": sums}))


if __name__ == "__main__":
    main(*sys.argv[1:])
