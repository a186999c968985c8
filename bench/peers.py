"""Other loaders, each set up as its documents advise and run in a process of its own.

Imports, CUDA's start and a first small load are left out of their times."""

from __future__ import annotations

import contextlib
import importlib.util
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import data
import shardfs
import torch
from daemon import PAUSE, Mount
from report import Bench, rate_row, row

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
    reuses_memory: bool = False  # that PyTorch kept from a load just before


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
PEERS["instanttensor, reusing memory"] = replace(
    PEERS["instanttensor"], cold=(), reuses_memory=True
)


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


def _new_process() -> ProcessPoolExecutor:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "numpy"])
    return ProcessPoolExecutor(1, context)


def in_new_process(function: Callable[..., Result], *arguments: Any) -> Result:
    with _new_process() as process:
        return process.submit(function, *arguments).result()


def attach_seconds(job: Path) -> float:
    torch.zeros(1, device=DEVICE)
    start = time.perf_counter()
    tensors = shardfs.attach(job)
    seconds = time.perf_counter() - start
    del tensors
    return seconds


def _start(name: str, way: str, files: list[Path]) -> None:
    os.environ.update(setting.partition("=")[::2] for setting in way.split())
    torch.zeros(1, device=DEVICE)
    with contextlib.contextmanager(PEERS[name].load)(list(map(str, files))):
        synchronize()


def _load(name: str, files: list[Path]) -> tuple[float, dict[str, int]]:
    peer = PEERS[name]
    for _ in range(1 + peer.reuses_memory):
        start = time.perf_counter()
        with contextlib.contextmanager(peer.load)(list(map(str, files))) as tensors:
            synchronize()
            seconds = time.perf_counter() - start
            sums = fingerprint(tensors)
        del tensors
    torch.cuda.empty_cache()  # so that the next load allocates its memory, as each job does
    return seconds, sums


def _ways(bench: Bench, cold: bool) -> Iterator[tuple[str, str]]:
    for name, peer in PEERS.items():
        usable = importlib.util.find_spec(peer.module) and not (peer.needs_gpu and DEVICE == "cpu")
        if usable and (name in bench.peers or not bench.peers):
            yield from ((name, way) for way in (peer.cold if cold else peer.cached))


def rates(bench: Bench, mount: Mount, cold: bool) -> dict[str, float]:
    """Of shardfs and the installed loaders, which take turns. All must give the same tensors."""
    with mount.job(bench.checkpoint) as (job, _):
        (job / "ctl").write_text("verify\n")
        sums = fingerprint(shardfs.attach(job))
    warm = bench.folder / "warm"
    if not warm.exists():
        data.write_checkpoint(warm, data.expert_shapes(0.1, 16))

    def measure(name: str, process: ProcessPoolExecutor | None) -> float:
        if cold:
            data.evict(bench.files)
        if not process:
            return mount.load(bench.checkpoint)
        time.sleep(PAUSE)
        seconds, theirs = process.submit(_load, name, bench.files).result()
        if theirs != sums:
            raise SystemExit(f"{name} and shardfs loaded different tensors")
        return seconds

    with contextlib.ExitStack() as stack:
        loaders: list[tuple[str, ProcessPoolExecutor | None]] = [("shardfs", None)]
        for name, way in _ways(bench, cold):
            process = stack.enter_context(_new_process())
            started = process.submit(_start, name, way, sorted(warm.glob("*.safetensors")))
            if error := started.exception():
                row(name, "failed", f"{way} {error!r:.200}")
            else:
                loaders.append((name, process))
        times = bench.medians(*(partial(measure, *loader) for loader in loaders))
    best: dict[str, float] = {}
    for (name, _), seconds in zip(loaders, times, strict=True):
        best[name] = max(best.get(name, 0), bench.size / seconds)
    return best


def print_rates(found: dict[str, float]) -> None:
    for name, rate in found.items():
        rate_row(name, rate, found["shardfs"], "" if name == "shardfs" else "shardfs")
