"""The pool as one request sees it: the host's devices inside its masks, and leases on them."""

from __future__ import annotations

import time

from accelshard.devices.device import Device
from accelshard.devices.inventory import Inventory
from accelshard.devices.masks import apply_masks, assume_devices, write_masks
from accelshard.errors import GAVE_UP, Error, counted, say
from accelshard.needs.need import Need
from accelshard.pool import history
from accelshard.pool.ledger import LEASE, Entry, Ledger, OwnEntry, total_loads
from accelshard.pool.placement import Ticket, best_of, ticket_for
from accelshard.pool.queue import Applicant
from accelshard.record import Record
from accelshard.statedir import StateDir


class PoolSettings(Record):
    state_dir: str = ""
    sysroot: str = ""
    loader: dict[str, str] = {}
    masks: dict[str, str] = {}  # those inherited
    parent: str = ""  # the lease that this process runs under
    simulate: str = ""
    ids: str = "auto"  # how a mask names devices
    pool_size: int = 0  # use only this many of the host's devices
    wait: float = float("inf")


class HeldLease:
    def __init__(
        self,
        pool: Pool,
        candidates: list[Device],
        own: OwnEntry,
        devices: list[Device],
        waited: float,
    ) -> None:
        self.own = own
        self.devices = devices
        self.candidates = candidates  # what the same request might have got
        self.waited = waited
        self.root = own.entry.parent or own.name  # the entry that holds the capacity
        self.mask = pool.mask_for(devices)
        self._pool = pool

    def renew(self) -> None:
        try:
            self.own.renew()
        except (OSError, Error):
            pass  # the test goes on, and the next renewal tries again

    def release(self, status: int, leaks: int = 0) -> None:
        if status:  # first, so that a device that just died is not handed on
            self._pool.recheck_health()
        self.own.close()
        if not self.own.entry.parent:
            run = history.Run.of(self.own.entry, self.devices, self.waited, status, leaks)
            history.append(self._pool.ledger.state, run)


class Pool:
    def __init__(self, settings: PoolSettings) -> None:
        self.settings = settings
        self.ledger = Ledger(StateDir(settings.state_dir))
        self._found: list[Device] = []
        self._inventory: Inventory | None = None
        if settings.simulate:
            from accelshard.devices.simulation import simulate

            self._found = simulate(settings.simulate)
        else:
            self._inventory = Inventory(
                self.ledger.state, settings.sysroot, settings.loader, self._leased_ids
            )

    def _leased_ids(self) -> dict[str, int]:
        return total_loads(list(self.ledger.live(LEASE).values()), [])

    def devices(self, *, fresh: bool = False) -> list[Device]:
        """Every device of the host. Those outside this pool say why."""
        size = self.settings.pool_size
        if self._inventory:
            self._found = self._inventory.devices(fresh=fresh)
        if size and not any(device.usable or device.faulty for device in self._found):
            # An inherited mask may name any index.
            self._found = assume_devices(max(size, 64))
            shown = [
                device for device in apply_masks(self._found, self.settings.masks) if device.usable
            ]
            return shown[:size]
        devices = apply_masks(self._found, self.settings.masks)
        surplus = {d.id for d in [d for d in devices if d.usable][size:]} if size else set()
        reason = f"JAX_ACCELERATOR_COUNT or TF_GPU_COUNT is {size}"
        return [d.replace(reason=reason) if d.id in surplus else d for d in devices]

    def mask_for(self, devices: list[Device]) -> dict[str, str]:
        return write_masks(devices, self._found, self.settings.masks, self.settings.ids)

    def recheck_health(self) -> None:
        if self._inventory:
            self._inventory.recheck()

    def lease(self, need: Need, label: str, devices: list[Device]) -> HeldLease:
        """Wait for a lease. `devices` is what `devices()` just gave."""
        started = time.monotonic()
        deadline = started + self.settings.wait
        applicant = Applicant(self.ledger, label)
        try:
            while True:
                lease, ticket = self._attempt(need, applicant, devices, time.monotonic() - started)
                if lease:
                    return lease
                wanted = counted(ticket.count, "device")
                if time.monotonic() >= deadline:
                    raise Error(
                        f"gave up after {self.settings.wait:g} s waiting for {wanted}: "
                        f"{applicant.obstacles(ticket)}",
                        "run fewer tests at once, or raise --wait",
                        GAVE_UP,
                    )
                if applicant.is_queued:
                    applicant.wait(deadline, self._devices_changed)
                else:
                    applicant.join(ticket, devices)
                    say(f"waiting for {wanted}: {applicant.obstacles(ticket)}")
                devices = self.devices()
        except OSError as error:
            raise self.ledger.state.unusable(error) from None
        finally:
            applicant.leave()

    def lease_if_free(self, need: Need, label: str, devices: list[Device]) -> HeldLease | None:
        try:
            lease = self._attempt(need, Applicant(self.ledger, label), devices, 0)[0]
            if lease and lease.own.entry.parent and self._overfills_parent(lease):
                lease.own.close()
                return None
            return lease
        except OSError as error:
            raise self.ledger.state.unusable(error) from None

    def _overfills_parent(self, lease: HeldLease) -> bool:
        device_ids = [device.id for device in lease.devices]
        room = (self.ledger.read(self.settings.parent) or Entry()).shares_of(device_ids)
        loads = self.ledger.loads_inside(self.settings.parent)
        return any(loads.get(device, 0) > room[device] for device in device_ids)

    def _devices_changed(self) -> bool:
        return bool(self._inventory and self._inventory.has_changed())

    def _attempt(
        self, need: Need, applicant: Applicant, devices: list[Device], waited: float
    ) -> tuple[HeldLease | None, Ticket]:
        parent = self.ledger.read(self.settings.parent) if self.settings.parent else None
        if parent and any(device.id in parent.shares for device in devices):
            ticket = self._ticket_inside(need, parent, devices)
            nested = applicant.nest(ticket, devices, self.settings.parent)
            return HeldLease(self, ticket.candidates(devices), *nested, waited), ticket
        ticket = ticket_for(need, devices)
        candidates = ticket.candidates(devices)
        if not applicant.is_queued:
            self.mask_for(best_of(ticket.count, candidates, {}))  # fail now, not after the wait
        try:
            granted = applicant.attempt(ticket, devices)
        except FileNotFoundError:  # the directory was deleted under us
            self.ledger.state.reattach()
            granted = None
        return (HeldLease(self, candidates, *granted, waited) if granted else None), ticket

    def _ticket_inside(self, need: Need, parent: Entry, devices: list[Device]) -> Ticket:
        def shortfall(device: Device) -> str:
            if device.id not in parent.shares:
                return "not in that lease"
            sized = need.states_size and not need.objection(device)
            too_big = sized and need.share(device) > parent.shares[device.id]
            return "that lease has a smaller share" if too_big else device.reason

        try:
            return ticket_for(need, [d.replace(reason=shortfall(d)) for d in devices])
        except Error as error:
            raise Error(
                f"inside the lease of {parent.label}, {error.cause}", "ask for more there"
            ) from None
