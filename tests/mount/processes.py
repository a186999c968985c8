"""Looks at a mount's processes. Helpers come and go by themselves, so any pid may be gone by the
time it is used."""

import contextlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

GONE = FileNotFoundError, ProcessLookupError
PF_FORKNOEXEC = 0x40
T = TypeVar("T")


def look_at(pids: Iterable[int], look: Callable[[Path], T]) -> dict[int, T]:
    """What `look` makes of each one's folder in /proc, by pid, for those that are still there."""
    found = {}
    for pid in pids:
        with contextlib.suppress(*GONE):
            found[pid] = look(Path(f"/proc/{pid}"))
    return found


def read_each(pids: Iterable[int], name: str) -> dict[int, str]:
    return look_at(pids, lambda folder: os.fsdecode((folder / name).read_bytes()))


def signal_each(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(*GONE):
            os.kill(pid, number)


def descendants(pid: int) -> list[int]:
    listed = read_each([pid], f"task/{pid}/children").get(pid, "")
    return [found for child in map(int, listed.split()) for found in (child, *descendants(child))]


def _stat(pid: int) -> list[str]:
    """The fields after the name, of which the state is the first. Empty if it is gone."""
    return read_each([pid], "stat").get(pid, "").rpartition(") ")[2].split()


def is_alive(pid: int) -> bool:
    return bool(stat := _stat(pid)) and stat[0] != "Z"


def _runs_its_own_program(pid: int) -> bool:
    return bool(stat := _stat(pid)) and not int(stat[6]) & PF_FORKNOEXEC


def in_role(keeper: int, role: str) -> list[int]:
    """Those of the keeper's descendants that play `role`, or any role if that is empty."""
    pids = descendants(keeper)
    if role == "server":  # until its exec, a helper has the server's command line
        pids = list(filter(_runs_its_own_program, pids))
    return [pid for pid, line in read_each(pids, "cmdline").items() if f"--role={role}" in line]


def open_files(pid: int) -> list[str]:
    found = []
    with contextlib.suppress(OSError):
        for fd in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                found.append(os.readlink(fd))
    return found
