"""One client of a soak: it runs jobs, and checks every byte and every failure."""

import contextlib
import hashlib
import json
import random
import re
import struct
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import shardfs
from numpy.typing import NDArray

Tensors = dict[str, NDArray[np.float32]]

# What the soak does to the mount, in the words of the jobs that it hits.
CAUSES = {
    "cancel": "^cancelled$",
    "server": "^the server restarted",
    "worker": r"^the worker of \w+ died",
    "offline": r"(was taken|is) offline",
    "operand": r"its operand, job \S+, has failed|holds no tensors: its state is failed",
}
JOBS_KEPT = 3


@dataclass
class Model:
    path: Path
    sha256: str
    tensors: Tensors


def make_model(path: Path, rows: int, seed: int) -> Model:
    values = np.random.default_rng(seed)
    tensors = {name: values.random((rows, 256), np.float32) for name in ("a", "b")}
    size = tensors["a"].nbytes
    header = {
        name: {"dtype": "F32", "shape": [rows, 256], "data_offsets": [at * size, (at + 1) * size]}
        for at, name in enumerate(tensors)
    }
    text = json.dumps(header).encode()
    content = struct.pack("<Q", len(text)) + text + b"".join(t.tobytes() for t in tensors.values())
    path.write_bytes(content)
    return Model(path, hashlib.sha256(content).hexdigest(), tensors)


@dataclass
class Job:
    path: Path
    lines: list[str]
    sums: str
    ranks: list[Tensors]

    def read(self, name: str) -> str:
        return (self.path / name).read_text().strip()


class Client:
    def __init__(self, mount: Path, name: str, models: list[Model], attaches: bool) -> None:
        self.mount, self.name, self.models, self.attaches = mount, name, models, attaches
        self.random = random.Random(name)
        self.outcomes: Counter[str] = Counter()
        self.finished: list[Job] = []

    def _invent(self, number: int) -> Job:
        model = self.random.choice(self.models)
        job = Job(self.mount / f"jobs/{self.name}-{number}", ["hash=sha256"], model.sha256, [])
        bases = [base for base in self.finished if base.ranks]
        if bases and self.random.random() < 0.2:
            base = self.random.choice(bases)
            lines = ["op=compute", f"let * = 2 * {{{base.path.name}:*}}"]
            doubled = [{name: 2 * tensor for name, tensor in rank.items()} for rank in base.ranks]
            return Job(job.path, lines, "", doubled)
        job.lines.append(self.random.choice([f"{model.path}", f"{model.sha256}  {model.path}"]))
        kind = self.random.choice(["digest", "load", "split"])
        if kind == "digest":
            job.lines.append("op=digest")
        elif kind == "load":
            job.ranks = [model.tensors]
        else:
            dim = self.random.randrange(2)
            job.lines += ["tp=2", f"split=*:{dim}"]
            job.ranks = [
                {name: np.array_split(whole, 2, dim)[rank] for name, whole in model.tensors.items()}
                for rank in range(2)
            ]
        return job

    def _excuse(self, job: Job, *allowed: str) -> None:
        reason = job.read("failures" if job.read("state") == "failed" else "error")
        causes = [cause for cause in allowed if re.search(CAUSES[cause], reason)]
        assert causes, f"{job.path.name} is {job.read('state')} for no good reason: {reason!r}"
        self.outcomes[causes[0]] += 1

    @contextlib.contextmanager
    def _unless_offline(self, job: Job) -> Iterator[None]:
        """Nothing but an offline adapter may take a finished job away."""
        try:
            yield
        except OSError as error:
            assert job.read("state") == "failed", f"{job.path.name} is finished, yet: {error}"
            self._excuse(job, "offline")

    def _check(self, job: Job) -> None:
        with self._unless_offline(job):
            assert job.read("sums")[:64] == job.sums, f"{job.path.name} has a wrong sum"
            for rank, expected in enumerate(job.ranks):
                if self.attaches and self.random.randrange(2):
                    attached = shardfs.attach(job.path, rank, "np")
                    found = {name: tensor.tobytes() for name, tensor in attached.items()}
                else:
                    folder = job.path / f"ranks/{rank}/tensors"
                    found = {name: (folder / name).read_bytes() for name in expected}
                wanted = {name: tensor.tobytes() for name, tensor in expected.items()}
                assert found == wanted, f"rank {rank} of {job.path.name} has a wrong byte"

    def _remove(self, job: Job) -> None:
        self._check(job)
        job.path.rmdir()

    def _submit(self, job: Job) -> bool:
        """A line a write, so that one that is lost or applied twice shows."""
        job.path.mkdir()
        with open(job.path / "manifest", "wb", buffering=0) as manifest:
            for line in job.lines:
                manifest.write(f"{line}\n".encode())
            try:
                manifest.write(b"run\n")
            except OSError:
                return False
        assert job.read("manifest").split("\n") == [*job.lines, "run"]
        return True

    def run(self, number: int) -> None:
        job, fate = self._invent(number), self.random.random()
        if not self._submit(job):
            self._excuse(job, "offline", "operand")
        elif fate < 0.05:
            self.outcomes["removed"] += 1
        else:
            if fate < 0.15:
                with contextlib.suppress(OSError):  # it may have ended already
                    (job.path / "ctl").write_text("cancel\n")
            try:
                job.read("wait")
            except OSError:
                self._excuse(
                    job, "server", "worker", "offline", "operand", *["cancel"] * (fate < 0.15)
                )
            else:
                self.outcomes["done"] += 1
                self._check(job)
                self.finished.append(job)
                if len(self.finished) > JOBS_KEPT:
                    self._remove(self.finished.pop(0))
                return
        job.path.rmdir()

    def finish(self) -> None:
        while self.finished:
            self._remove(self.finished.pop())
