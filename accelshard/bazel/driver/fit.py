"""Whether a host can run a test with these tags, and if so, on what."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, auto

from accelshard.base.errors import Error
from accelshard.bazel import filters
from accelshard.bazel.host import Host, architectures
from accelshard.devices.device import Device
from accelshard.needs.need import ALL, UNSTATED, Need
from accelshard.needs.resolver import resolve
from accelshard.needs.tags import MULTI_GPU_TAGS, implied_need, macro_need, meaning_of
from accelshard.pool.placement import Ticket, left_out, ticket_for
from accelshard.rules.rules import NeedRule, Rules, encode_rules

SERIAL_TAGS = frozenset({"exclusive", "exclusive-if-local"})  # Bazel runs these alone, and last


class Cause(Enum):
    CHOICE = auto()  # a filter, a preset or an exclusion
    HARDWARE = auto()
    FAULT = auto()  # it would run if a device were not faulty


@dataclass(frozen=True)
class LeftOut:
    cause: Cause
    reason: str
    devices: tuple[Device, ...] = field(default=(), compare=False)  # what it would get, if known


@dataclass(frozen=True, eq=False)
class Fit:
    rules: str  # encoded, as the wrapper gets them
    ticket: Ticket | None = None  # None: no lease
    devices: tuple[Device, ...] = ()  # those that it may get
    need: Need = UNSTATED
    slots_per_device: int = 0  # if the preset overrules the setting


def bears_on_need(tag: str) -> bool:
    return bool(
        tag in SERIAL_TAGS
        or meaning_of(tag)
        or implied_need([tag], UNSTATED) != UNSTATED
        or macro_need([tag]) != UNSTATED
    )


class Fitter:
    def __init__(self, host: Host) -> None:
        self._host = host
        configs = ("single_gpu", "multi_gpu") if host.devices else ("cpu",)
        self._by_preset = [filters.hardware_filter(host, c) for c in configs if host.choices.preset]
        self._by_preset_on_any_hardware = [
            [entry for entry in entries if not (entry[0] == "-" and meaning_of(entry[1:]))]
            for entries in self._by_preset
        ]

    def fit(self, tags: tuple[str, ...], stated: Need) -> Fit | LeftOut:
        """`stated` is the test's [[need]]."""
        host = self._host
        verdict = self._fit_on(host.devices, tags, stated)
        if isinstance(verdict, Fit):
            return verdict
        if host.driver_fault:
            return LeftOut(Cause.FAULT, host.driver_fault)
        faulty = [device for device in host.found if device.trouble]
        sound = [device for device in host.devices if not device.trouble]
        mended = [device.mended(_least_capability(tags, stated)) for device in faulty]
        if faulty and isinstance(fit := self._fit_on(sound + mended, tags, stated), Fit):
            faults = "; ".join(f"{device.title} is faulty: {device.trouble}" for device in faulty)
            return LeftOut(Cause.FAULT, faults, fit.devices)
        if not host.devices:
            return LeftOut(Cause.HARDWARE, f"this host has no GPU{left_out(UNSTATED, host.found)}")
        return verdict

    def after_filters(self, tags: tuple[str, ...], verdict: Fit | LeftOut) -> Fit | LeftOut:
        host = self._host
        if not filters.passes(tags, host.tags):
            return LeftOut(Cause.CHOICE, f"filtered by the project's tags {','.join(host.tags)}")
        if not self._by_preset or any(filters.passes(tags, each) for each in self._by_preset):
            return verdict
        # A preset follows the hardware, so it must not hide that a GPU is missing or broken.
        is_wanted = any(filters.passes(tags, each) for each in self._by_preset_on_any_hardware)
        is_lacking = isinstance(verdict, LeftOut) and (
            verdict.cause is Cause.FAULT or not host.devices
        )
        if is_wanted and is_lacking:
            return verdict
        return LeftOut(Cause.CHOICE, f"not selected on this host by --preset {host.choices.preset}")

    def is_worth_building(self, tags: tuple[str, ...]) -> bool:
        """For a target that is no test. Only a negative tag speaks against it."""
        host = self._host
        entries = set(host.tags)
        if self._by_preset:
            entries |= set.intersection(*map(set, self._by_preset))
        if any(f"-{tag}" in entries for tag in tags if tag not in MULTI_GPU_TAGS):
            return False
        return host.settings.need().count == 0 or not self._unmet_tag(host.devices, tags)

    def _fit_on(self, devices: list[Device], tags: tuple[str, ...], stated: Need) -> Fit | LeftOut:
        host = self._host
        macro = macro_need(tags)
        if SERIAL_TAGS.intersection(tags):
            stated = stated.over(Need(exclusive=True))
        declared = resolve(marker=macro, file=stated, tag=implied_need(tags, host.multi_gpu_need()))
        # As the wrapper will see it: the macro sets the target's variables, which beat the run's.
        need = host.settings.replace(
            variable=macro.over(host.settings.variable), rules=self._stating(declared)
        ).need()
        falls_back_to_cpu = not devices and not need.is_mandatory
        if need.count == 0 or falls_back_to_cpu:
            vendor_tags = tuple(tag for tag in tags if (m := meaning_of(tag)) and not m.gpus)
            if declared.gpus == 0 and (tag := self._unmet_tag(devices, vendor_tags)):
                return LeftOut(Cause.HARDWARE, f"no device here meets the tag {tag}")
            return Fit(encode_rules(self._stating(Need(gpus=0))))
        if tag := self._unmet_tag(devices, tags):
            return LeftOut(Cause.HARDWARE, f"no device here meets the tag {tag}")
        slots = self._slots_by_preset(need)
        need = Need(slots_per_device=slots).over(need)
        try:
            ticket = ticket_for(need, self._meeting(devices, tags))
        except Error as error:
            return LeftOut(Cause.HARDWARE, error.cause)
        if ticket.count < 2 and declared.gpus == ALL and set(tags) & set(MULTI_GPU_TAGS):
            reason = "the test needs several devices, and the pool or ACCELSHARD_GPUS gives 1"
            return LeftOut(Cause.HARDWARE, reason)
        candidates = ticket.candidates(devices)
        # A GPU is mandatory from here on, in case the driver vanishes.
        rules = self._stating(declared.replace(gpus=declared.count)).replace(
            archs=architectures(candidates), all=ticket.count if need.gpus == ALL else 0
        )
        return Fit(encode_rules(rules), ticket, tuple(candidates), need, slots)

    def _slots_by_preset(self, need: Need) -> int:
        at_once = self._host.preset.multi_gpu_jobs
        return min(at_once, need.slots_per_device or at_once) if need.count != 1 else 0

    def _meeting(self, devices: list[Device], tags: tuple[str, ...]) -> list[Device]:
        meanings = list(filter(None, map(meaning_of, tags)))
        return [d for d in devices if all(self._host.admits(meaning, d) for meaning in meanings)]

    def _unmet_tag(self, devices: list[Device], tags: tuple[str, ...]) -> str:
        """The first that leaves no device. Where there is none, a vendor's tag alone is no bar."""
        left = devices
        for tag in tags:
            if meaning := meaning_of(tag):
                left = self._meeting(left, (tag,))
                if not left and (meaning.gpus or devices):
                    return tag
        return ""

    def _stating(self, need: Need) -> Rules:
        return Rules(default=self._host.rules.default, needs=(NeedRule(need=need),))


def _least_capability(tags: tuple[str, ...], stated: Need) -> int:
    levels = [meaning.capability for meaning in filter(None, map(meaning_of, tags))]
    return max(stated.min_capability, *levels, 0)
