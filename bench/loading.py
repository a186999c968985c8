"""Loads from the page cache. Each is timed until a client has the tensors."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import data
import delays
import peers
import torch
from daemon import Mount, mounted
from report import Bench, rate_row, row, time_row, timed

_MULTIPLIER = """
import select, torch
square = torch.randn(8192, 8192, dtype=torch.bfloat16, device="cuda")
print((square @ square)[0, 0].item(), flush=True)
while not select.select([0], [], [], 0)[0]:
    for _ in range(50):
        square @ square
    torch.cuda.synchronize()
"""


class PinnedCopy:
    """The limit: a copy from pinned memory to the GPU, or within host memory.

    Some machines feed the bus faster from the CPU's cache than from memory, so the faster of a
    large buffer and a small, freshly written one counts."""

    size = 2 << 30

    def __init__(self) -> None:
        on_gpu = peers.DEVICE != "cpu"
        sizes = (1 << 30, 32 << 20) if on_gpu else (1 << 30,)
        self.sources = [torch.ones(size, dtype=torch.uint8, pin_memory=on_gpu) for size in sizes]
        self.target = self.sources[0].to(peers.DEVICE, copy=True)

    def _seconds(self, source: torch.Tensor) -> float:
        source.numpy()[:] += 1
        target, start = self.target[: len(source)], time.perf_counter()
        for _ in range(self.size // len(source)):
            target.copy_(source, non_blocking=True)
        peers.synchronize()
        return time.perf_counter() - start

    def seconds(self) -> float:
        return min(map(self._seconds, self.sources))


def load(bench: Bench, mount: Mount) -> None:
    """A cached load, beside the rate of a pinned copy."""
    copy = PinnedCopy()
    mountings: list[float] = []

    def on_a_new_mount() -> float:
        with mounted(bench.folder / "new") as new:
            mountings.append(new.seconds_to_mount)
            return new.load(bench.checkpoint)

    mount.load(bench.checkpoint)
    first, later, copying = bench.medians(
        on_a_new_mount, lambda: mount.load(bench.checkpoint), copy.seconds
    )
    bench.rates |= {"pinned copy": copy.size / copying, "shardfs": bench.size / later}
    time_row("mounting, with no other mount", mount.seconds_to_mount)
    time_row("mounting beside that one", statistics.median(mountings))
    rate_row("pinned copy", copy.size / copying)
    rate_row("shardfs", bench.size / later, copy.size / copying, "the pinned copy")
    rate_row("the first load after mounting", bench.size / first, bench.size / later, "later ones")


def _sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return f"SHA256 ({path}) = {digest.hexdigest()}"


def kinds(bench: Bench, mount: Mount) -> None:
    """Other kinds of cached load, beside the plain one."""
    experts = data.write_checkpoint(
        bench.folder / "experts", data.expert_shapes(bench.gigabytes, 20_000)
    )
    data.flush(experts)
    for _ in range(2):
        data.cache(experts)
    with ThreadPoolExecutor() as pool:
        sums = list(pool.map(_sha256, bench.files))
    unseen = mount.load(*sums)
    plain, split, seen, small, resident = bench.medians(
        lambda: mount.load(bench.checkpoint),
        lambda: mount.load(bench.checkpoint, "tp=4", "dtype=f16", ranks=4),
        lambda: mount.load(*sums),
        lambda: mount.load(experts[0].parent),
        lambda: mount.seconds(experts[0].parent),
    )
    rate = bench.size / plain
    rate_row("plain", rate)
    rate_row("tp=4 and cast to F16", bench.size / split, rate, "plain")
    rate_row("a SHA-256 seen before", bench.size / seen, rate, "plain")
    rate_row("a SHA-256 not seen before", bench.size / unseen, rate, "plain")
    size = sum(file.stat().st_size for file in experts)
    rate_row("20,000 tensors", size / small, rate, "plain")
    rate_row("20,000 tensors, without attaching", size / resident, rate, "plain")
    shutil.rmtree(experts[0].parent)


def _four_at_once(bench: Bench, mount: Mount, spreads: list[float]) -> float:
    time.sleep(0.2)
    with ThreadPoolExecutor(4) as pool:
        spans = list(pool.map(lambda i: mount.span(bench.checkpoint, name=f"job{i}"), range(4)))
    times = [end - start for start, end in spans]
    spreads.append(min(times) / max(times))
    return max(end for _, end in spans) - min(start for start, _ in spans)


def _cpu_seconds(mount: Mount) -> dict[Path, float]:
    """By thread, since some end between two readings."""
    found = {}
    for pid in mount.processes():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            for path in Path(f"/proc/{pid}/task").glob("*/schedstat"):
                found[path] = int(path.read_text().split()[0]) / 1e9
    return found


def _delays(bench: Bench, mount: Mount) -> list[list[float]]:
    """The sorted times, during loads, of reading an attribute and of a bare exchange."""
    command = [sys.executable, delays.__file__, str(mount.adapter / "resident")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as reader:
        assert reader.stdout
        reader.stdout.readline()
        spans = [mount.span(bench.checkpoint) for _ in range(3 * bench.repeats)]
        timings = json.loads(reader.communicate()[0])
    return [
        sorted(seconds for at, seconds in times if any(a < at < b for a, b in spans))
        for times in timings
    ]


def sharing(bench: Bench, mount: Mount) -> None:
    """Four loads at once, an attribute read during a load, and an idle mount."""
    spreads: list[float] = []
    one, four = bench.medians(
        lambda: mount.load(bench.checkpoint), lambda: _four_at_once(bench, mount, spreads)
    )
    rate_row("four jobs at once, in all", 4 * bench.size / four, bench.size / one, "one job")
    row("the fastest one's time over the slowest's", f"{statistics.median(spreads):.2f}")

    attribute, echo = _delays(bench, mount)
    time_row(f"an attribute, median of {len(attribute)} reads", statistics.median(attribute))
    time_row("an attribute, 99th percentile", attribute[len(attribute) * 99 // 100])
    time_row("as many turns over a pipe, 99th percentile", echo[len(echo) * 99 // 100])

    time.sleep(1)
    before = _cpu_seconds(mount)
    time.sleep(3)
    used = sum(seconds - before.get(thread, 0) for thread, seconds in _cpu_seconds(mount).items())
    row("an idle mount", f"{used / 3:.3%}", "of one CPU")


def busy(bench: Bench, mount: Mount) -> None:
    """A cached load while another process keeps the GPU busy."""
    if not mount.on_gpu:
        row("left out", "no GPU")
        return
    alone = bench.size / bench.median(lambda: mount.load(bench.checkpoint))
    command = [sys.executable, "-c", _MULTIPLIER]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        assert other.stdout
        if not other.stdout.readline():
            raise SystemExit("the other process could not use the GPU")
        found = peers.rates(replace(bench, peers=["instanttensor"]), mount, cold=False)
    rate_row("shardfs alone", alone)
    peers.print_rates(found)


def others(bench: Bench, mount: Mount) -> None:
    """The installed loaders, cached. None of them hashes."""
    found = peers.rates(bench, mount, cold=False)
    peers.print_rates(found)
    bench.rates |= found
    if "safetensors" in found:
        with mount.job(bench.checkpoint) as (job, _):
            attaching = bench.median(lambda: peers.in_new_process(peers.attach_seconds, job))
        plain = bench.size / found["safetensors"]
        row(
            "a new process attaches",
            f"{attaching * 1e3:.2f} ms",
            f"{plain / attaching:.0f}x safetensors",
        )


def host(bench: Bench, _: Mount) -> None:
    """A cached load into host memory, beside b3sum and then a copy to tmpfs. Ratios are of time."""

    def by_hand() -> float:
        with tempfile.TemporaryDirectory(dir="/dev/shm") as target:
            return timed(
                f"cd {bench.checkpoint} && b3sum *.safetensors && cp *.safetensors {target}"
            )

    with mounted(bench.folder / "host", "--host-adapters", "1") as mount:
        ours, theirs = bench.medians(lambda: mount.load(bench.checkpoint), by_hand, most=3)
    time_row(f"b3sum and cp, {len(os.sched_getaffinity(0))} CPUs", theirs)
    time_row("shardfs", ours, theirs, "that")
