"""Asking every vendor for its devices."""

from __future__ import annotations

from collections.abc import Callable

from accelshard.base.errors import Error
from accelshard.base.record import Record
from accelshard.devices import child
from accelshard.devices.device import Device, NoDriverError
from accelshard.devices.turn import out_of_time
from accelshard.devices.vendors import vendor, vendor_names


class _Answer(Record):
    devices: tuple[str, ...] = ()
    cause: str = ""  # of an error
    fix: str = ""
    lacks_driver: bool = False


def discover(sysroot: str, patience: float, beat: Callable[[], None]) -> list[Device]:
    """`beat` is called often while the driver is waited for."""
    reply = child.ask(report, sysroot, patience=patience, beat=beat)
    if reply is None and patience < child.TIME_LIMIT:
        raise out_of_time()
    if reply is None:
        raise Error(
            f"the driver did not answer in {child.TIME_LIMIT} s",
            "a device may be hung, so look at dmesg",
        )
    if reply.crash:
        raise Error(
            f"device discovery {reply.crash}",
            "see what the vendor's own tool says, such as nvidia-smi",
        )
    answer = _Answer.decode(reply.line)
    if answer.cause:
        kind = NoDriverError if answer.lacks_driver else Error
        raise kind(answer.cause, answer.fix)
    return [Device.decode(line) for line in answer.devices]


def report(sysroot: str) -> None:
    child.reply(lambda: _ask_vendors(sysroot))


def _ask_vendors(sysroot: str) -> _Answer:
    devices: list[Device] = []
    missing = None
    for name in vendor_names():
        try:
            devices += vendor(name).discover(sysroot)
        except NoDriverError as error:
            missing = error
        except Error as error:
            return _Answer(cause=error.cause, fix=error.fix)
    if missing:
        has_others = any(device.usable or device.faulty for device in devices)
        return _Answer(cause=missing.cause, fix=missing.fix, lacks_driver=not has_others)
    return _Answer(devices=tuple(device.encode() for device in _prefer_discrete(devices)))


def _prefer_discrete(devices: list[Device]) -> list[Device]:
    if not any((d.usable or d.faulty) and not d.integrated for d in devices):
        return devices
    reason = "integrated, beside a discrete GPU"
    return [d.replace(reason=reason, faulty=False) if d.integrated else d for d in devices]
