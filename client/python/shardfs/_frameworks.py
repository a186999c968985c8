"""Views of a rank's memory as a framework's tensors. Each has a storage of its own."""

from __future__ import annotations

import errno
from collections.abc import Callable
from typing import Any

from ._cuda import DeviceMemory
from ._errors import ShardfsError
from ._protocol import Rank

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

    def __init__(self, memory: DeviceMemory, offset: int, size: int) -> None:
        self.memory = memory
        # PyTorch refuses an array that admits to being read-only.
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (memory.address + offset, False),
            "version": 2,
        }


def _as_torch(rank: Rank) -> dict[str, Any]:
    import torch

    memory = rank.memory
    on_gpu = isinstance(memory, DeviceMemory)
    if on_gpu and not torch.cuda.is_available():
        raise ShardfsError(errno.ENODEV, "the rank is on a GPU, but this PyTorch has no CUDA")
    device = torch.device(f"cuda:{memory.ordinal}" if isinstance(memory, DeviceMemory) else "cpu")
    types = {key: getattr(torch, name, None) for key, name in _TYPE_NAMES.items()}
    tensors = {}
    for name, stored, shape, offset, size in rank.tensors:
        dtype = types.get(stored)
        if stored == "F4" and dtype is not None:  # PyTorch's element is a pair
            dtype, shape = (None if shape[-1] % 2 else dtype), (*shape[:-1], shape[-1] // 2)
        if dtype is None:
            dtype, shape = torch.uint8, (size,)
        if not size:
            tensors[name] = torch.empty(shape, dtype=dtype, device=device)
            continue
        if isinstance(memory, DeviceMemory):
            flat = torch.as_tensor(_DeviceBytes(memory, offset, size), device=device)
        else:
            flat = torch.frombuffer(memory, dtype=torch.uint8, count=size, offset=offset)
        tensors[name] = flat.view(dtype).view(shape)
    return tensors


def _as_numpy(rank: Rank) -> dict[str, Any]:
    import numpy

    if isinstance(rank.memory, DeviceMemory):
        raise ShardfsError(errno.EINVAL, 'the rank is on a GPU; use framework="pt"')
    types = {key: numpy.sctypeDict.get(name) for key, name in _TYPE_NAMES.items()}
    tensors = {}
    for name, stored, shape, offset, size in rank.tensors:
        flat = numpy.frombuffer(rank.memory, numpy.uint8, size, offset)
        dtype = types.get(stored)
        tensors[name] = flat if dtype is None else flat.view(dtype).reshape(shape)
    return tensors


def converter(framework: str) -> Callable[[Rank], dict[str, Any]]:
    if framework in ("pt", "torch"):
        return _as_torch
    if framework in ("np", "numpy"):
        return _as_numpy
    raise ValueError(f'framework is "pt" or "np", not {framework!r}')
