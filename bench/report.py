"""What the cases share: the checkpoint, medians, and the rows that they print."""

from __future__ import annotations

import random
import statistics
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class Bench:
    folder: Path
    files: list[Path]
    gigabytes: float
    repeats: int
    peers: list[str]  # empty for all
    rates: dict[str, float] = field(default_factory=dict)  # of the cached load, for the plot

    @property
    def checkpoint(self) -> Path:
        return self.files[0].parent

    @property
    def size(self) -> int:
        return sum(file.stat().st_size for file in self.files)

    def median(self, measure: Callable[[], float]) -> float:
        return self.medians(measure)[0]

    def medians(self, *measures: Callable[[], float], most: int | None = None) -> list[float]:
        """They take turns in a changing order, so that neither a machine's drift nor what ran
        just before favours one."""
        times: list[list[float]] = [[] for _ in measures]
        order = random.Random(0)
        for _ in range(min(self.repeats, most or self.repeats)):
            for number in order.sample(range(len(measures)), len(measures)):
                times[number].append(measures[number]())
        return list(map(statistics.median, times))


def row(label: str, value: str, ratio: str = "") -> None:
    print(f"  {label:<44}{value:>14}   {ratio}", flush=True)


def rate_row(label: str, rate: float, reference: float = 0, of: str = "") -> None:
    row(label, f"{rate / 1e9:.2f} GB/s", f"{rate / reference:.2f} of {of}" if of else "")


def time_row(label: str, seconds: float, reference: float = 0, of: str = "") -> None:
    row(label, f"{seconds * 1e3:.2f} ms", f"{seconds / reference:.3g} of {of}" if of else "")


def timed(command: str) -> float:
    start = time.perf_counter()
    subprocess.run(command, shell=True, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start
