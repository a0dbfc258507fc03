"""Asking every vendor for its devices."""

from __future__ import annotations

from collections.abc import Callable

from accelshard.base import children
from accelshard.base.errors import Error
from accelshard.devices import Device, NoDriverError
from accelshard.devices.discovery_lock import out_of_time
from accelshard.devices.vendors import vendor, vendor_names


def discover(sysroot: str, patience: float, heartbeat: Callable[[], None]) -> list[Device]:
    """Find the host's devices in a child process, and call `heartbeat` often meanwhile."""
    limit = min(patience, children.TIME_LIMIT)
    try:
        lines, no_driver = children.run(
            _ask_vendors, sysroot, time_limit=limit, heartbeat=heartbeat
        )
    except TimeoutError:
        if limit < children.TIME_LIMIT:
            raise out_of_time() from None
        raise Error(
            f"the driver did not answer in {limit:g} s", "a device may be hung, so look at dmesg"
        ) from None
    except children.CrashError as crash:
        raise Error(
            f"device discovery {crash.description}",
            "see what the vendor's own tool says, such as nvidia-smi",
        ) from None
    devices = [Device.decode(line) for line in lines]
    if no_driver:
        has_others = any(device.usable or device.faulty for device in devices)
        raise (Error if has_others else NoDriverError)(*no_driver)
    return _prefer_discrete(devices)


def _ask_vendors(sysroot: str) -> tuple[list[str], tuple[str, str] | None]:
    """Give the encoded devices, and the cause and fix if a vendor's library has no driver."""
    lines, no_driver = [], None
    for name in vendor_names():
        try:
            lines += [device.encode() for device in vendor(name).discover(sysroot)]
        except NoDriverError as error:
            no_driver = error.cause, error.fix
    return lines, no_driver


def _prefer_discrete(devices: list[Device]) -> list[Device]:
    if not any((d.usable or d.faulty) and not d.integrated for d in devices):
        return devices
    reason = "integrated, beside a discrete GPU"
    return [d.replace(reason=reason, faulty=False) if d.integrated else d for d in devices]
