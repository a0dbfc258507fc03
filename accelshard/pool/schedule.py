"""The scheduler: who starts now, and on which devices. No I/O and no clock.

1. Tickets are taken in order of arrival. Ranks reorder those of one run.
2. A ticket starts if there is room on devices that are not kept for an earlier one.
3. While senior leases block a ticket, later ones may use what it cannot use yet. If estimates say
   when it can start, its share is kept from those that are expected to run past that moment.
4. Once only junior leases block it, its devices are kept from everyone. A ticket has only so many
   seniors, so it cannot starve, whatever the estimates say.
"""

from __future__ import annotations

from accelshard.base.record import Record
from accelshard.devices import NO_INDEX, Device
from accelshard.needs import WHOLE
from accelshard.pool.placement import Ticket, place

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

NEVER = float("inf")


class Lease(Record):
    name: str = ""
    shares: dict[str, int] = {}  # by device
    ends: float = NEVER  # by its estimate
    # The fields below are copied from its ticket.
    arrival: int = 0
    run: str = ""
    rank: int = 0


class Decision(Record):
    ticket: Ticket = Ticket()
    devices: tuple[Device, ...] = ()  # none: it waits
    behind: tuple[Ticket, ...] = ()  # the earlier tickets that get or keep devices that it wants


def schedule(
    devices: list[Device], leases: list[Lease], tickets: list[Ticket], now: float
) -> Iterator[Decision]:
    """Decide on each ticket, in the order of the queue. No decision depends on a later one."""
    leases = list(leases)
    loads = loads_of(leases)
    reservations: list[_Reservation] = []
    started: list[Ticket] = []
    blocked: list[Ticket] = []  # one of each kind: a second would keep nothing more
    for ticket in in_order(tickets):
        candidates = _candidates(ticket, devices)
        in_the_way = [r for r in reservations if any(r.bars(ticket, d, now) for d in candidates)]
        allowed = _allowed(ticket, candidates, in_the_way, now)
        if chosen := place(ticket, allowed, loads):
            lease = lease_for(ticket, chosen, now)
            leases.append(lease)
            _charge(loads, lease)
            for reservation in reservations:
                reservation.count_in(lease)
            started.append(ticket)
            yield Decision(ticket=ticket, devices=tuple(chosen))
            continue
        behind = [r.ticket for r in in_the_way] + [t for t in started if t.competes_with(ticket)]
        yield Decision(ticket=ticket, behind=tuple(behind))
        if not any(ticket.asks_the_same_as(other) for other in blocked):
            blocked.append(ticket)
            if kept := _reserve(ticket, candidates, leases, in_the_way, now):
                reservations.append(kept)


def in_order(tickets: list[Ticket]) -> list[Ticket]:
    """Sort tickets by arrival, then rank. For fairness, none overtakes one of another run."""
    batches: list[list[Ticket]] = []
    for ticket in sorted(tickets, key=lambda ticket: (ticket.arrival, ticket.name)):
        if batches and ticket.run and ticket.run == batches[-1][0].run:
            batches[-1].append(ticket)
        else:
            batches.append([ticket])
    return [ticket for batch in batches for ticket in sorted(batch, key=lambda t: t.rank)]


def precedence(ticket: Ticket | None, seconds: float) -> tuple[int, float, int]:
    """Give the key by which a run ranks its tests, lowest first. No ticket: a test on the CPU.

    Whole devices go first and widest first, since shares would have to drain for them later.
    Then the longest go, so that the run does not end on one test; among equals, the largest.
    """
    if not ticket:
        return 0, -seconds, 0
    share = max(ticket.acceptable.values())
    whole_devices = ticket.count if share == WHOLE else 0
    return -whole_devices, -seconds, -ticket.count * share


def outranks(one: Ticket | Lease, other: Ticket) -> bool:
    return bool(one.run) and one.run == other.run and one.rank < other.rank


def must_follow(ticket: Ticket, earlier: Ticket) -> bool:
    """Say whether a ticket cannot start while an earlier one waits, whatever is leased."""
    # Only an estimate can make a reservation bar one ticket and admit another.
    may_fit_a_gap = bool(earlier.seconds) and ticket.seconds < earlier.seconds
    needs_as_much = ticket.count >= earlier.count and all(
        device in earlier.acceptable and share >= earlier.acceptable[device]
        for device, share in ticket.acceptable.items()
    )
    may_overtake = outranks(ticket, earlier) or may_fit_a_gap
    return needs_as_much and not may_overtake


def lease_for(ticket: Ticket, devices: list[Device], now: float) -> Lease:
    return Lease(
        name=ticket.name,
        shares=ticket.shares_on(devices),
        ends=now + ticket.seconds if ticket.seconds else NEVER,
        arrival=ticket.arrival,
        run=ticket.run,
        rank=ticket.rank,
    )


def loads_of(leases: list[Lease]) -> dict[str, int]:
    loads: dict[str, int] = {}
    for lease in leases:
        _charge(loads, lease)
    return loads


def _charge(loads: dict[str, int], lease: Lease, sign: int = 1) -> None:
    for device, share in lease.shares.items():
        loads[device] = loads.get(device, 0) + sign * share


def _candidates(ticket: Ticket, devices: list[Device]) -> list[Device]:
    """List a ticket's devices, with stand-ins for any that only another container can see."""
    seen = ticket.candidates(devices)
    unseen = sorted(ticket.acceptable.keys() - {device.id for device in seen})
    if unseen:  # its blocks are unknown
        seen = [device.replace(position=NO_INDEX) for device in seen]
    return seen + [Device(id=name, vendor=seen[0].vendor if seen else "") for name in unseen]


class _Reservation:
    """The capacity that is kept for a blocked ticket."""

    def __init__(self, ticket: Ticket, moment: float | None, spare: dict[str, int]) -> None:
        self.ticket = ticket
        self.moment = moment  # when it is expected to start; None: as soon as there is room
        self._spare = spare  # on each kept device, what others may still hold at that moment

    def bars(self, later: Ticket, device: Device, now: float) -> bool:
        if device.id not in self._spare:
            return False
        if self.moment is None:
            return True
        runs_past = bool(later.seconds) and now + later.seconds > self.moment
        return runs_past and later.acceptable[device.id] > self._spare[device.id]

    def count_in(self, lease: Lease) -> None:
        if self.moment is not None and lease.ends > self.moment:
            for device in self._spare.keys() & lease.shares.keys():
                self._spare[device] -= lease.shares[device]


def _allowed(
    ticket: Ticket, candidates: list[Device], reservations: list[_Reservation], now: float
) -> list[Device]:
    return [d for d in candidates if not any(r.bars(ticket, d, now) for r in reservations)]


def _reserve(
    ticket: Ticket,
    candidates: list[Device],
    leases: list[Lease],
    earlier: list[_Reservation],
    now: float,
) -> _Reservation | None:
    seniors = [lease for lease in leases if _is_senior(lease, ticket)]
    senior_loads = loads_of(seniors)
    if place(ticket, candidates, senior_loads):
        timed = [reservation for reservation in earlier if reservation.moment is not None]
        if not place(ticket, _allowed(ticket, candidates, timed, now), senior_loads):
            return None  # it is too long for a gap, which shorter tickets may fill
        return _Reservation(ticket, None, dict.fromkeys(ticket.acceptable, 0))
    # A lease that has outrun its estimate is like one that has none.
    ending = [lease for lease in seniors if now < lease.ends < NEVER]
    for last in sorted(ending, key=lambda lease: lease.ends):
        _charge(senior_loads, last, -1)
        if somewhere := place(ticket, candidates, senior_loads):
            staying = [lease for lease in leases if not now < lease.ends <= last.ends]
            loads = loads_of(staying)
            # Prefer devices that no junior lease will still hold.
            kept = ticket.shares_on(place(ticket, candidates, loads) or somewhere)
            spare = {device: WHOLE - loads.get(device, 0) - kept[device] for device in kept}
            return _Reservation(ticket, last.ends, spare)
    return None


def _is_senior(lease: Lease, ticket: Ticket) -> bool:
    return lease.arrival < ticket.arrival or outranks(lease, ticket)
