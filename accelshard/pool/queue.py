"""One request's way to a lease: look, ask the scheduler, publish, and look again, or else wait."""

from __future__ import annotations

import fcntl
import os
import select

from accelshard.devices.device import Device
from accelshard.needs.need import WHOLE
from accelshard.pool.ledger import (
    SLOWEST_BEAT,
    Entry,
    Ledger,
    OwnEntry,
    has_writer,
    is_overdue,
    stamp_of,
)
from accelshard.pool.placement import Ticket, best_of, place
from accelshard.pool.schedule import loads_of, must_follow
from accelshard.pool.view import UNLISTED, Scope, View
from accelshard.statedir import host_time, lock, pause

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

RENEW_INTERVAL = 0.5  # how often a holder looks whether its lease is still published
# Far back in a queue a waiter beats more slowly, since waking is all that waiting costs.
_FASTEST_BEAT, _BEAT_PER_PLACE = 2.0, 0.04
_LOCK_PATIENCE = 1.0
_COLLISIONS = 5
_MAX_WATCHED = 200  # descriptors are limited; the heartbeat notices the rest


class Applicant:
    def __init__(self, ledger: Ledger, scope: Scope, label: str, sized: bool) -> None:
        """Inside a lease, a request that is not `sized` is a guest: it takes no capacity."""
        self.scope = scope
        self._ledger = ledger
        self._label = label
        self._sized = sized
        self._is_guest = bool(scope.within) and not sized
        self._queued: OwnEntry | None = None
        self._is_first_of_its_kind = False
        self._not_before = 0.0
        # What the last attempt found.
        self._blockers: dict[str, Entry] = {}
        self._follows = False  # a ticket, so that nothing else matters until that has gone
        self._interval = _FASTEST_BEAT
        # The blockers stay open, which shows that they live even if their files are removed.
        self._watched: dict[str, tuple[int, Entry]] = {}

    def attempt(
        self, ticket: Ticket, devices: list[Device], *, only_if_free: bool = False
    ) -> tuple[OwnEntry, list[Device]] | None:
        """Take a lease if the scheduler allows. `only_if_free` lets a guest be refused too."""
        if host_time() < self._not_before:
            return None
        self._blockers, self._follows = {}, False
        for _ in range(_COLLISIONS):
            view = self._look(devices)
            if not (chosen := self._choose(view, ticket, only_if_free)):
                return None
            # The lock spreads simultaneous requests evenly. Safety comes from looking again after
            # publishing, which is why a stopped holder of the lock need not be waited for.
            lock(self._ledger.state.fd, _LOCK_PATIENCE)
            try:
                if view.catch_up():
                    view = self._look(devices)
                    if not (chosen := self._choose(view, ticket, only_if_free)):
                        return None
                if own := self._publish_and_check(view, ticket, chosen):
                    return own, chosen
            finally:
                fcntl.flock(self._ledger.state.fd, fcntl.LOCK_UN)
            pause(os.urandom(1)[0] / 10_000)  # so that two rivals do not meet again
        return None

    def _look(self, devices: list[Device]) -> View:
        alive = {
            name: entry
            for name, (fifo, entry) in self._watched.items()
            if name.startswith(self.scope.lease_kind + ".") and has_writer(fifo)
        }
        return View(self._ledger, self.scope, devices, alive)

    def _in_line(self, view: View, ticket: Ticket) -> Ticket:
        if self._queued:
            return ticket.replace(name=self._queued.name, arrival=stamp_of(self._queued.name))
        return ticket.replace(arrival=view.listing.next_stamp())

    def _choose(self, view: View, ticket: Ticket, only_if_free: bool) -> list[Device]:
        if self._is_guest:
            view.read_holders()
            loads = loads_of(view.leases() + view.guests())
            if only_if_free:
                return place(ticket, view.devices, loads)
            return best_of(ticket.count, ticket.candidates(view.devices), loads)
        ticket = self._in_line(view, ticket)
        earlier = view.names_before(ticket)
        self._interval = min(_FASTEST_BEAT + _BEAT_PER_PLACE * len(earlier), SLOWEST_BEAT)
        # From the back, so that in a long queue each waiter reads and watches just one ticket.
        for other in () if self._is_first_of_its_kind else view.tickets(earlier[::-1]):
            if must_follow(ticket, other):
                self._blockers, self._follows = {other.name: view.entries[other.name]}, True
                return []
        self._is_first_of_its_kind = self.is_queued  # nobody can join the queue ahead of it
        view.read_holders()
        leases = view.leases()
        names = [lease.name for lease in leases if ticket.acceptable.keys() & lease.shares.keys()]
        if place(ticket, view.devices, loads_of(leases)):
            verdict = view.verdict_on(ticket, leases)
            if verdict.devices:
                return list(verdict.devices)
            names = [other.name for other in verdict.behind] + names
        if UNLISTED in names:  # there is nothing of theirs to watch
            self._interval = RENEW_INTERVAL / 2
        self._blockers = {name: view.entries[name] for name in names if name not in ("", UNLISTED)}
        return []

    def _publish_and_check(
        self, view: View, ticket: Ticket, chosen: list[Device]
    ) -> OwnEntry | None:
        slot = view.free_slot()
        entry = self._entry(ticket, chosen).replace(slot=slot)
        if self._queued:
            entry = entry.replace(arrival=stamp_of(self._queued.name))
        if ticket.seconds:
            entry = entry.replace(ends=host_time() + ticket.seconds)
        own = self._ledger.publish(self.scope.lease_kind, entry, view.listing)
        view.catch_up()
        loads = loads_of(view.leases())
        fits = self._is_guest or all(loads.get(device.id, 0) <= WHOLE for device in chosen)
        if fits and view.holders_of_slot(slot) == [own.name]:
            return own
        own.close()
        return None

    def _entry(self, ticket: Ticket, devices: list[Device]) -> Entry:
        entry = Entry(
            label=self._label,
            count=ticket.count,
            shares=ticket.shares_on(devices),
            simulated=devices[0].simulated,
        )
        if ticket.run or ticket.seconds:
            entry = entry.replace(run=ticket.run, rank=ticket.rank, seconds=ticket.seconds)
        if within := self.scope.within:
            entry = entry.replace(parent=within[-1], inside=within[0], sized=self._sized)
        return entry

    @property
    def is_queued(self) -> bool:
        return self._queued is not None

    def join(self, ticket: Ticket, devices: list[Device]) -> None:
        entry = self._entry(ticket, ticket.candidates(devices)).replace(backfills=True)
        self._queued = self._ledger.publish(self.scope.ticket_kind, entry, self._ledger.listing())
        self._queued.beat(self._interval)

    def leave(self) -> None:
        if self._queued:
            self._queued.close()
        for fifo, _ in self._watched.values():
            os.close(fifo)

    def obstacles(self, ticket: Ticket, devices: list[Device]) -> str:
        from accelshard.pool.obstacles import describe

        view = self._look(devices)
        return describe(view, self._in_line(view, ticket))

    def wait(self, deadline: float, should_look: Callable[[], bool]) -> None:
        """Sleep until another attempt may succeed. `should_look` is asked at each heartbeat."""
        hang_ups = select.poll()
        ended = not self._watch_blockers()
        for fifo, _ in self._watched.values():
            hang_ups.register(fifo, select.POLLHUP)
        while self._beat() and not ended and (left := deadline - host_time()) > 0:
            # With nothing to watch, only a short time can tell.
            longest = self._interval if self._watched else RENEW_INTERVAL / 5
            ended = (
                bool(hang_ups.poll(min(left, longest) * 1000))
                or not self._follows
                or any(is_overdue(os.fstat(fifo)) for fifo, _ in self._watched.values())
                or should_look()
            )
        if (left := min(self._not_before, deadline) - host_time()) > 0:
            pause(left)

    def _watch_blockers(self) -> bool:
        """Says whether all of them are still there."""
        before, self._watched = self._watched, {}
        blockers = list(self._blockers.items())[:_MAX_WATCHED]
        for name, entry in blockers:
            if (fifo := self._ledger.watch(name)) is not None:
                self._watched[name] = (fifo, entry)
            elif name in before and has_writer(before[name][0]):
                self._watched[name] = before.pop(name)
        for fifo, _ in before.values():
            os.close(fifo)
        return len(self._watched) == len(blockers)

    def _beat(self) -> bool:
        """Show that this waiter is running, and say whether its ticket was still there."""
        assert self._queued
        if not (was_published := self._queued.is_published()):
            try:
                self._queued.renew()
            except FileNotFoundError:
                pass  # the deletion is still going on
            # The directory was emptied, so the devices only look free until the holders are back.
            self._not_before = host_time() + 3 * RENEW_INTERVAL
        self._queued.beat(self._interval)
        return was_published
