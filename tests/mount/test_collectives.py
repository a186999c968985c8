"""The collectives of op=compute, on one machine."""

import collectives
import pytest
import torch
from harness import until
from models import assert_same, rank, save


def load(mount, folder, tensors, *lines, name="in"):
    return mount.job(name).write(save(folder, tensors), *lines, "run").done()


@pytest.mark.parametrize("tp", [1, 3, 4])
def test_every_collective(mount, tmp_path, tp):
    tensors = collectives.inputs(tp)
    operand = load(mount, tmp_path, tensors, f"tp={tp}", *collectives.SPLITS)
    before = operand.tensors(tp - 1)
    job = mount.run("op=compute", *collectives.LETS).done()
    for index in range(tp):
        assert_same(rank(job, index), collectives.expected(tensors, tp, index))
    ran = {(c["op"], c["participating_devices"], c["transport"]) for c in job.result["collectives"]}
    assert ran == {(name, tp, "frames") for name in collectives.NAMES}
    assert operand.tensors(tp - 1) == before


@pytest.mark.parametrize(
    ("call", "parts", "result"),
    [
        ("all_reduce_sum({in:x})", [[1, 2, 3], [4, 5, 6]], [5, 7, 9]),
        ("all_reduce_sum({in:x})", [[1, 0], [2, 0], [3, 0]], [6, 0]),
        ("all_reduce_sum({in:x})", [[1e8], [1], [-1e8], [1]], [1]),  # in rank order, and no other
        ("all_reduce_max({in:x})", [[1, 5, 3], [4, 2, 6]], [4, 5, 6]),
        ("all_gather({in:x},0)", [[1, 2], [3, 4], [5, 6]], [1, 2, 3, 4, 5, 6]),
        ("broadcast({in:x},2)", [[1], [2], [3], [4]], [3]),
    ],
)
def test_the_contracts_vectors(host, tmp_path, call, parts, result):
    load(
        host,
        tmp_path,
        {"x": torch.tensor(parts).float().flatten()},
        f"tp={len(parts)}",
        "split=x:0",
    )
    job = host.run("op=compute", f"let y = {call}").done()
    assert [rank(job, index)["y"].tolist() for index in range(len(parts))] == [result] * len(parts)


def test_groups_are_a_stages_and_lines_skip_other_stages(host, tmp_path):
    tensors = {
        "layers.0.w": torch.arange(4.0),
        "layers.1.w": torch.arange(6.0),
        "norm": torch.ones(2),
    }
    load(host, tmp_path, tensors, "tp=2", "pp=2", "replicas=2", "split=*:0")
    lets = "let * = all_gather({in:*}, 0)", "let norm = all_reduce_sum({:norm})"
    job = host.run("op=compute", *lets).done()
    for number in range(8):
        last = {"layers.1.w": tensors["layers.1.w"], "norm": torch.full((2,), 2.0)}
        assert_same(
            rank(job, number), last if number // 2 % 2 else {"layers.0.w": tensors["layers.0.w"]}
        )


@pytest.mark.parametrize(
    ("line", "phrase"),
    [
        ("let y = {nowhere:x}", "line 2: there is no job nowhere"),
        ("let y = all_gather({in:x})", "line 2: expected all_gather(x,DIM)"),
        ("let y = mean({in:x})", "nor one of the functions abs"),
        ("let y = {in:x} {in:x}", "follows the expression"),
        ("let * = {in:x}", "a * must be in both"),
        ("let y = " + "broadcast(" * 300, "above the limit of 256"),
        ("let y = all_to_all({in:x}, {other:x})", "do not have the same placement"),
        ("let y = {in:z}", "line 2, tensor 'y': there is no tensor {in:z}"),
        ("let y* = {in:z*}", "line 2: no rank has tensors that match"),
        ("let y = all_reduce_sum({in:x})", "rank 0 has F32 [2], but rank 1 has F32 [1]"),
        ("let y = all_gather({in:x}, 1)", "no dimension 1"),
        ("let y = broadcast({in:x}, 2)", "root must be from 0 to 1"),
        ("let y = all_to_all({in:x}, {in:counts})", "counts do not add up"),
    ],
)
def test_faults_give_the_line(host, tmp_path, line, phrase):
    tensors = {"x": torch.ones(3), "counts": torch.tensor([5, 5])}
    load(host, tmp_path, tensors, "tp=2", "split=x:0")
    load(host, tmp_path, tensors, name="other")
    held, job = host.resident(), host.job()
    try:
        job.write("op=compute", line, "run")
        job.failure()
    except OSError:
        assert job.state == "draft"
    assert phrase in job.error and until(lambda: host.resident() == held)
