"""One job that runs every collective, and what each rank should get from it."""

import torch

LETS = [
    "let sum.* = all_reduce_sum({in:x.*})",
    "let max.* = all_reduce_max({in:x.*})",
    "let scattered.* = reduce_scatter({in:x.*})",
    "let rows = all_gather({in:uneven0}, 0)",
    "let columns = all_gather({in:uneven1}, 1)",
    "let _root = broadcast({in:uneven0}, 0)",
    "let again = all_reduce_max(all_gather({:_root}, -1))",
    "let dealt = all_to_all({in:deck}, {in:counts})",
    "let copy = {in:counts}",
    "let copy2 = {:copy}",
]
SPLITS = ["split=uneven1:1", "split=*:0"]
NAMES = {
    "all_reduce_sum",
    "all_reduce_max",
    "reduce_scatter",
    "all_gather",
    "broadcast",
    "all_to_all",
}


def inputs(tp):
    """Whole numbers, so that sums are exact in any order."""
    generator = torch.Generator().manual_seed(tp)

    def numbers(*shape):
        return torch.randint(-9, 9, shape, generator=generator)

    counts = (torch.arange(tp * tp).view(tp, tp) + torch.arange(tp)[:, None]) % tp * 2 + (tp == 1)
    dtypes = {"bf16": torch.bfloat16, "i64": torch.int64, "i16": torch.int16, "f64": torch.float64}
    return {
        **{f"x.{name}": numbers(7 * tp, 3).to(dtype) for name, dtype in dtypes.items()},
        "x.large": numbers(5 * tp, 600_001).float(),
        "x.empty": numbers(0, 3).float(),
        "uneven0": numbers(2 * tp + 1, 5).half(),
        "uneven1": numbers(3, 2 * tp + 1, 2).to(torch.int8),
        "deck": numbers(int(counts.sum()), 300_000).float(),
        "counts": counts.flatten(),
    }


def expected(tensors, tp, index):
    out = {}
    for name in (name[2:] for name in tensors if name.startswith("x.")):
        parts = torch.stack(tensors[f"x.{name}"].tensor_split(tp))
        out[f"sum.{name}"] = parts.sum(0).to(parts.dtype)
        out[f"max.{name}"] = parts.amax(0)
        out[f"scattered.{name}"] = out[f"sum.{name}"].tensor_split(tp)[index]
    counts = tensors["counts"].view(tp, tp)
    hands = [
        deck.split(row.tolist())
        for deck, row in zip(tensors["deck"].chunk(tp), counts, strict=True)
    ]
    return out | {
        "rows": tensors["uneven0"],
        "columns": tensors["uneven1"],
        "again": tensors["uneven0"].tensor_split(tp)[0].repeat(1, tp),
        "dealt": torch.cat([hand[index] for hand in hands]),
        "copy": counts[index],
        "copy2": counts[index],
    }
