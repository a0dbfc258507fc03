"""The memory-region query of the kernel's xe and i915 drivers, as in xe_drm.h and i915_drm.h."""

import ctypes
import fcntl
import os
import struct

_XE_DEVICE_QUERY, _XE_MEM_REGIONS = 0xC0286440, 1
_I915_QUERY, _I915_MEMORY_REGIONS = 0xC0106479, 4
_REGION = struct.Struct("=HH4xQ72x")  # class, instance and size, alike in both drivers
_DEVICE_CLASS = 1


class _XeQuery(ctypes.Structure):
    _fields_ = (
        ("extensions", ctypes.c_uint64),
        ("query", ctypes.c_uint32),
        ("size", ctypes.c_uint32),
        ("data", ctypes.c_uint64),
        ("reserved", ctypes.c_uint64 * 2),
    )


class _I915Item(ctypes.Structure):
    _fields_ = (
        ("query", ctypes.c_uint64),
        ("size", ctypes.c_int32),  # or minus an error number
        ("flags", ctypes.c_uint32),
        ("data", ctypes.c_uint64),
    )


def local_memory(node: str, driver: str) -> list[int]:
    """The bytes of each tile's own memory. Raises OSError."""
    ask = _ask_xe if driver == "xe" else _ask_i915
    with open(node, "r+b", buffering=0) as file:
        regions = ask(file.fileno())
    return [size for kind, _, size in sorted(_REGION.iter_unpack(regions)) if kind == _DEVICE_CLASS]


def _ask_xe(descriptor: int) -> bytes:
    query = _XeQuery(query=_XE_MEM_REGIONS)
    fcntl.ioctl(descriptor, _XE_DEVICE_QUERY, query)  # with no size, it gives the size
    answer = ctypes.create_string_buffer(query.size)
    query.data = ctypes.addressof(answer)
    fcntl.ioctl(descriptor, _XE_DEVICE_QUERY, query)
    return _regions_in(answer.raw, header_size=8)


def _ask_i915(descriptor: int) -> bytes:
    item = _I915Item(query=_I915_MEMORY_REGIONS)
    query = struct.pack("=I4xQ", 1, ctypes.addressof(item))
    fcntl.ioctl(descriptor, _I915_QUERY, query)
    if item.size < 0:
        raise OSError(-item.size, os.strerror(-item.size))
    answer = ctypes.create_string_buffer(item.size)
    item.data = ctypes.addressof(answer)
    fcntl.ioctl(descriptor, _I915_QUERY, query)
    return _regions_in(answer.raw, header_size=16)


def _regions_in(answer: bytes, header_size: int) -> bytes:
    [count] = struct.unpack_from("=I", answer)
    return answer[header_size : header_size + count * _REGION.size]
