"""op=digest beside b3sum."""

from __future__ import annotations

from functools import partial

import data
from daemon import Mount, mounted
from report import Bench, time_row, timed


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
        mounts = {"GPU": mount} if mount.on_gpu else {}
        for label, (path, command) in inputs.items():
            theirs = bench.median(partial(timed, command))
            time_row(f"{label}: b3sum", theirs)
            for where, used in (mounts | {"host adapter": host}).items():
                ours = bench.median(partial(used.seconds, "op=digest", path))
                time_row(f"{label}: shardfs, {where}", ours, theirs, "b3sum")
