"""Acquires one lease: read the ledger, ask the scheduler, publish and check, or else wait."""

from __future__ import annotations

import fcntl
import os
import select
import time

from accelshard.base.statedir import RENEW_INTERVAL, host_time, lock, pause
from accelshard.devices import Device
from accelshard.needs import WHOLE
from accelshard.pool.ledger import SLOWEST_BEAT, Entry, Ledger, OwnEntry, is_overdue, stamp_of
from accelshard.pool.placement import Ticket, best_of, place
from accelshard.pool.schedule import NEVER, loads_of, must_follow, outranks
from accelshard.pool.view import UNLISTED, Scope, View

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from accelshard.pool.lease_watcher import LeaseWatcher

# Far back in a queue a waiter beats more slowly, since waking is all that waiting costs.
_FASTEST_BEAT, _BEAT_PER_PLACE = 2.0, 0.04
_LOCK_PATIENCE = 1.0
_COLLISIONS = 5
# Behind this many of about its size, a waiter is not woken by each lease that ends. It looks for a
# gap at intervals that grow with the queue, as the cost of looking does.
_CROWD, _LOOK_PER_PLACE = 8, 0.25


class Request:
    """One process's attempts at a lease, and its ticket while it waits."""

    def __init__(
        self, ledger: Ledger, scope: Scope, label: str, sized: bool, for_worker: bool
    ) -> None:
        """Make a request. Inside a lease, one that is not `sized` is a guest: it has no share."""
        self.scope = scope
        self._ledger = ledger
        self.label, self.private_label = label, ""
        self._sized = sized
        # Until its worker starts, a sampler must not charge the lease with our other children.
        self._worker = 0 if for_worker else None
        self.is_guest = bool(scope.within) and not sized
        self._queued: OwnEntry | None = None
        self._watcher: LeaseWatcher | None = None  # most requests never wait
        self._is_first_of_its_kind = False
        self._not_before = 0.0
        self._crowd_look_due = 0.0
        # What the last attempt found.
        self._blockers: list[str] = []
        self._look_due = 0.0  # when to try again, even if no blocker has ended
        self._interval = _FASTEST_BEAT

    def attempt(
        self, ticket: Ticket, devices: list[Device], *, only_if_free: bool = False
    ) -> tuple[OwnEntry, list[Device]] | None:
        """Take a lease if the scheduler allows. `only_if_free` lets a guest be refused too."""
        if host_time() < self._not_before:
            return None
        self._blockers, self._look_due = [], 0.0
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
        remembered = self._watcher.live_holders() if self._watcher else {}
        return View(self._ledger, self.scope, devices, remembered)

    def _watch(self) -> LeaseWatcher:
        from accelshard.pool.lease_watcher import LeaseWatcher

        self._watcher = self._watcher or LeaseWatcher(self._ledger)
        return self._watcher

    def _in_line(self, view: View, ticket: Ticket) -> Ticket:
        if self._queued:
            return ticket.replace(name=self._queued.name, arrival=stamp_of(self._queued.name))
        return ticket.replace(arrival=view.listing.next_stamp())

    def _choose(self, view: View, ticket: Ticket, only_if_free: bool) -> list[Device]:
        if self.is_guest:
            view.read_holders()
            loads = loads_of(view.leases() + view.guests())
            if only_if_free:
                return place(ticket, view.devices, loads)
            return best_of(ticket.count, ticket.candidates(view.devices), loads)
        ticket = self._in_line(view, ticket)
        earlier = view.names_before(ticket)
        self._interval = min(_FASTEST_BEAT + _BEAT_PER_PLACE * len(earlier), SLOWEST_BEAT)
        leader, is_strict = self._find_leader(view, ticket, earlier)
        if leader is None:
            return self._ask_scheduler(view, ticket)
        if not is_strict and host_time() >= self._crowd_look_due:
            if chosen := self._ask_scheduler(view, ticket):
                return chosen
            self._crowd_look_due = host_time() + _LOOK_PER_PLACE * len(earlier)
        self._blockers = [leader.name]
        self._look_due = NEVER if is_strict else self._crowd_look_due
        return []

    def _find_leader(
        self, view: View, ticket: Ticket, earlier: list[str]
    ) -> tuple[Ticket | None, bool]:
        """Give the one ticket to watch, if any, and whether this one cannot start before it."""
        if self._is_first_of_its_kind:
            return None, False
        crowd = 0
        # From the back, so that in a long queue each waiter reads just one ticket, or a few.
        for other in view.tickets(earlier[::-1]):
            if must_follow(ticket, other):
                return other, True
            if _is_about_as_large(ticket, other) and not outranks(ticket, other):
                crowd += 1
            if crowd == _CROWD:
                return other, False
        self._is_first_of_its_kind = self.is_queued  # nobody can join the queue ahead of it
        return None, False

    def _ask_scheduler(self, view: View, ticket: Ticket) -> list[Device]:
        view.read_holders()
        leases = view.leases()
        names = [lease.name for lease in leases if ticket.acceptable.keys() & lease.shares.keys()]
        if place(ticket, view.devices, loads_of(leases)):
            decision = view.decision_on(ticket, leases)
            if decision.devices:
                return list(decision.devices)
            names = [other.name for other in decision.behind] + names
        if UNLISTED in names:  # there is nothing of theirs to watch
            self._interval = RENEW_INTERVAL / 2
        self._blockers = [name for name in names if name not in ("", UNLISTED)]
        self._watch().remember(view.holders)
        return []

    def _publish_and_check(
        self, view: View, ticket: Ticket, chosen: list[Device]
    ) -> OwnEntry | None:
        slot = view.free_slot()
        entry = self._entry(ticket, chosen).replace(slot=slot, worker=self._worker)
        arrival = self._in_line(view, ticket).arrival
        if self._queued:
            entry = entry.replace(arrival=arrival)
        if ticket.seconds:
            entry = entry.replace(ends=host_time() + ticket.seconds)
        stamp = max(arrival, time.time_ns())  # under an old one, its draft would look abandoned
        own = self._ledger.publish(self.scope.lease_kind, entry, stamp, self.private_label)
        view.catch_up()
        loads = loads_of(view.leases())
        fits = self.is_guest or all(loads.get(device.id, 0) <= WHOLE for device in chosen)
        if fits and view.holders_of_slot(slot) == [own.name]:
            return own
        own.close()
        return None

    def _entry(self, ticket: Ticket, devices: list[Device]) -> Entry:
        entry = Entry(
            label=self.label,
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
        stamp = self._ledger.listing().next_stamp()
        self._queued = self._ledger.publish(
            self.scope.ticket_kind, entry, stamp, self.private_label
        )
        self._queued.beat(self._interval)

    def leave(self) -> None:
        if self._queued:
            self._queued.close()
        if self._watcher:
            self._watcher.close()

    def obstacles(self, ticket: Ticket, devices: list[Device]) -> str:
        from accelshard.pool.obstacles import describe

        view = self._look(devices)
        view.read_holders()
        # Watch the holders now: a waiter that follows a ticket may not look again for long.
        self._watch().remember(view.holders)
        return describe(view, self._in_line(view, ticket))

    def wait(self, deadline: float, should_look: Callable[[], bool]) -> None:
        """Sleep until another attempt may succeed. `should_look` is asked at each heartbeat."""
        if self.beat() and (fifos := self._watch().open(self._blockers)) is not None:
            try:
                self._sleep_on(fifos, deadline, should_look)
            finally:
                for fifo in fifos:
                    os.close(fifo)
        if (left := min(self._not_before, deadline) - host_time()) > 0:
            pause(left)

    def _sleep_on(self, fifos: list[int], deadline: float, should_look: Callable[[], bool]) -> None:
        hang_ups = select.poll()
        for fifo in fifos:
            hang_ups.register(fifo, select.POLLHUP)
        longest = self._interval if fifos else RENEW_INTERVAL / 5
        while (left := deadline - host_time()) > 0:
            one_ended = hang_ups.poll(min(left, longest) * 1000)
            if not self.beat() or one_ended or host_time() >= self._look_due:
                return
            if is_overdue(os.fstat(fifos[0])) or should_look():  # the one that it follows
                return

    def beat(self) -> bool:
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


def _is_about_as_large(ticket: Ticket, other: Ticket) -> bool:
    return ticket.count >= other.count and all(
        device in other.acceptable and 2 * share > other.acceptable[device]
        for device, share in ticket.acceptable.items()
    )
