"""Crews: the workers that serve one need, and whether this host can have such a crew."""

from __future__ import annotations

import time
from enum import Enum, auto
from functools import cached_property
from typing import TYPE_CHECKING

from accelshard.base.errors import counted
from accelshard.devices import Device
from accelshard.needs import WHOLE, Need, percentage
from accelshard.pool import Pool
from accelshard.pool.capacity import workers_at_once
from accelshard.pool.fit import Misfit, fit
from accelshard.pool.held import HeldLease
from accelshard.pool.placement import Ticket, raised
from accelshard.pool.reserve import EVERYTHING, reserve_for
from accelshard.pool.schedule import precedence
from accelshard.pytest_plugin.case_history import past_cases
from accelshard.pytest_plugin.suite.piles import Card, Hand, Piles
from accelshard.results import history
from accelshard.results.outcome import Outcome, allocation_of

if TYPE_CHECKING:  # it imports xdist, which --collect-only does without
    from accelshard.pytest_plugin.suite.nodes import Node

# Each size takes workers of its own, so what cases are expected to need is rounded up to few.
_PARTS, _SIZES_IN_PARTS = 48, (2, 3, 4, 6, 8, 12, 16, 24, 36)
_LAST = (1, 0.0, 0)  # as a precedence


class Role(Enum):
    ORDINARY = auto()
    GUESSES = auto()  # for cases whose peaks have yet to be seen with no cache in the way
    RETRIES = auto()


class Crew:
    def __init__(
        self, need: Need, ticket: Ticket | None, devices: list[Device], cap: int, unit: str
    ) -> None:
        self.need, self.ticket = need, ticket
        self.base = self  # the crew for its need, of which it may be a part with a larger share
        self.reserve = 0
        self.role = Role.ORDINARY
        self.candidates = ticket.candidates(devices) if ticket else []
        self.count = ticket.count if ticket else 0
        self.share = max(ticket.acceptable.values()) if ticket else 0
        self.seats = workers_at_once(ticket, devices, cap) if ticket else cap
        self.piles = Piles(self.seats, unit)
        self.workers: list[Worker] = []
        self.common: set[str] | None = None  # the cases that all of its workers have collected
        self.must_look = False  # it may collect cases that no other crew does
        self.size = 0  # in cases
        self.hired = 0
        self.false_starts = 0  # in a row
        self.is_abandoned = False
        self.precedence = precedence(ticket, 0)

    def add(self, cards: list[Card]) -> None:
        if not self.size:  # once, or crews would take turns at retiring each other
            longest = max(card.estimate or 0 for card in cards)
            self.precedence = precedence(self.ticket, longest)
        self.size += len(cards)
        self.piles.add(cards)

    @property
    def coming(self) -> int:
        return sum(not (worker.hand or worker.is_leaving) for worker in self.workers)

    @property
    def vacancies(self) -> int:
        wanted = len(self.piles.unclaimed) or int(self.must_look and self.common is None)
        staying = sum(not worker.is_leaving for worker in self.workers)
        return max(0, min(wanted - self.coming, self.seats - staying))

    def could_use_help(self, startup_seconds: float) -> bool:
        if self.coming or len(self.workers) >= self.seats:
            return False
        return self.piles.has_work_for_another(startup_seconds, time.monotonic())

    def describe(self) -> str:
        if not self.ticket:
            return "no device"
        portion = "all" if self.share == WHOLE else percentage(self.share)
        return f"{portion} of {counted(self.count, self._kind())}"

    def _kind(self) -> str:
        is_choosy = self.need.vendor or self.need.min_capability
        archs = dict.fromkeys(device.kind for device in self.candidates)
        return f"{' or '.join(archs)} device" if is_choosy else "device"


class Worker:
    def __init__(self, crew: Crew, lease: HeldLease | None, node: Node) -> None:
        self.crew, self.lease, self.node = crew, lease, node
        self.hand: Hand | None = None  # once it has collected
        self.is_leaving = False
        self.is_in_case = False
        self.has_failed = False
        self.peak = 0  # bytes, once it has gone
        self.error = ""  # why xdist lost it
        self.hired_at = time.monotonic()
        self.outcomes: list[Outcome] = []
        self.allocation = allocation_of(lease).encode()
        self._places: dict[str, int] = {}

    @property
    def devices(self) -> list[Device]:
        return self.lease.devices if self.lease else []

    @property
    def shares(self) -> dict[str, int]:
        return self.lease.own.entry.shares if self.lease else {}

    def has_enough_for(self, other: Crew) -> bool:
        """By its need, whatever an estimate has added."""
        own = self.crew.need.shares(self.devices)
        wanted = other.ticket.acceptable if other.ticket else own
        has_each = all(device in wanted and wanted[device] <= its for device, its in own.items())
        return has_each and self.crew.count >= other.count

    def seat(self, places: dict[str, int]) -> None:
        self.hand, self._places = self.crew.piles.seat(), places

    def feed(self) -> None:
        if not self.hand or self.is_leaving:
            return
        piles = self.crew.piles
        if is_retry := self.crew.role is Role.RETRIES:  # each in a fresh worker, with no cache
            self._send(piles.deal_one_pile(self.hand))
        else:
            self._send(piles.deal(self.hand, self.crew.coming, time.monotonic()))
        if is_retry or piles.is_spent(self.hand):
            self.retire()

    def retire(self) -> None:
        if not self.is_leaving:
            self.is_leaving = True
            if self.hand:
                self._send(self.crew.piles.retire(self.hand))
            self.node.shut_down()

    def leave(self, has_failed: bool) -> None:
        self.crew.workers.remove(self)
        self.node.close()
        if self.lease:
            outcome = Outcome.of_exit(int(has_failed), self.node.leaks)
            history.release(self.lease, outcome.replace(peak=self.peak, is_measured=True))
            history.append(self.lease.own.state, past_cases(self.lease.within[-1], self.outcomes))

    def _send(self, cards: list[Card]) -> None:
        if cards:
            self.node.run([self._places[card.case.name] for card in cards])


class Crews:
    def __init__(self, pool: Pool, cap: int, unit: str) -> None:
        self._pool, self._cap, self.unit = pool, cap, unit
        self._by_kind: dict[object, Crew] = {}
        self._verdicts: dict[tuple[Need, int], Crew | Misfit] = {}

    @cached_property
    def devices(self) -> list[Device]:
        """Not looked for until a need asks, so that a run on the CPU gets past a bad driver."""
        return self._pool.devices()

    @property
    def all(self) -> list[Crew]:
        return list(self._by_kind.values())

    @property
    def workers(self) -> list[Worker]:
        return [worker for crew in self._by_kind.values() for worker in crew.workers]

    def serving(self, need: Need, least: int = 1) -> Crew | Misfit:
        if (need, least) not in self._verdicts:
            self._verdicts[need, least] = self._judge(need, least)
        return self._verdicts[need, least]

    def for_peak(self, base: Crew, peak: int, role: Role = Role.ORDINARY) -> Crew:
        """The part of a crew that serves cases which are expected to reach `peak` bytes."""
        if not (reserve := reserve_for(peak, base.need, base.candidates)):
            return base
        largest = max(device.memory_bytes for device in base.candidates)
        sizes = (largest * parts // _PARTS for parts in _SIZES_IN_PARTS)
        rounded = next((size for size in sizes if size >= reserve), EVERYTHING)
        return self._part_of(base, rounded, role)

    def for_retries(self, base: Crew) -> Crew | None:
        """None inside a lease that has no whole devices to offer."""
        if min(self._pool.scope(self.devices).parent.shares.values(), default=WHOLE) < WHOLE:
            return None
        crew = self._part_of(base, EVERYTHING, Role.RETRIES)
        crew.precedence = _LAST  # so that no worker is retired for it
        return crew

    def _part_of(self, base: Crew, reserve: int, role: Role) -> Crew:
        if (kind := (base, reserve, role)) not in self._by_kind:
            assert base.ticket
            ticket = raised(base.ticket, self.devices, reserve, {})
            crew = Crew(base.need, ticket, self.devices, self._cap, self.unit)
            crew.base, crew.reserve, crew.role = base, reserve, role
            self._by_kind[kind] = crew
        return self._by_kind[kind]

    def _judge(self, need: Need, least: int) -> Crew | Misfit:
        def ticket_of(need: Need, devices: list[Device]) -> Ticket:
            ticket = self._pool.ticket(need, devices)
            if ticket.count < least:
                return self._pool.ticket(need.replace(gpus=least), devices)
            return ticket

        ticket = fit(need, self.devices if need.count else [], ticket_of)
        if isinstance(ticket, Misfit):
            return ticket
        # As a number, so that a device which is lost later does not narrow `all`.
        return self._crew(need.replace(gpus=ticket.count) if ticket else need, ticket)

    def _crew(self, need: Need, ticket: Ticket | None) -> Crew:
        """Needs that come to the same lease and the same environment share their workers."""
        kind = ticket and (
            ticket.count,
            tuple(ticket.acceptable.items()),
            need.memory_bytes,
            need.memory_share,
            bool(need.exclusive),
        )
        if kind not in self._by_kind:
            devices = self.devices if ticket else []
            self._by_kind[kind] = Crew(need, ticket, devices, self._cap, self.unit)
        return self._by_kind[kind]
