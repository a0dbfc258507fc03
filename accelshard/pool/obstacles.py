"""Describes the leases and tickets that block a waiting request."""

from __future__ import annotations

from accelshard.base.errors import counted
from accelshard.needs import WHOLE
from accelshard.pool.ledger import Entry, pid_namespace
from accelshard.pool.placement import Ticket, place
from accelshard.pool.schedule import Lease, loads_of
from accelshard.pool.view import View

_NAMED = 3


def describe(view: View, ticket: Ticket) -> str:
    leases = view.leases()
    earlier = view.names_before(ticket)
    if view.scope.within:  # other leases have queues of their own
        earlier = [other.name for other in view.tickets(earlier)]
    ahead = None
    if place(ticket, view.devices, loads_of(leases)):
        ahead = next(iter(view.decision_on(ticket, leases).behind), None)
    # With room to spare, what really blocks it is what blocks the request that it waits behind.
    holders = _blocking(ahead or ticket, leases)
    competitors = (other for other in view.tickets(earlier[::-1]) if other.competes_with(ticket))
    ahead = ahead or next(competitors, None)

    parts = []
    if holders:
        named = [_who(view.entries[lease.name]) for lease in holders[:_NAMED]]
        if len(holders) > _NAMED:
            named.append(f"{len(holders) - _NAMED} more")
        parts.append(f"held by {', '.join(named)}")
    if ahead:
        requests = counted(max(len(earlier), 1), "request")
        among = ", among them" if len(earlier) > 1 else ":"
        parts.append(f"{requests} ahead in the queue{among} {_who(view.entries[ahead.name])}")
    return "; ".join(parts) or "just freed"


def _blocking(ticket: Ticket, leases: list[Lease]) -> list[Lease]:
    """List the leases on the devices that are too full for a ticket: largest, then oldest first."""
    loads = loads_of(leases)
    full = {d for d, share in ticket.acceptable.items() if loads.get(d, 0) + share > WHOLE}

    def size(lease: Lease) -> int:
        return sum(share for device, share in lease.shares.items() if device in full)

    blocking = [lease for lease in leases if lease.name and size(lease)]
    return sorted(blocking, key=lambda lease: (-size(lease), lease.arrival))


def _who(entry: Entry) -> str:
    if not entry.shares:  # nothing is known of it
        return entry.label
    pid = f", pid {entry.pid}" if entry.pid_namespace == pid_namespace() else ""
    return f"{entry.label} ({entry.user}{pid})"
