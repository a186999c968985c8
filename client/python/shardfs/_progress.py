"""A progress bar, drawn from the lines of a job's `progress` file."""

from __future__ import annotations

import re
import shutil
import sys
from collections.abc import Iterable

_LINE = re.compile(r"(\d+)/(\d+) bytes (.*)")
_CELLS = 20


def draw(name: str, lines: Iterable[str]) -> None:
    drawn = 0
    try:
        for found in filter(None, map(_LINE.fullmatch, lines)):
            read, total = int(found[1]), int(found[2])
            bar = "#" * (_CELLS * read // max(total, 1))
            text = f"{name} [{bar:{_CELLS}}] {read / 1e9:.2f}/{total / 1e9:.2f} GB {found[3]}"
            text = text.ljust(drawn)[: shutil.get_terminal_size().columns - 1]
            print("\r" + text, end="", file=sys.stderr, flush=True)
            drawn = len(text)
    finally:
        if drawn:
            print(file=sys.stderr)
