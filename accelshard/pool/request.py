"""What a test asks for, and the one reading of each setting, wherever it was typed."""

from __future__ import annotations

from accelshard.devices.device import MIB, Device
from accelshard.devices.vendors import vendor_names
from accelshard.errors import Error
from accelshard.record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

WHOLE = 144_403_552_893_600  # a device's capacity; every number up to 32, and 100, divides it
ALL = -1
MAX_COUNT = 4096
_SLOT_BYTES = 2 << 30
_MAX_DEFAULT_SLOTS = 32
_SCRIPTS_SLOTS = 8
_UNITS = {"b": 1} | {
    letter + suffix: base**power
    for power, letter in enumerate("kmgt", 1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}


class Request(Record):
    gpus: int = 1
    mandatory: bool = False  # otherwise, a host with no accelerator runs the test on its CPU
    slots_per_device: int = 0
    memory_bytes: int = 0
    memory_share: int = 0
    exclusive: bool = False
    vendor: str = ""
    min_capability: int = 0
    archs: tuple[str, ...] = ()  # those that a Bazel config was generated for
    pool_size: int = 0  # use only this many of the host's devices
    wait: float = float("inf")
    simulate: str = ""
    ids: str = "auto"

    @property
    def states_memory(self) -> bool:
        return bool(self.memory_bytes or self.memory_share)

    def slots(self, device: Device) -> int:
        if device.one_process:
            return 1
        by_memory = _SCRIPTS_SLOTS if device.assumed else device.memory_bytes // _SLOT_BYTES
        return self.slots_per_device or max(1, min(by_memory, _MAX_DEFAULT_SLOTS))

    def share(self, device: Device) -> int:
        if self.exclusive or device.one_process:
            return WHOLE
        if self.memory_bytes:
            return -(-self.memory_bytes * WHOLE // device.memory_bytes)
        return self.memory_share or WHOLE // self.slots(device)

    def objection(self, device: Device) -> str:
        """Why a healthy device can never serve this request, or ""."""
        if self.vendor and device.vendor != self.vendor:
            return f"not made by {self.vendor}"
        if device.capability < self.min_capability:
            return f"below capability {self.min_capability / 10:.1f}"
        if self.archs and (device.arch or device.vendor) not in self.archs:
            return (
                f"{device.arch}, but the Bazel config is for {', '.join(self.archs)}: "
                "run `accelshard bazelrc` again"
            )
        if self.memory_bytes > device.memory_bytes:
            if not device.memory_bytes:
                return "memory unknown: ask for a percentage"
            return f"{device.memory_bytes // MIB} MiB, less than {-(-self.memory_bytes // MIB)} MiB"
        if self.gpus > 1 and device.parent:
            return "a slice, and a process can use only one"
        return ""


def _count(text: str, least: int) -> int:
    if not (text.isdecimal() and len(text) < 10 and least <= int(text) <= MAX_COUNT):
        raise ValueError(f"give a whole number from {least} to {MAX_COUNT}")
    return int(text)


def _decimal(text: str) -> tuple[int, int] | None:
    """A plain decimal number as an exact fraction."""
    whole, _, fraction = text.strip().partition(".")
    digits = whole + fraction
    return (int(digits), 10 ** len(fraction)) if digits.isdecimal() and len(digits) < 20 else None


def _gpus(text: str) -> dict[str, Any]:
    try:
        return {"gpus": ALL if text == "all" else _count(text, 0), "mandatory": True}
    except ValueError as error:
        raise ValueError(f"{error}, or all") from None


def _memory(text: str) -> dict[str, Any]:
    unit = text.lstrip("0123456789. ")
    amount, scale = _decimal(text.removesuffix(unit)) or (0, 1)
    if unit == "%" and 0 < amount <= 100 * scale:
        return {"memory_bytes": 0, "memory_share": max(1, amount * WHOLE // (100 * scale))}
    if unit in _UNITS and amount * _UNITS[unit] >= MIB * scale:
        return {"memory_bytes": amount * _UNITS[unit] // scale, "memory_share": 0}
    raise ValueError(
        "give a size of 1MiB or more with its unit, as in 10GiB or 512M, or up to 100%"
    )


def _exclusive(text: str) -> dict[str, Any]:
    if text not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError("give 1 or 0")
    return {"exclusive": text in ("1", "true", "yes", "on")}


def _wait(text: str) -> dict[str, Any]:
    if not (seconds := _decimal(text.removesuffix("s"))):
        raise ValueError("give a number of seconds, as in 600")
    return {"wait": seconds[0] / seconds[1]}


def _choice(text: str, choices: list[str]) -> str:
    if text not in choices:
        raise ValueError(f"give one of {', '.join(choices)}")
    return text


def _capability(text: str) -> dict[str, Any]:
    major, dot, minor = text.partition(".")
    if text.startswith("sm"):
        digits = text[2:].removeprefix("_")
    else:
        digits = major + minor if len(minor) == 1 else major + "0" if not dot else ""
    # A bare 90 is sm90 mistyped, not version 90.
    if not (digits.isdecimal() and 2 <= len(digits) <= 3) or (text.isdecimal() and int(text) > 19):
        raise ValueError("give a compute capability, as in 8.0 or sm80")
    return {"min_capability": int(digits), "mandatory": True}


def _simulate(text: str) -> dict[str, Any]:
    from accelshard.devices.simulation import simulate

    simulate(text)
    return {"simulate": text}


SETTINGS: dict[str, Callable[[str], dict[str, Any]]] = {
    "gpus": _gpus,
    "slots-per-device": lambda text: {"slots_per_device": _count(text, 1)},
    "memory": _memory,
    "exclusive": _exclusive,
    "vendor": lambda text: {"vendor": _choice(text, vendor_names()), "mandatory": True},
    "min-capability": _capability,
    "wait": _wait,
    "simulate": _simulate,
    "ids": lambda text: {"ids": _choice(text, ["auto", "uuid", "index"])},
}


def parse_setting(setting: str, value: object, source: str) -> dict[str, Any]:
    """The Request fields that a setting gives. An error names `source`."""
    try:
        return SETTINGS[setting](str(value).strip().lower())
    except ValueError as error:
        raise Error(f"{source}: {str(value)[:80]!r} is not valid", f"{error}") from None


def parse_count(value: object, source: str) -> int:
    """Any positive count is read as the slots are."""
    return int(parse_setting("slots-per-device", value, source)["slots_per_device"])


def variable_for(setting: str) -> str:
    return "ACCELSHARD_" + setting.upper().replace("-", "_")
