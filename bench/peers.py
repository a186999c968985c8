"""Other loaders, each set up as its documents advise and run in a process of its own.

Imports, CUDA's start and a first small load are left out of their times."""

from __future__ import annotations

import contextlib
import importlib.util
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import data
import shardfs
import torch
from report import Bench, row

Tensors = dict[str, torch.Tensor]
Result = TypeVar("Result")
DEVICE = "cuda:0" if torch.cuda.device_count() else "cpu"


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
        streamer.stream_files(files, device=DEVICE)
        yield {name: tensor.to(DEVICE) for name, tensor in streamer.get_tensors()}


@dataclass
class Peer:
    module: str
    load: Callable[[list[str]], Iterator[Tensors]]
    # Each way is a setting of the environment. The fastest counts.
    cached: tuple[str, ...] = ("",)
    cold: tuple[str, ...] = ("",)
    needs_gpu: bool = False


_KEEP = "INSTANTTENSOR_CACHE_BUFFER=1"
PEERS = {
    "safetensors": Peer("safetensors", safetensors_plain),
    "safetensors, a thread a file": Peer("safetensors", safetensors_threads),
    "fastsafetensors": Peer("fastsafetensors", fastsafetensors, ("FASTSAFETENSORS_ODIRECT=0",)),
    "instanttensor": Peer(
        "instanttensor",
        instanttensor,
        (f"{_KEEP} INSTANTTENSOR_BACKEND=BUFFERED", f"{_KEEP} INSTANTTENSOR_BACKEND=MMAP"),
        (_KEEP,),
        needs_gpu=True,
    ),
    "runai-model-streamer": Peer(
        "runai_model_streamer",
        runai,
        (
            "RUNAI_STREAMER_FS_STRATEGY=sync_buffered",
            "RUNAI_STREAMER_FS_STRATEGY=io_uring_buffered",
        ),
    ),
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


def in_new_process(function: Callable[..., Result], *arguments: Any) -> Result:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "numpy"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *arguments).result()


def attach_seconds(job: Path) -> float:
    torch.zeros(1, device=DEVICE)
    start = time.perf_counter()
    tensors = shardfs.attach(job)
    seconds = time.perf_counter() - start
    del tensors
    return seconds


def _measure(name: str, way: str, bench: Bench, cold: bool) -> tuple[float, dict[str, int]]:
    os.environ.update(setting.partition("=")[::2] for setting in way.split())
    loader, times = contextlib.contextmanager(PEERS[name].load), []
    torch.zeros(1, device=DEVICE)
    with loader([str(file) for file in (bench.folder / "warm").glob("*.safetensors")]):
        synchronize()
    if not cold:
        data.cache(bench.files)
    for _ in range(1 if cold else min(bench.repeats, 3)):
        if cold:
            data.evict(bench.files)
        start = time.perf_counter()
        with loader([str(file) for file in bench.files]) as tensors:
            synchronize()
            times.append(time.perf_counter() - start)
            sums = fingerprint(tensors)
        del tensors
        torch.cuda.empty_cache()  # so that each load allocates its memory, as each job does
    return statistics.median(times), sums


def rates(bench: Bench, sums: dict[str, int], cold: bool) -> Iterator[tuple[str, float]]:
    """Of the loaders that are installed. Each must give the tensors that have these sums."""
    if not (bench.folder / "warm").exists():
        data.write_checkpoint(bench.folder / "warm", data.expert_shapes(0.1, 16))
    for name, peer in PEERS.items():
        if bench.peers and name not in bench.peers:
            continue
        if not importlib.util.find_spec(peer.module) or (peer.needs_gpu and DEVICE == "cpu"):
            continue
        times = []
        for way in peer.cold if cold else peer.cached:
            try:
                seconds, theirs = in_new_process(_measure, name, way, bench, cold)
            except Exception as error:
                row(name, "failed", f"{way} {error!r:.200}")
                continue
            if theirs != sums:
                raise SystemExit(f"{name} and shardfs loaded different tensors")
            times.append(seconds)
        if times:
            yield name, bench.size / min(times)
