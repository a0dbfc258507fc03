"""The pool as one request sees it: the host's devices inside its masks, and leases on them."""

from __future__ import annotations

import time

from accelshard.devices.device import Device
from accelshard.devices.inventory import Inventory
from accelshard.devices.masks import apply_masks, assume_devices, write_masks
from accelshard.errors import GAVE_UP, Error, counted, say
from accelshard.pool import history
from accelshard.pool.ledger import LEASE, Claim, Entry, Ledger, total_loads
from accelshard.pool.placement import Demand
from accelshard.pool.queue import Applicant
from accelshard.pool.request import Request
from accelshard.statedir import StateDir


class Lease:
    def __init__(
        self, pool: Pool, demand: Demand, claim: Claim, devices: list[Device], waited: float
    ) -> None:
        self.claim = claim
        self.devices = devices
        self.candidates = demand.candidates  # what the same request might have got
        self.waited = waited
        self.root = claim.entry.parent or claim.name  # the entry that holds the capacity
        self.mask = pool.mask_for(devices)
        self._pool = pool

    def renew(self) -> None:
        try:
            self.claim.renew()
        except (OSError, Error):
            pass  # the test goes on, and the next renewal tries again

    def release(self, status: int, leaks: int = 0) -> None:
        if status:  # first, so that a device that just died is not handed on
            self._pool.recheck_health()
        self.claim.close()
        if not self.claim.entry.parent:
            run = history.Run.of(self.claim.entry, self.devices, self.waited, status, leaks)
            history.append(self._pool.ledger.state, run)


class Pool:
    def __init__(self, request: Request, environ: dict[str, str], parent: str = "") -> None:
        """`parent` names the lease that this process runs under, if any."""
        self.request = request
        self.ledger = Ledger(StateDir(environ))
        self._environ = environ
        self._parent = parent
        self._found: list[Device] = []
        self._inventory: Inventory | None = None
        if request.simulate:
            from accelshard.devices.simulation import simulate

            self._found = simulate(request.simulate)
        else:
            self._inventory = Inventory(self.ledger.state, environ, self._leased_ids)

    def _leased_ids(self) -> dict[str, int]:
        return total_loads(list(self.ledger.live(LEASE).values()), [])

    def devices(self, *, fresh: bool = False) -> list[Device]:
        """Every device of the host. Those outside this pool say why."""
        size = self.request.pool_size
        if self._inventory:
            self._found = self._inventory.devices(fresh=fresh)
        if size and not any(device.usable or device.faulty for device in self._found):
            # An inherited mask may name any index.
            self._found = assume_devices(max(size, 64))
            shown = [device for device in apply_masks(self._found, self._environ) if device.usable]
            return shown[:size]
        devices = apply_masks(self._found, self._environ)
        surplus = {d.id for d in [d for d in devices if d.usable][size:]} if size else set()
        reason = f"JAX_ACCELERATOR_COUNT or TF_GPU_COUNT is {size}"
        return [d.replace(reason=reason) if d.id in surplus else d for d in devices]

    def mask_for(self, devices: list[Device]) -> dict[str, str]:
        return write_masks(devices, self._found, self._environ, self.request.ids)

    def recheck_health(self) -> None:
        if self._inventory:
            self._inventory.recheck()

    def lease(self, label: str, devices: list[Device]) -> Lease:
        """Wait for a lease. `devices` is what `devices()` just gave."""
        started = time.monotonic()
        deadline = started + self.request.wait
        applicant = Applicant(self.ledger, label)
        try:
            while True:
                lease, demand = self._attempt(applicant, devices, time.monotonic() - started)
                if lease:
                    return lease
                wanted = counted(demand.count, "device")
                if time.monotonic() >= deadline:
                    raise Error(
                        f"gave up after {self.request.wait:g} s waiting for {wanted}: "
                        f"{applicant.obstacles(demand)}",
                        "run fewer tests at once, or raise --wait",
                        GAVE_UP,
                    )
                if applicant.is_queued:
                    applicant.wait(deadline, self._devices_changed)
                else:
                    applicant.join(demand)
                    say(f"waiting for {wanted}: {applicant.obstacles(demand)}")
                devices = self.devices()
        except OSError as error:
            raise self.ledger.state.unusable(error) from None
        finally:
            applicant.leave()

    def lease_if_free(self, label: str, devices: list[Device]) -> Lease | None:
        try:
            lease = self._attempt(Applicant(self.ledger, label), devices, 0)[0]
            if lease and lease.claim.entry.parent and self._overfills_parent(lease):
                lease.claim.close()
                return None
            return lease
        except OSError as error:
            raise self.ledger.state.unusable(error) from None

    def _overfills_parent(self, lease: Lease) -> bool:
        ids = [device.id for device in lease.devices]
        room = (self.ledger.read(self._parent) or Entry()).shares_of(ids)
        loads = self.ledger.loads_inside(self._parent)
        return any(loads.get(device, 0) > room[device] for device in ids)

    def _devices_changed(self) -> bool:
        return bool(self._inventory and self._inventory.has_changed())

    def _attempt(
        self, applicant: Applicant, devices: list[Device], waited: float
    ) -> tuple[Lease | None, Demand]:
        parent = self.ledger.read(self._parent) if self._parent else None
        if parent and any(device.id in parent.shares for device in devices):
            demand = self._demand_inside(parent, devices)
            return Lease(self, demand, *applicant.nest(demand, self._parent), waited), demand
        demand = Demand(self.request, devices)
        if not applicant.is_queued:
            self.mask_for(demand.best_of(demand.candidates, {}))  # fail now, not after the wait
        try:
            granted = applicant.attempt(demand)
        except FileNotFoundError:  # the directory was deleted under us
            self.ledger.state.reattach()
            granted = None
        return (Lease(self, demand, *granted, waited) if granted else None), demand

    def _demand_inside(self, parent: Entry, devices: list[Device]) -> Demand:
        request = self.request

        def shortfall(device: Device) -> str:
            if device.id not in parent.shares:
                return "not in that lease"
            sized = (request.exclusive or request.states_memory) and not request.objection(device)
            too_big = sized and request.share(device) > parent.shares[device.id]
            return "that lease has a smaller share" if too_big else device.reason

        try:
            return Demand(request, [d.replace(reason=shortfall(d)) for d in devices])
        except Error as error:
            raise Error(
                f"inside the lease of {parent.label}, {error.cause}", "ask for more there"
            ) from None
