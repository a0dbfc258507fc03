"""Asking a vendor's own runtime which devices it sees. No call makes a context on a device."""

from __future__ import annotations

import ctypes
import os
import signal
import uuid
from collections.abc import Callable
from ctypes import byref, c_int, c_uint32, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

from accelshard.base.children import TIME_LIMIT
from accelshard.base.record import Record
from accelshard.devices import Device

_NO_DEVICE = 100  # CUDA's error, and HIP's
_HIP_NAMES_PARTITIONS = 60200000  # the first version whose PCI addresses tell them apart
_ZE_GPUS_ONLY = 1
_ZE_DEVICE_PROPERTIES, _ZE_PCI_PROPERTIES = 0x3, 0x10008


class RuntimeReport(Record):
    """The devices that a vendor's runtime reported, or why it reported none."""

    devices: tuple[str, ...] = ()  # in its order; for each, its identities with | between
    version: str = ""
    confuses_partitions: bool = False
    failure: str = ""
    absence: str = ""  # why it could not be loaded

    def may_be(self, device: Device, identities: list[str]) -> bool:
        expected = identity(device)
        if self.confuses_partitions:
            expected = expected[:-1] + "0"
        return not expected or expected in identities


def identity(device: Device) -> str:
    """Give the UUID or PCI address by which a runtime names a device, or "" if unknown."""
    if device.vendor == "nvidia" and device.alias:
        return device.alias.partition("-")[2].lower()  # CUDA does not say whether GPU- or MIG-
    return device.address


def ask_runtime(vendor: str) -> str:
    """Give what the vendor's runtime sees, encoded. Call it in a child: the runtime may hang."""
    signal.alarm(3 * TIME_LIMIT)  # in case its parent is killed while it hangs
    return _report_of(RUNTIMES[vendor]).encode()


def _report_of(runtime: Runtime) -> RuntimeReport:
    missing = unloadable = ""
    for name in runtime.libraries():
        try:
            return runtime.ask(ctypes.CDLL(name))
        except OSError as error:
            if str(error).startswith(f"{name}:"):  # else the loader names a file that it found
                missing = str(error)
            else:
                unloadable = str(error)
        except (_CallError, AttributeError) as error:  # the latter for a missing function
            return RuntimeReport(failure=str(error))
    return RuntimeReport(absence=unloadable or missing)


class _CallError(Exception):
    pass


def _call(library: ctypes.CDLL, function: str, *arguments: object) -> None:
    if code := getattr(library, function)(*arguments):
        raise _CallError(f"{function} gave error {code if code < 0x10000 else hex(code)}")


def _number(library: ctypes.CDLL, function: str, *arguments: object) -> int:
    number = c_int()
    _call(library, function, byref(number), *arguments)
    return number.value


def _has_devices(library: ctypes.CDLL, initialize: str) -> bool:
    if (code := getattr(library, initialize)(0)) not in (0, _NO_DEVICE):
        raise _CallError(f"{initialize} gave error {code}")
    return not code


def _version(library: ctypes.CDLL, function: str) -> int:
    """Ask a runtime for its version, and give 0 if it does not say."""
    try:
        return _number(library, function)
    except (_CallError, AttributeError):
        return 0


def _bus_id(library: ctypes.CDLL, function: str, device: int) -> str:
    text = ctypes.create_string_buffer(32)
    _call(library, function, text, len(text), device)
    domain, _, rest = text.value.decode(errors="replace").lower().partition(":")
    return f"{domain.lstrip('0'):0>4}:{rest}"


def _ask_cuda(cuda: ctypes.CDLL) -> RuntimeReport:
    count = _number(cuda, "cuDeviceGetCount") if _has_devices(cuda, "cuInit") else 0
    devices = [_cuda_identities(cuda, _number(cuda, "cuDeviceGet", n)) for n in range(count)]
    major, minor = divmod(_version(cuda, "cuDriverGetVersion") // 10, 100)
    return RuntimeReport(devices=tuple(devices), version=f"{major}.{minor}" if major else "")


def _cuda_identities(cuda: ctypes.CDLL, device: int) -> str:
    raw = ctypes.create_string_buffer(16)
    # The older function gives a MIG instance its parent's UUID.
    newer = "cuDeviceGetUuid_v2"
    _call(cuda, newer if hasattr(cuda, newer) else "cuDeviceGetUuid", raw, device)
    try:
        return f"{uuid.UUID(bytes=raw.raw)}|{_bus_id(cuda, 'cuDeviceGetPCIBusId', device)}"
    except (_CallError, AttributeError):  # a system on a chip has no bus
        return str(uuid.UUID(bytes=raw.raw))


def _hip_libraries() -> list[str]:
    home = os.environ.get("ROCM_HOME") or os.environ.get("ROCM_PATH") or "/opt/rocm"
    installed = map(str, Path(home, "lib").glob("libamdhip64.so*"))
    return [*(f"libamdhip64.so.{major}" for major in (7, 6, 5)), "libamdhip64.so", *installed]


def _ask_hip(hip: ctypes.CDLL) -> RuntimeReport:
    count = _number(hip, "hipGetDeviceCount") if _has_devices(hip, "hipInit") else 0
    version = _version(hip, "hipRuntimeGetVersion")
    major, minor = divmod(version // 100_000, 100)
    return RuntimeReport(
        devices=tuple(_bus_id(hip, "hipDeviceGetPCIBusId", n) for n in range(count)),
        version=f"{major}.{minor}" if major else "",
        confuses_partitions=0 < version < _HIP_NAMES_PARTITIONS,
    )


class _ZeDevice(ctypes.Structure):
    _fields_ = (
        ("stype", c_uint32),
        ("next", c_void_p),
        ("type_to_flags", c_uint32 * 4),
        ("subdevice", c_uint32),
        ("clock_to_timers", c_uint32 * 15),
        ("uuid", ctypes.c_uint8 * 16),
        ("name", ctypes.c_char * 256),
    )


class _ZePci(ctypes.Structure):
    _fields_ = (
        ("stype", c_uint32),
        ("next", c_void_p),
        ("address", c_uint32 * 4),
        ("speed", ctypes.c_uint64 * 2),
    )


def _ask_level_zero(ze: ctypes.CDLL) -> RuntimeReport:
    _call(ze, "zeInit", _ZE_GPUS_ONLY)
    tiles = []
    for driver in _handles(ze, "zeDriverGet"):
        for card in _handles(ze, "zeDeviceGet", driver):
            tiles += _handles(ze, "zeDeviceGetSubDevices", card) or [card]
    return RuntimeReport(devices=tuple(_ze_identities(ze, tile) for tile in tiles))


def _handles(ze: ctypes.CDLL, function: str, *owner: Any) -> list[c_void_p]:
    count = c_uint32()
    _call(ze, function, *owner, byref(count), None)
    handles = (c_void_p * count.value)()
    if count.value:
        _call(ze, function, *owner, byref(count), handles)
    return [c_void_p(handle) for handle in handles]


def _ze_identities(ze: ctypes.CDLL, handle: c_void_p) -> str:
    device, pci = _ZeDevice(stype=_ZE_DEVICE_PROPERTIES), _ZePci(stype=_ZE_PCI_PROPERTIES)
    _call(ze, "zeDeviceGetProperties", handle, byref(device))
    _call(ze, "zeDevicePciGetPropertiesExt", handle, byref(pci))
    address = "{:04x}:{:02x}:{:02x}.{:x}".format(*pci.address)
    # A tile that a mask leaves alone poses as a card. Its UUID still ends in its number plus one.
    tile = device.uuid[-1] - 1 if device.uuid[-1] else device.subdevice
    return f"{address} tile {tile}|{address}"


class Runtime(NamedTuple):
    title: str
    libraries: Callable[[], list[str]]  # the first that loads is asked
    ask: Callable[[ctypes.CDLL], RuntimeReport]


RUNTIMES = {
    "nvidia": Runtime("CUDA", lambda: ["libcuda.so.1"], _ask_cuda),
    "amd": Runtime("HIP", _hip_libraries, _ask_hip),
    "intel": Runtime("Level Zero", lambda: ["libze_loader.so.1"], _ask_level_zero),
}
