"""The pool as one process sees it: the host's devices inside its masks, and leases on them."""

from __future__ import annotations

from accelshard.base.errors import GAVE_UP, Error, counted, say
from accelshard.base.record import Record
from accelshard.base.statedir import StateDir, host_time
from accelshard.devices import Device, NoDriverError
from accelshard.devices.inventory import Inventory
from accelshard.devices.masks import apply_masks, assume_devices, write_masks
from accelshard.needs import UNSTATED, Need
from accelshard.pool.held import HeldLease
from accelshard.pool.ledger import LEASE, Entry, Ledger
from accelshard.pool.placement import Ticket, best_of, left_out, raised, ticket_for
from accelshard.pool.queue import Request
from accelshard.pool.view import Scope, View

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable


class PoolSettings(Record):
    state_dir: str = ""
    sysroot: str = ""
    loader: dict[str, str] = {}
    masks: dict[str, str] = {}  # those inherited
    within: tuple[str, ...] = ()  # the leases that this process runs under, innermost first
    takes_share: bool | None = None  # inside those, even if its need states no size
    simulate: str = ""
    ids: str = "auto"  # how a mask names devices
    pool_size: int = 0  # use only this many of the host's devices
    wait: float = float("inf")
    min_devices: int = 0
    min_devices_met: int = 0  # by an outer run, before its mask hid the devices
    does_without_driver: bool = False  # the user has set the run's need to no device
    run: str = ""  # in history, for all the leases of one command
    place: str = ""  # where that command was started


class Hint(Record):
    """What a front end knows of a test. It changes only when and where the test runs."""

    run: str = ""
    rank: int = 0
    seconds: float = 0.0
    reserve: int = 0  # bytes on each device, if they are more than its share


NO_HINT = Hint()


class Pool:
    """Lists the devices that this process may use, and takes leases on them."""

    def __init__(self, settings: PoolSettings) -> None:
        self.settings = settings
        self.run, self.place = settings.run, settings.place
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
        """List every device of the host. One that is outside this pool has the reason."""
        if self._inventory:
            try:
                self._found = self._inventory.devices(fresh=fresh)
            except NoDriverError:
                if not self.settings.does_without_driver:
                    raise
        return self._in_this_pool()

    def devices_now(self) -> list[Device]:
        """List them as the driver says now. Unlike `fresh`, this remembers a vanished last one."""
        if self._inventory:
            self._inventory.look_again()
        return self.devices()

    def shown_by(self, masks: dict[str, str]) -> list[Device]:
        """List the host's devices that a process with these variables could use."""
        self.devices()
        return [device for device in apply_masks(self._found, masks) if device.usable]

    def is_hidden(self) -> bool:
        """Say whether the host has usable devices, and the masks hide them all."""
        devices = self.devices()
        return any(d.masked for d in devices) and not any(d.usable or d.faulty for d in devices)

    def devices_for_test(self) -> list[Device]:
        """List the devices for a test. Discovery counts against its wait; 0 only means no queue."""
        if self._inventory:
            deadline = self._deadline if self.settings.wait else float("inf")
            self._found = self._inventory.devices(deadline=deadline)
        devices = self._in_this_pool()
        check_min_devices(self.settings, devices)
        return devices

    def _in_this_pool(self) -> list[Device]:
        size, masks = self.settings.pool_size, self.settings.masks
        listed = [device for device in self._found if not device.unlisted]
        if size and not any(device.usable or device.faulty for device in listed):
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
        self,
        need: Need,
        label: str,
        devices: list[Device],
        hint: Hint = NO_HINT,
        private_label: str = "",
    ) -> HeldLease:
        """Wait for a lease. `devices` is what `devices_for_test()` just gave.

        Every user sees `label`. This user sees `private_label` in its place, if there is one.
        """
        waiter = Waiter(self, need, label, hint)
        waiter.private_label = private_label
        try:
            while not (lease := waiter.attempt(devices)):
                if host_time() >= self._deadline:
                    raise GaveUpError(self, waiter)
                if waiter.is_queued:
                    waiter.wait(self._deadline, self._may_have_changed)
                else:
                    waiter.join()
                    say(waiter.describe())
                devices = self.devices_for_test()
            return lease
        except OSError as error:
            raise self.ledger.state.unusable(error) from None
        finally:
            waiter.leave()

    def lease_if_free(self, need: Need, label: str, devices: list[Device]) -> HeldLease | None:
        """Take a lease without waiting, for a process that has yet to start, or give None."""
        waiter = Waiter(self, need, label, for_worker=True)
        try:
            return waiter.attempt(devices, only_if_free=True)
        except OSError as error:
            raise self.ledger.state.unusable(error) from None
        finally:
            waiter.leave()

    def ticket(self, need: Need, devices: list[Device]) -> Ticket:
        """Give a need's ticket. Raise Error if it can never fit the host or the lease around us."""
        return _ticket_in(self.scope(devices), need, devices)

    def scope(self, devices: list[Device]) -> Scope:
        """Give the innermost lease around this process that has not ended, or else the host."""
        scope = Scope()
        for name in reversed(self.settings.within):
            entry = self.ledger.read(name)
            if not (entry and any(device.id in entry.shares for device in devices)):
                break
            scope = Scope(within=(name, *scope.within), parent=entry)
        return scope

    def view(self, devices: list[Device]) -> View:
        """Read who holds, and who waits for, the capacity that this process draws on."""
        view = View(self.ledger, self.scope(devices), devices, {})
        view.read_holders()
        return view

    def _may_have_changed(self) -> bool:
        """Say whether the devices, or the leases around this process, may have changed."""
        return bool(self.settings.within or (self._inventory and self._inventory.has_changed()))


class Waiter:
    """A lease request taken in steps, so that a process can have several and work in between."""

    def __init__(
        self, pool: Pool, need: Need, label: str, hint: Hint = NO_HINT, for_worker: bool = False
    ) -> None:
        self.label, self.private_label = label, ""
        self._pool, self._need, self._hint, self._for_worker = pool, need, hint, for_worker
        self._started = host_time()
        self._request = self._request_in(Scope())
        # As of the last attempt.
        self._ticket = Ticket()
        self._devices: list[Device] = []
        self._candidates: list[Device] = []  # they bear on the environment, so no hint narrows them

    def _request_in(self, scope: Scope) -> Request:
        is_sized = self._need.states_size or bool(self._pool.settings.takes_share)
        return Request(self._pool.ledger, scope, self.label, is_sized, self._for_worker)

    def _look(self, devices: list[Device]) -> None:
        """Take note of the devices, and of the leases around this process, as they are now."""
        if (scope := self._pool.scope(devices)).within != self._request.scope.within:
            self._request.leave()
            self._request = self._request_in(scope)
        self._request.label, self._request.private_label = self.label, self.private_label
        hint, ticket = self._hint, _ticket_in(scope, self._need, devices)
        self._devices, self._candidates = devices, ticket.candidates(devices)
        if scope.within and not self._request.is_guest:  # a slot may be more than that lease has
            lent = {d: min(share, scope.parent.shares[d]) for d, share in ticket.acceptable.items()}
            ticket = ticket.replace(acceptable=lent)
        self._ticket = raised(ticket, devices, hint.reserve, scope.parent.shares).replace(
            run=hint.run, rank=hint.rank, seconds=hint.seconds
        )

    def attempt(self, devices: list[Device], *, only_if_free: bool = False) -> HeldLease | None:
        self._look(devices)
        request, ticket, candidates = self._request, self._ticket, self._candidates
        if not request.is_queued:  # a mask that cannot be written fails now, not after the wait
            self._pool.mask_for(best_of(ticket.count, candidates, {}))
        waited = self.waited
        if granted := request.attempt(ticket, devices, only_if_free=only_if_free):
            return HeldLease(self._pool, request.scope, *granted, candidates, waited, self._need)
        return None

    @property
    def waited(self) -> float:
        return host_time() - self._started

    @property
    def count(self) -> int:
        return self._ticket.count

    @property
    def is_queued(self) -> bool:
        return self._request.is_queued

    def join(self) -> None:
        self._request.join(self._ticket, self._devices)

    def wait(self, deadline: float, should_look: Callable[[], bool]) -> None:
        self._request.wait(deadline, should_look)

    def keep_place(self) -> None:
        """Join the queue or stay in it, without sleeping."""
        if self.is_queued:
            self._request.beat()
        elif not self._request.is_guest:  # which takes no capacity, so has none kept for it
            self.join()

    def describe(self) -> str:
        wanted = counted(self.count, "device")
        if (scope := self._request.scope).within:
            wanted += f" inside the lease of {scope.parent.label}"
        return f"waiting for {wanted}: {self._request.obstacles(self._ticket, self._devices)}"

    def leave(self) -> None:
        self._request.leave()


class GaveUpError(Error):
    """A request has waited for as long as --wait allows."""

    def __init__(self, pool: Pool, waiter: Waiter) -> None:
        super().__init__(
            f"gave up after {pool.settings.wait:g} s {waiter.describe()}",
            "run fewer tests at once, or raise --wait",
            GAVE_UP,
        )
        self.pool, self.waiter = pool, waiter


class TooFewDevicesError(Error):
    """The pool falls short of --min-devices."""


def check_min_devices(settings: PoolSettings, devices: list[Device]) -> None:
    # Devices that are only assumed, from JAX_ACCELERATOR_COUNT or TF_GPU_COUNT, do not count.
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
