"""Maps a CUDA virtual-memory handle through the driver, which is all that it needs of CUDA."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import os
import socket
import uuid as uuids
import weakref
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p

from ._errors import ShardfsError

_NO_DEVICE = 100
_HANDLE_FD = 1
_LOCATION_DEVICE = 1
_ACCESS_READ = 1


@functools.cache
def _driver() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise ShardfsError(errno.ENODEV, f"the rank is on a GPU, but: {error}") from None


def _call(name: str, *arguments: object) -> None:
    result = getattr(_driver(), name)(*arguments)
    if result:
        cause = c_char_p()
        _driver().cuGetErrorString(result, byref(cause))
        raise ShardfsError(errno.EIO, f"{name}: {(cause.value or b'unknown error').decode()}")


def _find_device(uuid: bytes) -> tuple[int, c_int]:
    count, device, candidate = c_int(), c_int(), ctypes.create_string_buffer(16)
    if _driver().cuInit(0) != _NO_DEVICE:
        _call("cuInit", 0)
        _call("cuDeviceGetCount", byref(count))
    for ordinal in range(count.value):
        _call("cuDeviceGet", byref(device), ordinal)
        _call("cuDeviceGetUuid_v2", candidate, device)
        if candidate.raw == uuid:
            return ordinal, device
    raise ShardfsError(
        errno.ENODEV,
        f"this process cannot see the rank's GPU, {uuids.UUID(bytes=uuid)}; "
        "check CUDA_VISIBLE_DEVICES",
    )


@contextlib.contextmanager
def _current(context: c_void_p) -> Iterator[None]:
    _call("cuCtxPushCurrent_v2", context)
    try:
        yield
    finally:
        _driver().cuCtxPopCurrent_v2(byref(c_void_p()))


def _unmap(context: c_void_p, address: c_uint64, size: c_size_t, pid: int) -> None:
    if os.getpid() != pid:  # CUDA does not survive a fork
        return
    with contextlib.suppress(ShardfsError), _current(context):
        _driver().cuCtxSynchronize()  # kernels may still be reading it
        _driver().cuMemUnmap(address, size)
        _driver().cuMemAddressFree(address, size)


@functools.cache
def _primary_context(device: int) -> c_void_p:
    """It is retained for good: releasing it could destroy a context that a framework just used."""
    context = c_void_p()
    _call("cuDevicePrimaryCtxRetain", byref(context), device)
    return context


class DeviceMemory:
    """A read-only mapping that holds the lease until it is collected."""

    def __init__(self, uuid: bytes, fd: int, size: int, lease: socket.socket) -> None:
        self.ordinal, device = _find_device(uuid)
        context = _primary_context(device.value)
        handle, address, length, zero = c_uint64(), c_uint64(), c_size_t(size), c_uint64(0)
        access = (c_int * 3)(_LOCATION_DEVICE, device.value, _ACCESS_READ)
        # Finalizers run last first: the lease ends once the memory is unmapped.
        weakref.finalize(self, lease.close).atexit = False
        with _current(context):
            _call("cuMemImportFromShareableHandle", byref(handle), c_void_p(fd), _HANDLE_FD)
            try:
                _call("cuMemAddressReserve", byref(address), length, zero, zero, zero)
                weakref.finalize(self, _unmap, context, address, length, os.getpid()).atexit = False
                _call("cuMemMap", address, length, zero, handle, zero)
                _call("cuMemSetAccess", address, length, access, c_size_t(1))
            finally:
                _driver().cuMemRelease(handle)  # the mapping keeps the memory
        self.address, self.size = address.value, size
