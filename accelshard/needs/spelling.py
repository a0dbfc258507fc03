"""A need as settings in text: the many spellings that are read, and the one that is written."""

from __future__ import annotations

from accelshard.base import values
from accelshard.devices import MIB
from accelshard.devices.vendors import vendor_names
from accelshard.needs import ALL, UNSTATED, WHOLE, Need, divide_up

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping

_UNITS = {"b": 1} | {
    letter + suffix: base**power
    for power, letter in enumerate("kmgt", 1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}
# NVIDIA's, AMD's, TPUs' and Intel's. The last are PCI ids, but not a100 or 4090.
_ARCH = r"sm\d{2,3}|gfx[0-9a-f]{3,4}|v\d[a-z]?|\d[a-z]|pvc|dg2|bmg|(?!.\d{3})[0-9a-f]{4}"


def _gpus(text: str) -> Need:
    try:
        return Need(gpus=ALL if text == "all" else values.count(text, least=0))
    except ValueError as error:
        raise ValueError(f"{error}, or all") from None


def _memory(text: str) -> Need:
    unit = text.lstrip("0123456789. ")
    amount, scale = values.fraction(text.removesuffix(unit)) or (0, 1)
    if unit == "%" and 0 < amount <= 100 * scale:
        return Need(memory_share=max(1, amount * WHOLE // (100 * scale)))
    if unit in _UNITS and amount * _UNITS[unit] >= MIB * scale:
        return Need(memory_bytes=amount * _UNITS[unit] // scale)
    raise ValueError(
        "give a size of 1MiB or more with its unit, as in 10GiB or 512M, or up to 100%"
    )


def _capability(text: str) -> Need:
    major, dot, minor = text.partition(".")
    if text.startswith("sm"):
        digits = text[2:].removeprefix("_")
    elif dot:
        digits = major + minor if len(minor) == 1 else ""
    else:
        digits = major + "0"
    is_level = digits.isdecimal() and 2 <= len(digits) <= 3
    # A bare 90 is sm90 mistyped, not version 90.
    if not is_level or (text.isdecimal() and int(text) > 19):
        raise ValueError("give a compute capability, as in 8.0 or sm80")
    return Need(min_capability=int(digits))


def _archs(text: str) -> Need:
    import re

    # nvcc's sm_90a is code that runs on sm90 alone.
    archs = re.sub(r"sm_?(\d+)a?\b", r"sm\1", text).replace(",", " ").split()
    if not (archs and all(re.fullmatch(_ARCH, arch, re.ASCII) for arch in archs)):
        raise ValueError("write each as `accelshard devices` does, as in sm90 or gfx942")
    return Need(arch=tuple(sorted(set(archs))))


NEED_READERS: dict[str, Callable[[str], Need]] = {
    "gpus": _gpus,
    "slots-per-device": lambda text: Need(slots_per_device=values.count(text)),
    "memory": _memory,
    "exclusive": lambda text: Need(exclusive=values.switch(text)),
    "vendor": lambda text: Need(vendor=values.choice(text, vendor_names())),
    "min-capability": _capability,
    "arch": _archs,
}
TEST_SETTINGS = tuple(name for name in NEED_READERS if name != "slots-per-device")  # the host's


def parse_need(settings: Mapping[str, object], source_of: Callable[[str], str]) -> Need:
    """Parse a need from settings, and ignore the others. An error names `source_of(setting)`."""
    need = UNSTATED
    for setting, reader in NEED_READERS.items():
        if setting in settings:
            typed = settings[setting]
            if reader is _archs and isinstance(typed, list | tuple | set | frozenset):
                typed = ",".join(map(str, typed))
            need = values.parse(reader, typed, source_of(setting)).over(need)
    return need


def spell(need: Need) -> dict[str, str]:
    """Write a need as settings. Equal needs have one spelling, and so share a Bazel cache key."""
    settings = {
        "gpus": {None: "", ALL: "all"}.get(need.gpus, str(need.gpus)),
        "slots-per-device": str(need.slots_per_device or ""),
        "memory": _spell_memory(need),
        "exclusive": {None: "", True: "1", False: "0"}[need.exclusive],
        "vendor": need.vendor,
        "min-capability": f"sm{need.min_capability:02}" if need.min_capability else "",
        "arch": ",".join(need.arch),
    }
    return {setting: text for setting, text in settings.items() if text}


def _spell_memory(need: Need) -> str:
    if need.memory_bytes:
        unit = next(unit for unit in ("gib", "mib", "b") if not need.memory_bytes % _UNITS[unit])
        return f"{need.memory_bytes // _UNITS[unit]}{unit}"
    if not need.memory_share:
        return ""
    # The shortest percentage that reads back as this share. Each is rounded up, as reading is down.
    for decimals in range(16):
        scale = 10**decimals
        percent, rest = divmod(divide_up(need.memory_share * 100 * scale, WHOLE), scale)
        text = f"{percent}.{rest:0{decimals}}%" if decimals else f"{percent}%"
        if _memory(text).memory_share == need.memory_share:
            break
    return text
