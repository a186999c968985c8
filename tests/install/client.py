"""Uses the installed package, and is type-checked against it: client.py MOUNT FILE VERSION."""

import importlib.metadata
import importlib.util
import sys
from pathlib import Path

import shardfs

mount, path, version = sys.argv[1:]
assert importlib.metadata.version("shardfs") == version
assert importlib.util.find_spec("shardfs.hf")
weights = shardfs.load(mount, "python", path, framework="np")
last = weights["layers.15.weight"]
assert last.tobytes() == Path(path).read_bytes()[-last.nbytes :]

# If the package had no types, mypy would report that this comment ignores nothing.
summary: int = shardfs.wait(f"{mount}/jobs/python")  # type: ignore[assignment]
