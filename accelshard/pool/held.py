"""A lease that this process keeps alive."""

from __future__ import annotations

from accelshard.base.errors import Error
from accelshard.devices import NO_INDEX, Device
from accelshard.needs import WHOLE, Need
from accelshard.pool.ledger import OwnEntry
from accelshard.pool.view import Scope

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Protocol

    class _Pool(Protocol):
        run: str
        place: str

        def mask_for(self, devices: list[Device]) -> dict[str, str]: ...
        def recheck_health(self) -> None: ...


class HeldLease:
    def __init__(
        self,
        pool: _Pool,
        scope: Scope,
        own: OwnEntry,
        devices: list[Device],
        candidates: list[Device],
        waited: float,
        need: Need,
    ) -> None:
        self.own = own
        self.devices = devices
        self.shown = devices  # in the mask's order
        self.candidates = candidates  # what the same need might have got
        self.waited = waited
        self.is_nested = bool(scope.within)
        self.could_be_alone = scope.has_whole_devices
        # What a run inside this one draws on. A guest has no share of its own to offer.
        self.is_guest = self.is_nested and not own.entry.sized
        self.within = scope.within if self.is_guest else (own.name, *scope.within)
        self.mask = pool.mask_for(devices)
        self.need = need
        self.run, self.place = pool.run, pool.place
        self._pool = pool

    @property
    def is_shared(self) -> bool:
        return min(self.own.entry.shares.values()) < WHOLE

    @property
    def smallest_device(self) -> Device:
        return min(self.devices, key=lambda device: device.memory_bytes)

    @property
    def is_sized(self) -> bool:
        """Whether its need, and not the device, set its share."""
        return self.need.states_size and not self.devices[0].one_process

    def rotate(self, steps: int) -> None:
        """Put another device first in the mask, or all processes would use the same default."""
        steps %= len(self.devices)
        if self.devices[0].position == NO_INDEX:  # a mesh fixes the order
            self.shown = self.devices[steps:] + self.devices[:steps]
            self.mask = self._pool.mask_for(self.shown)

    def renew(self) -> None:
        try:
            self.own.renew()
        except (OSError, Error):
            pass  # the test goes on, and the next renewal tries again

    def assign(self, worker: int) -> None:
        """Record that this lease is for another process and its descendants."""
        self.own.name_worker(worker)
        self.renew()

    def release(self, has_failed: bool) -> None:
        if has_failed:  # first, so that a device that just died is not handed on
            self._pool.recheck_health()
        self.own.close()
