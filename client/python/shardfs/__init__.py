"""Attach to model weights that a shardfs mount keeps resident."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

from . import _frameworks, _jobs, _protocol
from ._errors import JobFailed, ShardfsError
from ._jobs import StrPath, submit, wait

__all__ = ["JobFailed", "ShardfsError", "attach", "load", "submit", "wait"]


def attach(
    job_dir: StrPath, rank: int = 0, framework: str = "pt", timeout: float | None = None
) -> dict[str, Any]:
    """Return one rank of a finished job as tensors that share its resident memory.

    `framework` is "pt" for PyTorch, or "np" for NumPy on host adapters. A tensor whose type the
    framework lacks comes as flat bytes. With `timeout`, wait that many seconds for the job to
    appear and finish. The memory stays attached until the last of the tensors is freed.
    GPU tensors are read-only: clone one before changing it.
    """
    convert = _frameworks.converter(framework)
    if timeout is not None:
        wait(job_dir, timeout)
    return convert(_protocol.Rank(os.fspath(job_dir), rank))


def load(
    mount: StrPath,
    name: str,
    paths: StrPath | Iterable[StrPath],
    *,
    rank: int = 0,
    framework: str = "pt",
    timeout: float | None = None,
    **options: object,
) -> dict[str, Any]:
    """Submit a load, wait for it and attach. If the job is there already, only attach.

    Each option becomes a line of the manifest, or with a list, a line for each item.
    """
    _frameworks.converter(framework)
    job_dir = _jobs.submit(mount, name, paths, **options)
    wait(job_dir, timeout)
    return attach(job_dir, rank, framework)
