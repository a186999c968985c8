"""Random checkpoints and meshes: the ranks' parts, joined again, are the tensors of the files."""

import math
import random

import checkpoints as ck
import pytest


def random_tensor(rng, tp):
    """A tensor, and the dimension to split it on or None."""
    dtype = rng.choice(list(ck.BITS))
    shape = [rng.choice([0, 1, 1, 2, 3, 4, 5, 7, 8, 12]) for _ in range(rng.randint(0, 4))]
    dim = rng.choice([None, *range(len(shape))])
    if shape and all(shape) and rng.random() < 0.1:  # long enough to cross a worker's pieces
        shape[rng.randrange(len(shape))] *= max(
            1, rng.randint(1 << 18, 1 << 20) // math.prod(shape)
        )
    if ck.BITS[dtype] < 8:  # its parts must be whole bytes
        shape = [*shape[:-1], 4 * tp * (shape or [1])[-1]]
    return (dtype, shape, rng.randbytes(math.prod(shape) * ck.BITS[dtype] // 8)), dim


def merge(parts, dim):
    dtype, shape, _ = parts[0]
    assert all(
        p[0] == dtype and p[1][:dim] + p[1][dim + 1 :] == shape[:dim] + shape[dim + 1 :]
        for p in parts
    )
    extents, rows = [part[1][dim] for part in parts], math.prod(shape[:dim])
    assert extents == sorted(extents, reverse=True) and extents[0] - extents[-1] <= 1
    runs = [(data, len(data) // max(rows, 1)) for _, _, data in parts]
    joined = b"".join(
        data[row * run : (row + 1) * run] for row in range(rows) for data, run in runs
    )
    return dtype, [*shape[:dim], sum(extents), *shape[dim + 1 :]], joined


@pytest.mark.parametrize("seed", range(12))
def test_split_then_merge(mount, tmp_path, seed):
    rng = random.Random(seed)
    tp, pp, replicas = rng.randint(2, 7), rng.randint(1, 3), rng.randint(1, 2)
    cases = {f"layers.{i % 5}.t{i}": random_tensor(rng, tp) for i in range(40)}
    shards = [{} for _ in range(rng.randint(1, 4))]
    for name, (tensor, _) in cases.items():
        rng.choice(shards)[name] = tensor
    for number, shard in enumerate(shards):
        ck.write(tmp_path / f"{number}.safetensors", shard, misalign=rng.randrange(8))
    splits = [
        f"split={name}:{dim - rng.choice([0, len(tensor[1])])}"
        for name, (tensor, dim) in cases.items()
        if dim is not None
    ]
    job = mount.run(tmp_path, f"tp={tp}", f"pp={pp}", f"replicas={replicas}", *splits).done()

    ranks = [job.tensors(rank) for rank in range(tp * pp * replicas)]
    assert ranks == ranks[: tp * pp] * replicas
    stages = [ranks[stage * tp : (stage + 1) * tp] for stage in range(pp)]
    assert sorted(name for stage in stages for name in stage[0]) == sorted(cases)
    for stage in stages:
        assert all(rank.keys() == stage[0].keys() for rank in stage)
        for name in stage[0]:
            (tensor, dim), parts = cases[name], [rank[name] for rank in stage]
            assert parts == [tensor] * tp if dim is None else merge(parts, dim) == tensor, name
