"""Views of a rank's memory as a framework's tensors."""

from __future__ import annotations

import contextlib
import errno
import gc
import math
import operator
from bisect import bisect
from collections.abc import Callable, Iterator
from itertools import compress, count
from typing import Any

from ._cuda import DeviceMemory
from ._errors import ShardfsError
from ._protocol import Alike, Rank, Table

# A storage takes ten times as long to make as a view, so above this, like tensors share one.
_MOST_SEPARATE = 2048

# What PyTorch and NumPy call each type, where they have it.
_TYPE_NAMES = {
    "BOOL": "bool",
    "U8": "uint8",
    "I8": "int8",
    "U16": "uint16",
    "I16": "int16",
    "U32": "uint32",
    "I32": "int32",
    "U64": "uint64",
    "I64": "int64",
    "F16": "float16",
    "BF16": "bfloat16",
    "F32": "float32",
    "F64": "float64",
    "C64": "complex64",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F4": "float4_e2m1fn_x2",
}


class _DeviceBytes:
    """What PyTorch takes GPU memory from. Its tensor keeps this, and so the mapping, alive."""

    def __init__(self, memory: DeviceMemory) -> None:
        self.memory = memory
        # PyTorch refuses an array that admits to being read-only.
        self.__cuda_array_interface__ = {
            "shape": (memory.size,),
            "typestr": "|u1",
            "data": (memory.address, False),
            "version": 2,
        }


def _torch_form(stored: str, shape: tuple[int, ...], size: int) -> tuple[Any, tuple[int, ...]]:
    import torch

    dtype = getattr(torch, _TYPE_NAMES.get(stored, ""), None)
    if dtype is not None and stored == "F4":  # PyTorch's element is a pair
        dtype, shape = (None if shape[-1] % 2 else dtype), (*shape[:-1], shape[-1] // 2)
    return (torch.uint8, (size,)) if dtype is None else (dtype, shape)


def _even_runs(offsets: list[int]) -> Iterator[range]:
    """Cuts the places into runs of evenly spaced offsets. A run may take every second place, as
    the experts' gate and up projections do."""
    breaks = {}
    for period in (1, 2):
        steps = list(map(operator.sub, offsets[period:], offsets))
        changed = map(operator.ne, steps[1:], steps)
        breaks[period] = [*compress(count(period + 1), changed), len(offsets)]
    start = 0
    while start < len(offsets):
        ends = {p: at[bisect(at, start + p, hi=len(at) - 1)] for p, at in breaks.items()}
        period = 1 if ends[1] >= ends[2] else 2
        yield from (range(start + phase, ends[period], period) for phase in range(period))
        start = ends[period]


def _views(whole: Any, shape: tuple[int, ...], offsets: list[int]) -> list[Any]:
    """Tensors of one shape in `whole`, which starts at the first of their offsets."""
    import torch

    width, strides = whole.itemsize, whole[: math.prod(shape)].view(shape).stride()
    views: list[Any] = [None] * len(offsets)
    # Most of a view's cost is autograd's record of its base, which weights have no use for.
    with getattr(torch._C, "_AutoDispatchBelowADInplaceOrView", contextlib.nullcontext)():
        for run in _even_runs(offsets):
            step = offsets[run[-1]] - offsets[run[-2]] if len(run) > 1 else 0
            start = (offsets[run[0]] - offsets[0]) // width
            stack = whole.as_strided((len(run), *shape), (step // width, *strides), start)
            views[run.start : run.stop : run.step] = stack.unbind()
    return views


def _by_name(table: Table, make: Callable[[Alike], list[Any]]) -> dict[str, Any]:
    tensors: list[Any] = [None] * len(table.names)
    for alike in table.groups:
        for number, tensor in zip(alike.numbers, make(alike), strict=True):
            tensors[number] = tensor
    return dict(zip(table.names, tensors, strict=True))


def as_torch(rank: Rank, separate: bool = False) -> dict[str, Any]:
    """With `separate`, every tensor has a storage of its own, however many there are."""
    import torch

    memory = rank.memory
    if isinstance(memory, DeviceMemory) and not torch.cuda.is_available():
        raise ShardfsError(errno.ENODEV, "the rank is on a GPU, but this PyTorch has no CUDA")
    device = torch.device(f"cuda:{memory.ordinal}" if isinstance(memory, DeviceMemory) else "cpu")
    if isinstance(memory, DeviceMemory):
        everything = torch.as_tensor(_DeviceBytes(memory), device=device).untyped_storage()
    else:
        everything = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()

    def make(alike: Alike) -> list[Any]:
        size, offsets = alike.size, alike.offsets
        dtype, shape = _torch_form(alike.dtype, alike.shape, size)
        empty: Any = torch.empty(0, dtype=dtype, device=device)
        if not size:
            return [empty.new_empty(shape) for _ in offsets]
        if separate or len(rank.table.names) <= _MOST_SEPARATE or len(offsets) == 1:
            return [empty.new_empty(0).set_(everything[at : at + size], 0, shape) for at in offsets]
        return _views(empty.set_(everything[offsets[0] : offsets[-1] + size]), shape, offsets)

    return _by_name(rank.table, make)


def _as_numpy(rank: Rank) -> dict[str, Any]:
    import numpy

    memory = rank.memory
    if isinstance(memory, DeviceMemory):
        raise ShardfsError(errno.EINVAL, 'the rank is on a GPU; use framework="pt"')

    def make(alike: Alike) -> list[Any]:
        flats = [numpy.frombuffer(memory, numpy.uint8, alike.size, at) for at in alike.offsets]
        dtype = numpy.sctypeDict.get(_TYPE_NAMES.get(alike.dtype, ""))
        return flats if dtype is None else [flat.view(dtype).reshape(alike.shape) for flat in flats]

    return _by_name(rank.table, make)


def converter(framework: str) -> Callable[[Rank], dict[str, Any]]:
    if framework in ("pt", "torch"):
        return as_torch
    if framework in ("np", "numpy"):
        return _as_numpy
    raise ValueError(f'framework is "pt" or "np", not {framework!r}')


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Thousands of new objects would set off collections that take longer than making them."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def attach(job_dir: str, number: int, convert: Callable[[Rank], dict[str, Any]]) -> dict[str, Any]:
    with _collector_paused():
        return convert(Rank(job_dir, number))
