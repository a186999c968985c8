"""Measures shardfs beside a plain pinned copy, other loaders and b3sum, all in one run."""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import data
import peers
import shardfs
import torch
from daemon import Mount, mounted


@dataclass
class Bench:
    folder: Path
    files: list[Path]
    gigabytes: float
    repeats: int

    @property
    def checkpoint(self) -> Path:
        return self.files[0].parent

    @property
    def size(self) -> int:
        return sum(file.stat().st_size for file in self.files)

    def median(self, measure: Callable[[], float]) -> float:
        return statistics.median(measure() for _ in range(self.repeats))


def row(label: str, value: str, ratio: str = "") -> None:
    print(f"  {label:<44}{value:>12}   {ratio}", flush=True)


def rate_row(label: str, rate: float, reference: float, of: str) -> None:
    row(label, f"{rate / 1e9:.2f} GB/s", f"{rate / reference:.2f} of {of}")


def timed(command: str) -> float:
    start = time.perf_counter()
    subprocess.run(command, shell=True, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def copy_rate(bench: Bench, on_gpu: bool) -> float:
    source = torch.randint(0, 256, (1 << 30,), dtype=torch.uint8)
    source = source.pin_memory() if on_gpu else source
    target = source.to(peers.DEVICE, copy=True)

    def copy() -> float:
        start = time.perf_counter()
        for _ in range(4):
            target.copy_(source, non_blocking=True)
        peers.synchronize()
        return time.perf_counter() - start

    return 4 * len(source) / bench.median(copy)


def peer_rates(bench: Bench, mount: Mount, cold: bool = False) -> dict[str, float]:
    with mount.job(bench.checkpoint) as (job, _):
        ours = peers.fingerprint(shardfs.attach(job))
    rates = {}
    for name, (module, needs_gpu, _) in peers.PEERS.items():
        if not importlib.util.find_spec(module) or (needs_gpu and not mount.on_gpu):
            continue
        repeats = 1 if cold else min(bench.repeats, 3)
        command = [sys.executable, peers.__file__, name, str(repeats), *map(str, bench.files)]
        ran = subprocess.run(
            command, capture_output=True, text=True, env=os.environ | {"COLD": "1" * cold}
        )
        if ran.returncode:
            row(name, "failed", ran.stderr.strip().splitlines()[-1][:200])
            continue
        report = json.loads(ran.stdout.splitlines()[-1])
        if report["fingerprint"] != ours:
            raise SystemExit(f"{name} and shardfs loaded different tensors")
        rates[name] = bench.size / statistics.median(report["seconds"])
    return rates


def load(bench: Bench, mount: Mount) -> None:
    """A cached load, from the write of `run` to the return of `wait`."""
    first = bench.size / mount.seconds(bench.checkpoint)
    later = bench.size / bench.median(lambda: mount.seconds(bench.checkpoint))
    limit, of = copy_rate(bench, mount.on_gpu), "the pinned copy" if mount.on_gpu else "the copy"
    row("mounting", f"{mount.seconds_to_mount:.2f} s")
    row("pinned copy" if mount.on_gpu else "copy in memory", f"{limit / 1e9:.2f} GB/s")
    rate_row("shardfs, first load after mounting", first, limit, of)
    rate_row("shardfs", later, limit, of)
    seconds = bench.median(lambda: mount.seconds(bench.checkpoint, "tp=4", "dtype=f16"))
    rate_row("shardfs, tp=4 and cast to F16", bench.size / seconds, later, "shardfs")
    experts = data.write_checkpoint(
        bench.folder / "experts", data.expert_shapes(bench.gigabytes, 20_000)
    )
    data.flush(experts)
    seconds = bench.median(lambda: mount.seconds(experts[0].parent))
    rate_row(
        "shardfs, 20,000 tensors",
        sum(f.stat().st_size for f in experts) / seconds,
        later,
        "shardfs",
    )
    for file in experts:
        file.unlink()


def others(bench: Bench, mount: Mount) -> None:
    """The installed loaders, cached. None of them hashes."""
    ours = bench.size / bench.median(lambda: mount.seconds(bench.checkpoint))
    row("shardfs", f"{ours / 1e9:.2f} GB/s")
    for name, rate in peer_rates(bench, mount).items():
        rate_row(name, rate, ours, "shardfs")


def attach(bench: Bench, mount: Mount) -> None:
    """Attaching 300 tensors, in a process that has its framework ready."""
    files = data.write_checkpoint(bench.folder / "attach", data.expert_shapes(1, 300))
    torch.zeros(1, device=peers.DEVICE)
    with mount.job(files[0].parent) as (job, _):

        def once() -> float:
            start = time.perf_counter()
            tensors = shardfs.attach(job)
            seconds = time.perf_counter() - start
            del tensors
            return seconds

        row("the first time", f"{once() * 1e3:.1f} ms")
        row("later", f"{bench.median(once) * 1e3:.1f} ms")


def digest(bench: Bench, mount: Mount) -> None:
    """op=digest of cached files beside b3sum. The ratios are of time."""
    small = bench.folder / "small"
    data.write_small_files(small, 100_000)
    # With a long limit on arguments and short names, all the files go to one process.
    inputs = {
        "large files": (bench.checkpoint, f"b3sum {bench.checkpoint}/*"),
        "100,000 small files": (small, f"cd {small} && ulimit -s unlimited && b3sum */*"),
    }
    with mounted(bench.folder / "host", "--host-adapters", "1") as host:
        for label, (path, command) in inputs.items():
            theirs = statistics.median(timed(command) for _ in range(bench.repeats))
            row(f"{label}: b3sum", f"{theirs:.3f} s")
            for where, used in {"GPU": mount, "host adapter": host}.items():
                if used is host or used.on_gpu:
                    ours = statistics.median(
                        used.seconds("op=digest", path) for _ in range(bench.repeats)
                    )
                    row(
                        f"{label}: shardfs, {where}",
                        f"{ours:.3f} s",
                        f"{ours / theirs:.2f} of b3sum",
                    )


def cold(bench: Bench, mount: Mount) -> None:
    """One load of each from disk."""
    data.evict(bench.files)
    ours = bench.size / mount.seconds(bench.checkpoint)
    row("shardfs", f"{ours / 1e9:.2f} GB/s")
    for name, rate in peer_rates(bench, mount, cold=True).items():
        rate_row(name, rate, ours, "shardfs")


CASES = {case.__name__: case for case in (load, attach, digest, others, cold)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; all by default")
    parser.add_argument(
        "--dir", help="where to generate the inputs; the temporary folder by default"
    )
    parser.add_argument(
        "--gigabytes", type=float, default=8, help="the least size of the checkpoint"
    )
    parser.add_argument("--repeats", type=int, default=5, help="runs to take the median of")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - CASES.keys():
        parser.error(f"no such case: {', '.join(unknown)}")

    with tempfile.TemporaryDirectory(dir=arguments.dir, prefix="shardfs-bench-") as name:
        folder = Path(name)
        files = data.write_checkpoint(folder / "llama", data.llama_shapes(arguments.gigabytes))
        data.flush(files)
        bench = Bench(folder, files, arguments.gigabytes, arguments.repeats)
        with mounted(folder) as mount:
            adapter = mount.path / "gpus" / ("cuda0" if mount.on_gpu else "host0")
            kind = subprocess.check_output(["findmnt", "-no", "FSTYPE", "-T", folder], text=True)
            print(
                f"{bench.size / 1e9:.1f} GB of BF16 in {len(files)} files on {kind.split()[-1]}; "
                f"{(adapter / 'name').read_text().strip()}; {len(os.sched_getaffinity(0))} CPUs; "
                f"medians of {bench.repeats}"
            )
            for name, case in CASES.items():
                if name in arguments.cases or not arguments.cases:
                    print(f"{name}: {case.__doc__}", flush=True)
                    case(bench, mount)


if __name__ == "__main__":
    main()
