"""Getting a lease: first come, first served among requests that want the same devices."""

from __future__ import annotations

import fcntl
import os
import time

from accelshard.devices.device import Device
from accelshard.errors import counted
from accelshard.pool.ledger import (
    LEASE,
    NESTED,
    TICKET,
    Claim,
    Entry,
    Ledger,
    pid_namespace,
    total_loads,
)
from accelshard.pool.placement import Demand
from accelshard.pool.request import WHOLE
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


class Applicant:
    """One request's way through the queue."""

    def __init__(self, ledger: Ledger, label: str) -> None:
        self._ledger = ledger
        self._label = label
        self._ticket: Claim | None = None
        self._blockers: list[str] = []
        self._ahead = 0

    def attempt(self, demand: Demand) -> tuple[Claim, list[Device]] | None:
        """Take a lease if it is this request's turn and there is room."""
        reserved = self._reserved_by_earlier_waiters(demand)
        if not demand.could_avoid(reserved):
            return None
        state = self._ledger.state
        ids = list(demand.shares)
        # The lock spreads simultaneous requests evenly. Safety comes from looking again after
        # publishing, which is why a stopped holder of the lock need not be waited for.
        lock(state.fd, _LOCK_PATIENCE)
        try:
            leases = self._ledger.live(LEASE)
            if chosen := demand.place(total_loads(list(leases.values()), ids), reserved):
                claim = self._publish(LEASE, demand, chosen)
                for name in self._ledger.names(LEASE):
                    if name not in leases and (entry := self._ledger.read(name)):
                        leases[name] = entry
                loads = total_loads(list(leases.values()), ids)
                if claim.name in leases and all(loads[device.id] <= WHOLE for device in chosen):
                    return claim, chosen
                claim.close()
                time.sleep(os.urandom(1)[0] / 10_000)  # so that two rivals do not meet again
        finally:
            fcntl.flock(state.fd, fcntl.LOCK_UN)
        wanted = demand.shares.keys() - reserved
        self._blockers += [name for name, e in leases.items() if wanted & e.shares_of(ids).keys()]
        return None

    def nest(self, demand: Demand, parent: str) -> tuple[Claim, list[Device]]:
        """Pick among a parent lease's devices, with no waiting."""
        state = self._ledger.state
        lock(state.fd, _LOCK_PATIENCE)
        try:
            chosen = demand.best_of(demand.candidates, self._ledger.loads_inside(parent))
            return self._publish(NESTED, demand, chosen, parent=parent), chosen
        finally:
            fcntl.flock(state.fd, fcntl.LOCK_UN)

    def _publish(self, kind: str, demand: Demand, devices: list[Device], **more: str) -> Claim:
        entry = Entry(
            label=self._label,
            count=demand.count,
            shares={device.id: demand.shares[device.id] for device in devices},
            simulated=devices[0].simulated,
        )
        return self._ledger.publish(kind, entry.replace(**more))

    def _reserved_by_earlier_waiters(self, demand: Demand) -> set[str]:
        # From the back, so that in a long queue each waiter reads and watches just one ticket.
        self._blockers = []
        reserved: set[str] = set()
        ids = list(demand.shares)
        tickets = self._ledger.names(TICKET)
        earlier = [name for name in tickets if not self._ticket or name < self._ticket.name]
        self._ahead = len(earlier)
        for name in reversed(earlier):
            entry = self._ledger.read(name)
            if entry is None or _is_stale(self._ledger.state.stat(name)):
                continue
            if wanted := (demand.shares.keys() - reserved) & entry.shares_of(ids).keys():
                reserved |= wanted
                self._blockers.append(name)
                if not demand.could_avoid(reserved):
                    break
        return reserved

    @property
    def is_queued(self) -> bool:
        return self._ticket is not None

    def join(self, demand: Demand) -> None:
        self._ticket = self._publish(TICKET, demand, demand.candidates)

    def leave(self) -> None:
        if self._ticket:
            self._ticket.close()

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
        assert self._ticket
        if self._ticket.is_published():
            os.utime(self._ticket.fd, (time.time() + interval,) * 2)
            return True
        self._ticket.renew()
        # The directory was emptied, so the devices only look free until the holders are back.
        time.sleep(3 * RENEW_INTERVAL)
        return False

    def obstacles(self, demand: Demand) -> str:
        """Who is being waited for."""
        ids = list(demand.shares)
        leases = self._ledger.live(LEASE).values()
        holders = [entry for entry in leases if demand.shares.keys() & entry.shares_of(ids)]
        named = [
            e.label + f" (pid {e.pid})" * (e.pid_namespace == pid_namespace()) for e in holders[:3]
        ]
        if holders[3:]:
            named.append(f"{len(holders) - 3} more")
        parts = [f"held by {', '.join(named)}"] if named else []
        if self._ahead:
            parts.append(f"{counted(self._ahead, 'request')} ahead in the queue")
        return "; ".join(parts) or "just freed"
