"""Loads from the disk, beside the best direct read of the same files."""

from __future__ import annotations

import mmap
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import data
import peers
from daemon import Mount
from report import Bench, rate_row, time_row

_MIB = 1 << 20
_WAYS = [(4, 16 * _MIB), (16, 4 * _MIB), (48, 2 * _MIB), (64, _MIB // 2)]


def _direct_read(files: list[Path], threads: int, size: int) -> float:
    fds = [os.open(file, os.O_RDONLY | os.O_DIRECT) for file in files]
    blocks = [(fd, at) for fd in fds for at in range(0, os.fstat(fd).st_size, size)]

    def read(first: int) -> None:
        with mmap.mmap(-1, size, mmap.MAP_PRIVATE) as buffer:
            buffer.madvise(mmap.MADV_HUGEPAGE)
            for fd, at in blocks[first::threads]:
                os.preadv(fd, [buffer], at)

    start = time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(read, range(threads)))
    seconds = time.perf_counter() - start
    for fd in fds:
        os.close(fd)
    return seconds


def cold(bench: Bench, mount: Mount) -> None:
    """From the disk. The best of four ways to read directly is then measured beside shardfs."""
    half = bench.files[len(bench.files) // 2 :]

    def load(evicted: list[Path], *lines: object) -> float:
        data.evict(evicted)
        return mount.load(*lines)

    # First, while the other half is still cached.
    alone, mixed = bench.medians(lambda: load(half, *half), lambda: load(half, bench.checkpoint))
    time_row("the cold half alone", alone)
    time_row("half cached", mixed, alone, "that time")
    best = min(_WAYS, key=lambda way: _direct_read(bench.files, *way))
    direct, ours = bench.medians(
        lambda: _direct_read(bench.files, *best), lambda: load(bench.files, bench.checkpoint)
    )
    rate_row(f"direct read, {best[0]} threads of {best[1] >> 10} KiB", bench.size / direct)
    rate_row("shardfs", bench.size / ours, bench.size / direct, "the direct read")


def cold_others(bench: Bench, mount: Mount) -> None:
    """The installed loaders, from the disk."""
    peers.print_rates(peers.rates(bench, mount, cold=True))
