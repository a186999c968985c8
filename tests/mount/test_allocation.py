"""A load on one adapter streams while the descriptors of its ranks are still on their way."""

import checkpoints as ck
import pytest
from harness import until
from processes import open_files

EXPORT = "cuMemExportToShareableHandle"
WEIGHTS = {"w": ck.tensor("U8", 4, 3 * ck.MIB)}


@pytest.fixture
def model(tmp_path):
    return ck.write(tmp_path / "m.safetensors", WEIGHTS)


@pytest.fixture
def one(start, gpus):
    gpus.plug(1)
    yield start(env=gpus.env)
    gpus.set("stall")


def read_but_unshared(mount, gpus, model, *lines):
    gpus.set("stall", EXPORT)
    job = mount.run(model, *lines)
    until(lambda: job.bytes_read() == model.stat().st_size)
    until(lambda: str(model) not in open_files(mount.processes("worker")[0]))
    assert job.state == "running"
    return job


def memory_files(mount):
    return [name for pid in mount.processes() for name in open_files(pid) if "fake-gpu" in name]


@pytest.mark.parametrize("ranks", [1, 3])
def test_the_job_ends_when_the_descriptors_come_last(one, gpus, model, ranks):
    job = read_but_unshared(one, gpus, model, f"replicas={ranks}")
    gpus.set("stall")
    job.done()
    for rank in range(ranks):
        assert job.tensors(rank) == WEIGHTS


def test_a_descriptor_that_fails_last_fails_the_job(one, gpus, model):
    job = read_but_unshared(one, gpus, model)
    gpus.set("fail", f"{EXPORT} 1")
    gpus.set("stall")
    assert EXPORT in job.failure()
    until(lambda: not memory_files(one))


@pytest.mark.parametrize("end", [lambda job: job.ctl("cancel"), lambda job: job.path.rmdir()])
def test_a_job_that_ends_before_its_descriptor_leaves_nothing(one, gpus, model, end):
    workers = one.processes("worker")
    end(read_but_unshared(one, gpus, model))
    assert one.resident() == 0 and memory_files(one)
    gpus.set("stall")
    until(lambda: not memory_files(one))
    assert one.run(model).done().tensors() == WEIGHTS
    assert one.processes("worker") == workers


def test_a_full_device_is_the_cause_and_not_the_stream_behind_it(one, gpus, model):
    workers = one.processes("worker")
    gpus.set("fail", "full 1")
    assert "only 1.0 MiB of its memory is free" in one.run(model, "replicas=2").failure()
    gpus.set("fail")
    assert one.run(model).done().tensors() == WEIGHTS
    assert one.processes("worker") == workers
