"""Keeps Gloo's threads from aborting the process as it exits.

They outlive destroy_process_group, and take the GIL to free a finished collective's tensors. If
Python has begun to finalize by then, the process ends with SIGABRT.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import time
from pathlib import Path

_LIMIT_SECONDS = 5


@functools.cache
def settle_at_exit() -> None:
    atexit.register(_settle)


def _settle() -> None:
    """Looks twice, since a thread that waits for the GIL also seems idle."""
    deadline, idle_looks = time.monotonic() + _LIMIT_SECONDS, 0
    while idle_looks < 2 and time.monotonic() < deadline:
        time.sleep(0.005)
        idle_looks = 0 if _is_busy() else idle_looks + 1


def _is_busy() -> bool:
    for path in Path("/proc/self/task").glob("*/stat"):
        with contextlib.suppress(OSError):  # the thread has ended
            _, is_gloo, state = path.read_bytes().partition(b"(pt_gloo_runloop) ")
            if is_gloo and not state.startswith(b"S"):
                return True
    return False
