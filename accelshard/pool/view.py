"""A snapshot of the ledger, as the scheduler's leases and tickets."""

from __future__ import annotations

from accelshard.base.record import Record
from accelshard.base.statedir import host_time
from accelshard.devices import Device
from accelshard.needs import WHOLE
from accelshard.pool import slots
from accelshard.pool.ledger import (
    LEASE,
    NESTED,
    NESTED_TICKET,
    TICKET,
    Entry,
    Ledger,
    is_overdue,
    stamp_of,
)
from accelshard.pool.placement import Ticket
from accelshard.pool.schedule import Decision, Lease, schedule

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

# Sizes round up to shares, so two halves of a lease may exceed it by this, which is under a byte.
_ROUNDING = 256
UNLISTED = "unlisted"  # stands for the holders that are known only by their slot locks
_UNLISTED_ENTRY = Entry(label="a test whose files in the state directory were just removed")


class Scope(Record):
    """What a request draws on: the host, or the share of a lease that it is inside.

    A request waits only for others in its scope, so no depth of nesting can deadlock.
    """

    within: tuple[str, ...] = ()  # that lease, and then those around it; none for the host
    parent: Entry = Entry()

    @property
    def name(self) -> str:
        return self.within[0] if self.within else ""

    @property
    def has_whole_devices(self) -> bool:
        return min(self.parent.shares.values(), default=WHOLE) == WHOLE

    @property
    def lease_kind(self) -> str:
        return NESTED if self.within else LEASE

    @property
    def ticket_kind(self) -> str:
        return NESTED_TICKET if self.within else TICKET


class View:
    def __init__(
        self, ledger: Ledger, scope: Scope, devices: list[Device], remembered: dict[str, Entry]
    ) -> None:
        """Read the ledger. `remembered` are holders known to be alive, even with no files."""
        self.scope = scope
        self.devices = devices
        self.listing = ledger.listing()
        self.entries: dict[str, Entry] = {}  # whatever has been read
        self._ledger = ledger
        self._device_ids = [device.id for device in devices]
        self._remembered = remembered
        self.holders: dict[str, Entry] = {}  # in every scope
        self._leases: dict[str, Lease] = {}
        self._unlisted_slots: set[int] = set()
        self._unlisted_devices: list[str] = []

    def read_holders(self) -> None:
        self.holders = dict(self._remembered)
        self._read_listed(skipping={})
        if suspects := slots.locked_apart_from(self._ledger.state, self._slots()):
            self.catch_up()  # they may have come, or gone, since the listing
            unlisted = suspects & slots.locked_apart_from(self._ledger.state, self._slots())
            self._unlisted_slots = {slot for slot, _ in unlisted}
            digests = {digest for _, digest in unlisted}
            self._unlisted_devices = [d for d in self._device_ids if slots.digest(d) in digests]

    def catch_up(self) -> bool:
        """Add the holders that have come since the last look, and say whether there were any."""
        self.listing = self._ledger.listing()
        return self._read_listed(skipping=self.holders)

    def _read_listed(self, skipping: dict[str, Entry]) -> bool:
        names = [*self.listing.names(LEASE), *self.listing.names(NESTED)]
        fresh = {n: entry for n in names if n not in skipping and (entry := self._ledger.read(n))}
        self.holders |= fresh
        self.entries |= self.holders
        return bool(fresh)

    def _slots(self) -> set[int]:
        return {entry.slot for entry in self.holders.values() if entry.slot is not None}

    def free_slot(self) -> int:
        taken = self._slots() | self._unlisted_slots
        return next(slot for slot in range(len(taken) + 1) if slot not in taken)

    def holders_of_slot(self, slot: int) -> list[str]:
        return [name for name, entry in self.holders.items() if entry.slot == slot]

    def leases(self) -> list[Lease]:
        """List the leases that take up the scope's capacity."""
        inside, kind = self.scope.name, self.scope.lease_kind
        leases = []
        for name, entry in self.holders.items():
            draws_on_it = not inside or (entry.sized and entry.inside == inside)
            if name.startswith(kind) and draws_on_it:
                leases.append(self._lease(name, entry))
        if inside:
            held = self.scope.parent.shares
            rest = {device: max(0, WHOLE - share - _ROUNDING) for device, share in held.items()}
            leases.append(Lease(shares=rest))
        if self._unlisted_devices:
            self.entries[UNLISTED] = _UNLISTED_ENTRY
            leases.append(Lease(name=UNLISTED, shares=dict.fromkeys(self._unlisted_devices, WHOLE)))
        return leases

    def guests(self) -> list[Lease]:
        """List the leases inside the scope that state no size, and so take none of its capacity."""
        if not (inside := self.scope.name):
            return []
        return [
            self._lease(name, entry)
            for name, entry in self.holders.items()
            if entry.inside == inside and not entry.sized
        ]

    def _lease(self, name: str, entry: Entry) -> Lease:
        if name not in self._leases:
            self._leases[name] = Lease(
                name=name,
                shares=entry.shares_of(self._device_ids),
                ends=entry.ends,
                arrival=entry.arrival or stamp_of(name),
                run=entry.run,
                rank=entry.rank,
            )
        return self._leases[name]

    def names_before(self, ticket: Ticket) -> list[str]:
        names = self.listing.names(self.scope.ticket_kind)
        return [name for name in names if name < ticket.name] if ticket.name else names

    def tickets(self, names: list[str]) -> Iterator[Ticket]:
        """Give the scope's tickets whose waiters are running, reading each only when asked."""
        for name in names:
            entry = self.entries.get(name) or self._ledger.read(name)
            if entry and entry.inside == self.scope.name:
                self.entries[name] = entry
                if not is_overdue(self._ledger.state.stat(name)):
                    yield Ticket(
                        count=max(entry.count, 1),
                        acceptable=entry.shares_of(self._device_ids),
                        name=name,
                        arrival=stamp_of(name),
                        run=entry.run,
                        rank=entry.rank,
                        seconds=entry.seconds,
                    )

    def decision_on(self, ticket: Ticket, leases: list[Lease]) -> Decision:
        names = self.names_before(ticket)
        if ticket.run:  # a later ticket may outrank it
            names = [n for n in self.listing.names(self.scope.ticket_kind) if n != ticket.name]
        # For a request that states a size, a guest is like a process outside the pool: avoid it.
        visited = {device for guest in self.guests() for device in guest.shares}
        devices = [d.replace(crowded=True) if d.id in visited else d for d in self.devices]
        decisions = schedule(devices, leases, [*self.tickets(names), ticket], host_time())
        return next(decision for decision in decisions if decision.ticket is ticket)
