"""Cached pieces that reach a GPU in parcels, as they do when the CPUs set a load's rate."""

import os
import random
import signal
import time

import checkpoints as ck
import pytest
import torch
from conftest import start_backend
from harness import ON_ONE_CPU, until
from models import assert_same, rank, save

PARCEL = 128 << 10
STARVED = "a kernel waited too long for its bytes"


@pytest.fixture(params=["test-driver", "gpu"])
def one_cpu(request, tmp_path):
    """Starts a mount whose lane has no time to spare."""
    started = []

    def start(**env):
        started.append(start_backend(request.param, tmp_path, env=env, prefix=ON_ONE_CPU))
        return started[-1]

    yield start
    for mount in started:
        mount.stop()


def assert_holds(job, path, content):
    (tensor,) = (job / "ranks/0/tensors").iterdir()
    assert tensor.read_bytes() == content
    assert (job / "sums").read_bytes() == ck.sums("b3sum", path)


def load_raw(mount, path, size):
    content = random.Random(size).randbytes(size)
    path.write_bytes(content)
    job = mount.run("format=raw", path).done()
    assert_holds(job, path, content)
    assert job.result["bytes_read"] == size


def test_every_length_of_the_last_piece(one_cpu, tmpfs):
    mount = one_cpu()
    for tail in (0, 1, 17, PARCEL - 1, PARCEL, PARCEL + 1, 3 * PARCEL + 15, ck.MIB - 1):
        load_raw(mount, tmpfs / f"{tail}", ck.MIB + tail)
    load_raw(mount, tmpfs / "long", 40 * ck.MIB + 5)


def test_pieces_that_are_split_and_cast(one_cpu, tmpfs):
    weight = torch.randn(1500, 1002, generator=torch.Generator().manual_seed(0))
    job = one_cpu().run(save(tmpfs, {"w": weight}), "tp=3", "split=w:1", "dtype=bf16").done()
    for number, part in enumerate(weight.bfloat16().tensor_split(3, 1)):
        assert_same(rank(job, number), {"w": part})


def test_a_piece_with_more_tensors_than_a_batch_holds(one_cpu, tmpfs):
    tensors = {"first": ck.tensor("U8", 2 * ck.MIB)}
    tensors |= {f"t{i}": ck.tensor("U8", 701) for i in range(4000)}
    tensors |= {"last": ck.tensor("U8", 2 * ck.MIB)}
    path = ck.write(tmpfs / "m.safetensors", tensors)
    job = one_cpu().run(path).done()
    assert job.tensors() == tensors
    assert (job / "sums").read_bytes() == ck.sums("b3sum", path)


def test_launches_that_block_starve_and_lose_nothing(one_cpu, tmpfs):
    mount = one_cpu(CUDA_LAUNCH_BLOCKING="1")
    for size in (5 * ck.MIB + 3, 9 * ck.MIB):
        load_raw(mount, tmpfs / f"{size}", size)
    assert mount.log.read_text().count(STARVED) == 1


@pytest.mark.parametrize("one_cpu", ["gpu"], indirect=True)
def test_a_worker_that_is_paused_in_the_middle_of_a_piece(one_cpu, tmpfs):
    mount = one_cpu()
    workers = mount.processes("worker")  # compute-sanitizer, if it is used, counts as one
    path, content = tmpfs / "large", random.Random(0).randbytes(ck.MIB + 1) * 1000
    path.write_bytes(content)

    def load_with_a_pause():
        job = mount.run("format=raw", path)
        until(job.bytes_read)
        for worker in workers:
            os.kill(worker, signal.SIGSTOP)
        time.sleep(0.5)
        for worker in workers:
            os.kill(worker, signal.SIGCONT)
        assert_holds(job.done(), path, content)
        job.path.rmdir()
        return STARVED in mount.log.read_text()

    until(load_with_a_pause, 60)
