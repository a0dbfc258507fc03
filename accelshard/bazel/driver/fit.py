"""Whether a host can run a test with these tags, and if so, on what."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, partial, reduce

from accelshard.base.errors import Error
from accelshard.bazel import filters
from accelshard.bazel.host import Host, architectures
from accelshard.devices import Device
from accelshard.devices.masks import masks_in
from accelshard.needs import ALL, UNSTATED, Need, resolve
from accelshard.needs.spelling import NEED_READERS, parse_need
from accelshard.needs.tags import MULTI_GPU_TAGS, implied_need, macro_need, meaning_of
from accelshard.pool.fit import CHOICE, FAULT, HARDWARE, Misfit, fit
from accelshard.pool.placement import Ticket, left_out, ticket_for
from accelshard.rules import NeedRule, Rules, encode_rules
from accelshard.wrapper.settings import variable_for

SERIAL_TAGS = frozenset({"exclusive", "exclusive-if-local"})  # Bazel runs these alone, and last


@dataclass(frozen=True)
class Requirements:
    """The tags, variables and rules that bear on one target's need."""

    tags: tuple[str, ...] = ()
    env: tuple[tuple[str, str], ...] = ()
    rules: tuple[NeedRule, ...] = ()  # the [[need]]s that cover it, in the file's order

    @cached_property
    def variable(self) -> Need:
        """What its env states."""
        env = dict(self.env)
        typed = {name: text for name in NEED_READERS if (text := env.get(variable_for(name)))}
        try:
            return parse_need(typed, variable_for)
        except Error:
            return UNSTATED  # its wrapper will say what is wrong, and fail only this test


@dataclass(frozen=True, eq=False)
class Fit:
    """What a test that can run on this host will get."""

    rules: str  # encoded, as the wrapper gets them
    ticket: Ticket | None = None  # None: no lease
    devices: tuple[Device, ...] = ()  # those that it may get
    need: Need = UNSTATED
    slots_per_device: int = 0  # if the preset overrules the setting
    is_hidden: bool = False  # its env hides every device


def is_about_hardware(tag: str) -> bool:
    return bool(meaning_of(tag)) or implied_need([tag], UNSTATED) != UNSTATED


def bears_on_need(tag: str) -> bool:
    return tag in SERIAL_TAGS or is_about_hardware(tag) or macro_need([tag]) != UNSTATED


class Fitter:
    """Works out each target's need, and asks `pool.fit` whether this host can serve it."""

    def __init__(self, host: Host, on_bazels_clock: bool = False) -> None:
        self._host = host
        # Bazel's resources count in ordinary slots.
        self._multi_gpu_slots = 0 if on_bazels_clock else host.preset.multi_gpu_jobs
        configs = ("single_gpu", "multi_gpu") if host.devices else ("cpu",)
        self._by_preset = [filters.hardware_filter(host, c) for c in configs if host.choices.preset]
        self._by_preset_on_any_hardware = [
            [entry for entry in entries if not (entry[0] == "-" and meaning_of(entry[1:]))]
            for entries in self._by_preset
        ]

    def fit(self, requirements: Requirements) -> Fit | Misfit:
        """Decide what a test runs on, or why it cannot run."""
        host = self._host
        verdict = self._fit(requirements)
        if isinstance(verdict, Fit) or verdict.cause == FAULT:
            return verdict
        if host.driver_fault:
            return Misfit(cause=FAULT, reason=host.driver_fault)
        if not host.devices:
            reason = f"this host has no GPU{left_out(UNSTATED, host.found)}"
            return Misfit(cause=HARDWARE, reason=reason)
        return verdict

    def after_filters(self, tags: tuple[str, ...], verdict: Fit | Misfit) -> Fit | Misfit:
        host = self._host
        if not filters.passes(tags, host.tags):
            deciding = [f"-{tag}" for tag in tags if f"-{tag}" in host.tags]
            entries = ",".join(deciding[:1] or filters.positives(host.tags))
            return Misfit(cause=CHOICE, reason=f"filtered by the project's tags {entries}")
        if not self._by_preset or any(filters.passes(tags, each) for each in self._by_preset):
            return verdict
        # A preset follows the hardware, so it must not hide that a GPU is missing or broken.
        is_wanted = any(filters.passes(tags, each) for each in self._by_preset_on_any_hardware)
        is_lacking = isinstance(verdict, Misfit) and (verdict.cause == FAULT or not host.devices)
        if is_wanted and is_lacking:
            return verdict
        reason = f"not selected on this host by --preset {host.choices.preset}"
        return Misfit(cause=CHOICE, reason=f"{reason}: {self._deciding_tag(tags)}")

    def _deciding_tag(self, tags: tuple[str, ...]) -> str:
        """Say why the preset's job for a test of this width does not take it."""
        entries = self._by_preset[0 if set(tags).isdisjoint(MULTI_GPU_TAGS) else -1]
        if barred := next((tag for tag in tags if f"-{tag}" in entries), ""):
            return f"it has the tag {barred}"
        return f"it has none of the tags {' '.join(filters.positives(entries))}"

    def is_worth_building(self, tags: tuple[str, ...]) -> bool:
        """Say whether to build a target that is no test. Of a filter, only negative tags count."""
        host = self._host
        entries = set(host.tags)
        if self._by_preset:
            entries |= set.intersection(*map(set, self._by_preset))
        if any(f"-{tag}" in entries for tag in tags if tag not in MULTI_GPU_TAGS):
            return False
        return host.settings.need().count == 0 or not self._unmet_tag(host.devices, tags)

    def is_hidden(self, requirements: Requirements) -> bool:
        return self._host.is_hidden_by(masks_in(dict(requirements.env)))

    def _declared(self, requirements: Requirements) -> Need:
        stated = reduce(lambda lower, rule: rule.need.over(lower), requirements.rules, UNSTATED)
        if SERIAL_TAGS.intersection(requirements.tags):
            stated = stated.over(Need(exclusive=True))
        implied = implied_need(requirements.tags, self._host.multi_gpu_need())
        return resolve(marker=macro_need(requirements.tags), file=stated, tag=implied)

    def runs_need(self, requirements: Requirements) -> Need:
        """Give what the run's variables state, less a count below what the test's tags ask for."""
        runs, width = self._host.settings.variable, self._host.width
        if runs.gpus and implied_need(requirements.tags, Need(gpus=ALL)).count not in (0, 1):
            given, own = (
                width if n == ALL else n for n in (runs.gpus, self._declared(requirements).count)
            )
            return runs if given > own else runs.replace(gpus=None)
        return runs

    def need_of(self, requirements: Requirements) -> Need:
        """Give the need as the wrapper will see it: a target's variables beat the run's."""
        own = requirements.variable.over(macro_need(requirements.tags))
        variable = own.over(self.runs_need(requirements))
        rules = self._stating(self._declared(requirements))
        return self._host.settings.replace(variable=variable, rules=rules).need()

    def _fit(self, requirements: Requirements) -> Fit | Misfit:
        if self.is_hidden(requirements):
            return Fit(encode_rules(self._stating(Need(gpus=0))), is_hidden=True)
        host, tags = self._host, requirements.tags
        declared, need = self._declared(requirements), self.need_of(requirements)
        slots = self._slots_by_preset(need)
        need = Need(slots_per_device=slots).over(need)
        devices = host.devices + [device for device in host.found if device.faulty]
        needs_several = need.gpus == ALL and not set(tags).isdisjoint(MULTI_GPU_TAGS)
        ticket_of = partial(self._ticket, tags, needs_several)
        ticket = fit(need, devices, ticket_of, _least_capability(tags), host.settings.require_all)
        if isinstance(ticket, Misfit):
            return ticket
        if ticket is None:
            vendor_tags = tuple(tag for tag in tags if (m := meaning_of(tag)) and not m.gpus)
            if (
                declared.gpus == 0
                and host.devices
                and (tag := self._unmet_tag(devices, vendor_tags))
            ):
                return Misfit(cause=HARDWARE, reason=f"no device here meets the tag {tag}")
            return Fit(encode_rules(self._stating(Need(gpus=0))))
        candidates = ticket.candidates(devices)
        # A GPU is mandatory from here on, in case the driver vanishes.
        rules = self._stating(declared.replace(gpus=need.count)).replace(
            archs=architectures(candidates), all=ticket.count if need.gpus == ALL else 0
        )
        return Fit(encode_rules(rules), ticket, tuple(candidates), need, slots)

    def _ticket(
        self, tags: tuple[str, ...], needs_several: bool, need: Need, devices: list[Device]
    ) -> Ticket:
        usable = [device for device in devices if device.usable]
        fix = "run it on another host"
        if tag := self._unmet_tag(usable, tags):
            raise Error(f"no device here meets the tag {tag}", fix)
        ticket = ticket_for(need, self._meeting(usable, tags))
        if needs_several and ticket.count < 2:
            cause = "the test needs several devices, and the pool has 1"
            raise Error(cause, fix)
        return ticket

    def _slots_by_preset(self, need: Need) -> int:
        at_once = self._multi_gpu_slots
        return min(at_once, need.slots_per_device or at_once) if need.count != 1 else 0

    def _meeting(self, devices: list[Device], tags: tuple[str, ...]) -> list[Device]:
        meanings = list(filter(None, map(meaning_of, tags)))
        return [d for d in devices if all(self._host.admits(meaning, d) for meaning in meanings)]

    def _unmet_tag(self, devices: list[Device], tags: tuple[str, ...]) -> str:
        """Give the first tag that leaves no device. With none at all, a vendor's tag is no bar."""
        left = devices
        for tag in tags:
            if meaning := meaning_of(tag):
                left = self._meeting(left, (tag,))
                if not left and (meaning.gpus or devices):
                    return tag
        return ""

    def _stating(self, need: Need) -> Rules:
        return Rules(default=self._host.rules.default, needs=(NeedRule(need=need),))


def _least_capability(tags: tuple[str, ...]) -> int:
    return max((meaning.capability for meaning in filter(None, map(meaning_of, tags))), default=0)
