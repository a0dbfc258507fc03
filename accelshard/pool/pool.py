"""The pool as one process sees it: the host's devices inside its masks, and leases on them."""

from __future__ import annotations

from accelshard.devices.device import Device
from accelshard.devices.inventory import Inventory
from accelshard.devices.masks import apply_masks, assume_devices, write_masks
from accelshard.errors import GAVE_UP, Error, counted, say
from accelshard.needs.need import UNSTATED, Need
from accelshard.pool import history
from accelshard.pool.ledger import LEASE, Entry, Ledger, OwnEntry
from accelshard.pool.placement import Ticket, best_of, left_out, ticket_for
from accelshard.pool.queue import Applicant
from accelshard.pool.view import Scope
from accelshard.record import Record
from accelshard.statedir import StateDir, host_time


class PoolSettings(Record):
    state_dir: str = ""
    sysroot: str = ""
    loader: dict[str, str] = {}
    masks: dict[str, str] = {}  # those inherited
    within: tuple[str, ...] = ()  # the leases that this process runs under, innermost first
    simulate: str = ""
    ids: str = "auto"  # how a mask names devices
    pool_size: int = 0  # use only this many of the host's devices
    wait: float = float("inf")
    min_devices: int = 0
    min_devices_met: int = 0  # by an outer run, before its mask hid the devices


class Hint(Record):
    """What a front end knows of a test. It changes only when and where the test runs."""

    run: str = ""
    rank: int = 0
    seconds: float = 0.0


NO_HINT = Hint()


class HeldLease:
    """A lease that this process keeps alive."""

    def __init__(
        self,
        pool: Pool,
        scope: Scope,
        own: OwnEntry,
        devices: list[Device],
        candidates: list[Device],
        waited: float,
    ) -> None:
        self.own = own
        self.devices = devices
        self.candidates = candidates  # what the same need might have got
        self.waited = waited
        self.is_nested = bool(scope.within)
        # What a run inside this one draws on. A guest has no share of its own to offer.
        is_guest = self.is_nested and not own.entry.sized
        self.within = scope.within if is_guest else (own.name, *scope.within)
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
        if not self.is_nested:
            run = history.Run.of(self.own, self.devices, self.waited, status, leaks)
            history.append(self._pool.ledger.state, run)


class Pool:
    def __init__(self, settings: PoolSettings) -> None:
        self.settings = settings
        self.ledger = Ledger(StateDir(settings.state_dir))
        self._deadline = host_time() + settings.wait  # discovery counts too
        self._found: list[Device] = []
        self._inventory: Inventory | None = None
        if settings.simulate:
            from accelshard.devices.simulation import simulate

            self._found = simulate(settings.simulate)
        else:
            self._inventory = Inventory(
                self.ledger.state, settings.sysroot, settings.loader, self._leased_ids
            )

    def _leased_ids(self) -> set[str]:
        return {device for entry in self.ledger.live(LEASE).values() for device in entry.shares}

    def devices(self, *, fresh: bool = False) -> list[Device]:
        """Every device of the host. Those outside this pool say why."""
        if self._inventory:
            self._found = self._inventory.devices(fresh=fresh)
        return self._in_this_pool()

    def devices_for_test(self) -> list[Device]:
        """For a test, whose wait includes discovery. A wait of 0 only means not to queue."""
        if self._inventory:
            deadline = self._deadline if self.settings.wait else float("inf")
            self._found = self._inventory.devices(deadline=deadline)
        devices = self._in_this_pool()
        check_min_devices(self.settings, devices)
        return devices

    def _in_this_pool(self) -> list[Device]:
        size, masks = self.settings.pool_size, self.settings.masks
        if size and not any(device.usable or device.faulty for device in self._found):
            # An inherited mask may name any index.
            self._found = assume_devices(max(size, 64))
        devices = apply_masks(self._found, masks)
        usable = [device for device in devices if device.usable]
        if self._found and self._found[0].assumed:
            return usable[:size]
        surplus = {device.id for device in usable[size:]} if size else set()
        reason = f"JAX_ACCELERATOR_COUNT or TF_GPU_COUNT is {size}"
        return [d.replace(reason=reason) if d.id in surplus else d for d in devices]

    def mask_for(self, devices: list[Device]) -> dict[str, str]:
        return write_masks(devices, self._found, self.settings.masks, self.settings.ids)

    def recheck_health(self) -> None:
        if self._inventory:
            self._inventory.recheck()

    def lease(
        self, need: Need, label: str, devices: list[Device], hint: Hint = NO_HINT
    ) -> HeldLease:
        """Wait for a lease. `devices` is what `devices_for_test()` just gave."""
        started = host_time()
        applicant = Applicant(self.ledger, self._scope(devices), label, need.states_size)
        try:
            while True:
                ticket = _ticket_in(applicant.scope, need, devices).replace(**vars(hint))
                if lease := self._attempt(applicant, ticket, devices, started):
                    return lease
                self._wait(applicant, ticket, devices)
                devices = self.devices_for_test()
                if (scope := self._scope(devices)).within != applicant.scope.within:
                    applicant.leave()
                    applicant = Applicant(self.ledger, scope, label, need.states_size)
        except OSError as error:
            raise self.ledger.state.unusable(error) from None
        finally:
            applicant.leave()

    def lease_if_free(self, need: Need, label: str, devices: list[Device]) -> HeldLease | None:
        applicant = Applicant(self.ledger, self._scope(devices), label, need.states_size)
        ticket = _ticket_in(applicant.scope, need, devices)
        try:
            return self._attempt(applicant, ticket, devices, host_time(), only_if_free=True)
        except OSError as error:
            raise self.ledger.state.unusable(error) from None

    def _scope(self, devices: list[Device]) -> Scope:
        """The innermost lease around this process that has not ended, or else the host."""
        scope = Scope()
        for name in reversed(self.settings.within):
            entry = self.ledger.read(name)
            if not (entry and any(device.id in entry.shares for device in devices)):
                break
            scope = Scope(within=(name, *scope.within), parent=entry)
        return scope

    def _attempt(
        self,
        applicant: Applicant,
        ticket: Ticket,
        devices: list[Device],
        started: float,
        *,
        only_if_free: bool = False,
    ) -> HeldLease | None:
        candidates = ticket.candidates(devices)
        if not applicant.is_queued:
            self.mask_for(best_of(ticket.count, candidates, {}))  # fail now, not after the wait
        waited = host_time() - started
        if granted := applicant.attempt(ticket, devices, only_if_free=only_if_free):
            return HeldLease(self, applicant.scope, *granted, candidates, waited)
        return None

    def _wait(self, applicant: Applicant, ticket: Ticket, devices: list[Device]) -> None:
        wanted = counted(ticket.count, "device")
        if applicant.scope.within:
            wanted += f" inside the lease of {applicant.scope.parent.label}"
        if host_time() >= self._deadline:
            raise Error(
                f"gave up after {self.settings.wait:g} s waiting for {wanted}: "
                f"{applicant.obstacles(ticket, devices)}",
                "run fewer tests at once, or raise --wait",
                GAVE_UP,
            )
        if applicant.is_queued:
            applicant.wait(self._deadline, self._may_have_changed)
        else:
            applicant.join(ticket, devices)
            say(f"waiting for {wanted}: {applicant.obstacles(ticket, devices)}")

    def _may_have_changed(self) -> bool:
        """Whether the devices, or the leases around this process, deserve another look."""
        return bool(self.settings.within or (self._inventory and self._inventory.has_changed()))


class TooFewDevicesError(Error):
    """The pool falls short of --min-devices."""


def check_min_devices(settings: PoolSettings, devices: list[Device]) -> None:
    # Devices that the scripts' variables only take for granted prove nothing.
    usable = [device for device in devices if device.usable and not device.assumed]
    if settings.min_devices > max(len(usable), settings.min_devices_met):
        raise TooFewDevicesError(
            f"--min-devices or ACCELSHARD_MIN_DEVICES is {settings.min_devices}, but the pool has "
            f"{counted(len(usable), 'usable device')}{left_out(UNSTATED, devices)}",
            "bring the missing devices back, or lower it",
        )


def _ticket_in(scope: Scope, need: Need, devices: list[Device]) -> Ticket:
    if not scope.within:
        return ticket_for(need, devices)
    try:
        return ticket_for(need, [_as_lent(device, scope.parent, need) for device in devices])
    except Error as error:
        raise Error(
            f"inside the lease of {scope.parent.label}, {error.cause}", "ask for more there"
        ) from None


def _as_lent(device: Device, parent: Entry, need: Need) -> Device:
    if device.id not in parent.shares:
        return device.replace(reason="not in that lease")
    is_sized = need.states_size and not need.objection(device)
    if is_sized and need.share(device) > parent.shares[device.id]:
        return device.replace(reason="that lease has a smaller share")
    return device
