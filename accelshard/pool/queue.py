"""Getting a lease: first come, first served among requests that want the same devices."""

from __future__ import annotations

import fcntl
import os
import time

from accelshard.devices.device import Device
from accelshard.errors import counted
from accelshard.needs.need import WHOLE
from accelshard.pool.ledger import (
    LEASE,
    NESTED,
    TICKET,
    Entry,
    Ledger,
    OwnEntry,
    pid_namespace,
    total_loads,
)
from accelshard.pool.placement import Ticket, best_of, place
from accelshard.statedir import lock

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

RENEW_INTERVAL = 0.5  # how often a holder looks whether its lease is still published
# A waiter dates its ticket to its next heartbeat. Far back in a queue it beats more slowly, since
# waking is all that waiting costs.
_FASTEST_BEAT, _SLOWEST_BEAT, _BEAT_PER_PLACE = 2.0, 8.0, 0.04
_OVERDUE = 3.0  # a waiter this late was stopped, and is passed over
_LOCK_PATIENCE = 1.0
_MAX_WATCHED = 200  # descriptors are limited; the heartbeat notices the rest


def _is_stale(ticket: os.stat_result | None) -> bool:
    return ticket is None or not -_OVERDUE < ticket.st_mtime - time.time() < 2 * _SLOWEST_BEAT


def _unreserved(ticket: Ticket, devices: list[Device], reserved: set[str]) -> list[Device]:
    return [device for device in ticket.candidates(devices) if device.id not in reserved]


class Applicant:
    """One request's way through the queue."""

    def __init__(self, ledger: Ledger, label: str) -> None:
        self._ledger = ledger
        self._label = label
        self._queued: OwnEntry | None = None
        self._blockers: list[str] = []
        self._ahead = 0

    def attempt(
        self, ticket: Ticket, devices: list[Device]
    ) -> tuple[OwnEntry, list[Device]] | None:
        """Take a lease if it is this request's turn and there is room."""
        reserved = self._reserved_by_earlier_waiters(ticket, devices)
        allowed = _unreserved(ticket, devices, reserved)
        if not best_of(ticket.count, allowed, {}):
            return None
        state = self._ledger.state
        device_ids = list(ticket.acceptable)
        # The lock spreads simultaneous requests evenly. Safety comes from looking again after
        # publishing, which is why a stopped holder of the lock need not be waited for.
        lock(state.fd, _LOCK_PATIENCE)
        try:
            leases = self._ledger.live(LEASE)
            if chosen := place(ticket, allowed, total_loads(list(leases.values()), device_ids)):
                own = self._publish(LEASE, ticket, chosen)
                for name in self._ledger.names(LEASE):
                    if name not in leases and (entry := self._ledger.read(name)):
                        leases[name] = entry
                loads = total_loads(list(leases.values()), device_ids)
                if own.name in leases and all(loads[device.id] <= WHOLE for device in chosen):
                    return own, chosen
                own.close()
                time.sleep(os.urandom(1)[0] / 10_000)  # so that two rivals do not meet again
        finally:
            fcntl.flock(state.fd, fcntl.LOCK_UN)
        wanted = ticket.acceptable.keys() - reserved
        self._blockers += [
            name for name, e in leases.items() if wanted & e.shares_of(device_ids).keys()
        ]
        return None

    def nest(
        self, ticket: Ticket, devices: list[Device], parent: str
    ) -> tuple[OwnEntry, list[Device]]:
        """Pick among a parent lease's devices, with no waiting."""
        state = self._ledger.state
        lock(state.fd, _LOCK_PATIENCE)
        try:
            chosen = best_of(
                ticket.count, ticket.candidates(devices), self._ledger.loads_inside(parent)
            )
            return self._publish(NESTED, ticket, chosen, parent=parent), chosen
        finally:
            fcntl.flock(state.fd, fcntl.LOCK_UN)

    def _publish(self, kind: str, ticket: Ticket, devices: list[Device], **more: str) -> OwnEntry:
        entry = Entry(
            label=self._label,
            count=ticket.count,
            shares=ticket.shares_on(devices),
            simulated=devices[0].simulated,
        )
        return self._ledger.publish(kind, entry.replace(**more))

    def _reserved_by_earlier_waiters(self, ticket: Ticket, devices: list[Device]) -> set[str]:
        # From the back, so that in a long queue each waiter reads and watches just one ticket.
        self._blockers = []
        reserved: set[str] = set()
        device_ids = list(ticket.acceptable)
        tickets = self._ledger.names(TICKET)
        earlier = [name for name in tickets if not self._queued or name < self._queued.name]
        self._ahead = len(earlier)
        for name in reversed(earlier):
            entry = self._ledger.read(name)
            if entry is None or _is_stale(self._ledger.state.stat(name)):
                continue
            if wanted := (ticket.acceptable.keys() - reserved) & entry.shares_of(device_ids).keys():
                reserved |= wanted
                self._blockers.append(name)
                if not best_of(ticket.count, _unreserved(ticket, devices, reserved), {}):
                    break
        return reserved

    @property
    def is_queued(self) -> bool:
        return self._queued is not None

    def join(self, ticket: Ticket, devices: list[Device]) -> None:
        self._queued = self._publish(TICKET, ticket, ticket.candidates(devices))

    def leave(self) -> None:
        if self._queued:
            self._queued.close()

    def wait(self, deadline: float, inventory_changed: Callable[[], bool]) -> None:
        """Sleep until another attempt may succeed."""
        import select

        watched = [self._ledger.watch(name) for name in self._blockers[:_MAX_WATCHED]]
        fifos = [fifo for fifo in watched if fifo is not None]
        behind_waiters_only = all(name.startswith(TICKET) for name in self._blockers)
        interval = min(_FASTEST_BEAT + _BEAT_PER_PLACE * self._ahead, _SLOWEST_BEAT)
        try:
            hang_ups = select.poll()
            for fifo in fifos:
                hang_ups.register(fifo, select.POLLHUP)
            ended = not fifos or len(fifos) < len(watched)
            while self._beat(interval) and not ended and (left := deadline - time.monotonic()) > 0:
                ended = (
                    bool(hang_ups.poll(min(left, interval) * 1000))
                    or not behind_waiters_only
                    or any(_is_stale(os.fstat(fifo)) for fifo in fifos)
                    or inventory_changed()
                )
        finally:
            for fifo in fifos:
                os.close(fifo)

    def _beat(self, interval: float) -> bool:
        """Show that this waiter is running, and say whether its ticket was still there."""
        assert self._queued
        if self._queued.is_published():
            os.utime(self._queued.fd, (time.time() + interval,) * 2)
            return True
        self._queued.renew()
        # The directory was emptied, so the devices only look free until the holders are back.
        time.sleep(3 * RENEW_INTERVAL)
        return False

    def obstacles(self, ticket: Ticket) -> str:
        """Who is being waited for."""
        device_ids = list(ticket.acceptable)
        leases = self._ledger.live(LEASE).values()
        holders = [
            entry for entry in leases if ticket.acceptable.keys() & entry.shares_of(device_ids)
        ]
        named = [
            e.label + f" (pid {e.pid})" * (e.pid_namespace == pid_namespace()) for e in holders[:3]
        ]
        if holders[3:]:
            named.append(f"{len(holders) - 3} more")
        parts = [f"held by {', '.join(named)}"] if named else []
        if self._ahead:
            parts.append(f"{counted(self._ahead, 'request')} ahead in the queue")
        return "; ".join(parts) or "just freed"
