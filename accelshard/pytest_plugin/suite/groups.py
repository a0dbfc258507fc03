"""Worker groups: the workers that serve one need, and whether this host can have such a group."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cache, cached_property

from accelshard.base.errors import counted
from accelshard.devices import Device
from accelshard.needs import ALL, WHOLE, Need, percentage
from accelshard.pool import Pool
from accelshard.pool.fit import CHOICE, FAULT, Misfit, fit
from accelshard.pool.placement import Ticket, place, raised
from accelshard.pool.reserve import EVERYTHING, reserve_for
from accelshard.pytest_driver.first_lease import ticket_up_to
from accelshard.pytest_plugin.cases.requirements import Requirements
from accelshard.pytest_plugin.suite.collection import case_exclusions
from accelshard.pytest_plugin.suite.queues import Queues
from accelshard.results.bazel_warnings import Shortfall
from accelshard.results.outcome import ERROR
from accelshard.wrapper.settings import Settings

# Each size takes workers of its own, so what cases are expected to need is rounded up to few.
_PARTS, _SIZES_IN_PARTS = 48, (2, 3, 4, 6, 8, 12, 16, 24, 36)


class Role(Enum):
    ORDINARY = auto()
    FAILED_FIRST = auto()  # for the cases that --ff puts first
    GUESSES = auto()  # for cases whose peaks have yet to be seen with no cache in the way
    FRESH = auto()  # for fresh_process
    OUT_OF_MEMORY = auto()  # for --retry-oom


@dataclass(eq=False)
class Group:
    """The workers that serve one need, and the cases that are queued for them."""

    need: Need
    ticket: Ticket | None
    candidates: list[Device]
    is_serial: bool = False  # of all such groups' cases, one runs at a time
    role: Role = Role.ORDINARY
    reserve: int = 0  # bytes, if its cases are expected to need more than its share
    queues: Queues = field(default_factory=Queues)
    must_collect: bool = False  # one of its workers is to say what the suite is
    longest: float = 0.0  # of its cases' estimates

    def __post_init__(self) -> None:
        self.base = self  # the group for its need, of which it may be a part
        self.count = self.ticket.count if self.ticket else 0
        self.share = max(self.ticket.acceptable.values()) if self.ticket else 0

    @property
    def is_single_use(self) -> bool:
        """Whether each of its workers runs only one block of cases."""
        return self.role in (Role.FRESH, Role.OUT_OF_MEMORY)

    def describe(self) -> str:
        if not self.ticket:
            return "no device"
        kinds = " or ".join(dict.fromkeys(device.kind for device in self.candidates))
        noun = f"{kinds} device" if self.need.names_hardware else "device"
        portion = "all" if self.share == WHOLE else percentage(self.share)
        return f"{portion} of {counted(self.count, noun)}"


class Groups:
    def __init__(self, pool: Pool, settings: Settings) -> None:
        self.all: list[Group] = []
        self._pool, self._settings = pool, settings
        self._exclusions = case_exclusions(settings)
        self._by_kind: dict[object, Group] = {}
        # These two are asked for every case.
        self.for_case, self.wider = cache(self._for_case), cache(self._wider)

    @cached_property
    def devices(self) -> list[Device]:
        """The host's devices, found only on demand, so that a CPU run gets past a bad driver."""
        return self._pool.devices()

    @cached_property
    def default(self) -> Group | Misfit:
        return self.for_need(self._settings.need(), most=self._settings.max_gpus)

    def lose(self, device: Device, reason: str) -> None:
        """Take a lost device from each group. One that needs it keeps it, and gets no lease."""
        self.devices = [d.with_fault(reason) if d.id == device.id else d for d in self.devices]
        self.for_case.cache_clear()
        self.wider.cache_clear()
        for group in self.all:
            rest = [each for each in group.candidates if each.id != device.id]
            if group.ticket and place(group.ticket, rest, {}):
                group.candidates = rest

    def _for_case(self, requirements: Requirements) -> Group | Misfit:
        if requirements.mistake:
            return Misfit(cause=ERROR, reason=requirements.mistake)
        settings, rules = self._settings, self._settings.rules.case_needs
        need, fewest = requirements.need(rules, settings.need())
        most = settings.max_gpus if requirements.stated_need(rules).gpus is None else 0
        found = self.for_need(need, fewest, most)
        devices = found.candidates if isinstance(found, Group) else self.devices
        # One that holds on only some of the devices is left to the worker, which knows its own.
        for exclusion in (self._exclusions[number] for number in requirements.exclusions):
            if exclusion.holds_on(devices) and all(exclusion.holds_on([d]) for d in devices):
                return Misfit(cause=CHOICE, reason=f"excluded: {exclusion.reason}")
        if isinstance(found, Misfit):
            return found.replace(shortfall=Shortfall(need=need.encode(), fewest=fewest).encode())
        if not need.count:
            return found
        if 0 < most < fewest:
            return Misfit(cause=CHOICE, reason=f"it needs {fewest} devices, and --max-gpus is 1")
        # With one more device than it would get, `fit` tells whether a fault is in the way.
        if need.gpus == ALL and found.count != most:
            wider = fit(need.replace(gpus=found.count + 1), self.devices, self._pool.ticket)
            return wider if isinstance(wider, Misfit) and wider.cause == FAULT else found
        on_cpu = fit(need, self.devices, require_all=settings.require_all)
        return on_cpu if isinstance(on_cpu, Misfit) else found

    def for_need(
        self, need: Need, fewest: int = 1, most: int = 0, is_serial: bool = False
    ) -> Group | Misfit:
        def ticket_of(need: Need, devices: list[Device]) -> Ticket:
            ticket = ticket_up_to(most, self._pool, need, devices)
            return self._pool.ticket(need.replace(gpus=max(ticket.count, fewest)), devices)

        ticket = fit(need, self.devices if need.count else [], ticket_of)
        return ticket if isinstance(ticket, Misfit) else self._group(need, ticket, is_serial)

    def _group(self, need: Need, ticket: Ticket | None, is_serial: bool) -> Group:
        """Give a need's group. Needs that come to the same lease and environment share one."""
        sizes = need.memory_bytes, need.memory_share, bool(need.exclusive)
        kind = ticket and (ticket.count, tuple(ticket.acceptable.items()), sizes, is_serial)
        if kind not in self._by_kind:
            # As a number, so that a device which is lost later does not narrow `all`.
            need = need.replace(gpus=ticket.count) if ticket else need
            candidates = ticket.candidates(self.devices) if ticket else []
            self.all.append(Group(need, ticket, candidates, bool(ticket) and is_serial))
            self._by_kind[kind] = self.all[-1]
        return self._by_kind[kind]

    def for_collection(self, need: Need) -> Group:
        """Give the collector's group: the run's default one, if its need comes to the same."""
        group = self.for_need(need)
        group = group if group is self.default else self.for_need(need, is_serial=True)
        assert isinstance(group, Group)
        return group

    def _wider(self, group: Group, is_whole: bool) -> Group | None:
        """Give the group that has what `gpus="all"` would, unless this one has as much."""
        if group.role is Role.OUT_OF_MEMORY or not (group.count or self._settings.need().count):
            return None
        need = group.need.replace(gpus=ALL, exclusive=is_whole or group.need.exclusive)
        most = self._settings.max_gpus and max(self._settings.max_gpus, group.count)
        found = self.for_need(need, most=most, is_serial=True)
        if isinstance(found, Misfit):  # inside a shared lease, no device can be had whole
            return self.wider(group, False) if is_whole else None
        return found if has_more(found, group) else None

    def for_all_of(self, groups: list[Group]) -> Group | Misfit | None:
        """Give a group that has as much as each of these. None if no device suits them all."""
        needs = [group.need for group in groups if group.ticket]
        usable = [device for device in self.devices if device.usable]
        if not (suited := [d for d in usable if not any(need.objection(d) for need in needs)]):
            return None

        def size(need: Need) -> tuple[bool, int, int]:
            most_bytes = max(need.share(d) * d.memory_bytes // WHOLE for d in suited)
            return bool(need.exclusive), most_bytes, need.share(suited[0])

        archs = {device.arch for device in suited for need in needs if need.arch}
        need = max(needs, key=size).replace(
            gpus=max(need.count for need in needs),
            vendor=max(need.vendor for need in needs),
            min_capability=max(need.min_capability for need in needs),
            arch=tuple(sorted(archs)),
        )
        # A slot, a percentage or a whole device may be too few bytes on a smaller device.
        stated = max(need.memory_bytes for need in needs)
        eligible = [device for device in usable if not need.objection(device)]
        if any(need.share(d) * d.memory_bytes < stated * WHOLE for d in eligible):
            memory = stated if need.exclusive else size(need)[1]
            need = need.replace(memory_bytes=memory, memory_share=0)
        return self.for_need(need)

    def part_of(self, base: Group, peak: int, role: Role) -> Group:
        """Give the part of a group that has this role, for cases that may reach `peak` bytes."""
        if reserve := reserve_for(peak, base.need, base.candidates):
            largest = max(device.memory_bytes for device in base.candidates)
            sizes = (largest * parts // _PARTS for parts in _SIZES_IN_PARTS)
            reserve = next((size for size in sizes if size >= reserve), EVERYTHING)
        is_apart = reserve or role in (Role.FAILED_FIRST, Role.FRESH)
        return self._part(base, reserve, role) if is_apart else base

    def for_out_of_memory(self, base: Group) -> Group | None:
        """Give None inside a lease that has no whole devices to offer."""
        if not self._pool.scope(self.devices).has_whole_devices:
            return None
        return self._part(base, EVERYTHING, Role.OUT_OF_MEMORY)

    def _part(self, base: Group, reserve: int, role: Role) -> Group:
        for group in self.all:
            if (group.base, group.reserve, group.role) == (base, reserve, role):
                return group
        ticket = base.ticket and raised(base.ticket, self.devices, reserve, {})
        candidates = ticket.candidates(self.devices) if ticket else []
        self.all.append(part := Group(base.need, ticket, candidates, base.is_serial, role, reserve))
        part.base = base
        return part


def has_more(group: Group, other: Group) -> bool:
    """Say whether a group has more devices than another, or has whole what the other shared."""
    return (group.count, group.share == WHOLE) > (other.count, other.share == WHOLE)
