"""The host's devices, discovered once for all the wrappers that see the same ones."""

from __future__ import annotations

import os
import time

from accelshard import __version__
from accelshard.base.errors import GAVE_UP, Error
from accelshard.base.record import Record
from accelshard.base.statedir import StateDir, host_time
from accelshard.devices import Device, DriverError, NoDriverError, sysfs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Container

_FORMAT = 3  # in the file's name, so that releases never read each other's
LIFETIME = 30
# After failed tests, health is read again at most this often, once a burst is spent.
RECHECK_INTERVAL = 3
RECHECK_BURST = 3
_LEAST_PATIENCE = 3  # however short --wait is, a sound driver gets time to answer
_NEVER = float("inf")
_SWEEP_AGE = 3600
_NODE_DIRECTORIES = ("dev", "dev/dri", "dev/vfio", "dev/nvidia-caps")
LOADER_VARIABLES = ("LD_LIBRARY_PATH", "LD_PRELOAD", "ROCM_HOME", "ROCM_PATH")


class _Snapshot(Record):
    """The cached result of one discovery. Its times are by `host_time`."""

    taken: float = 0.0
    expires: float = 0.0
    rechecks_repaid: float = 0.0  # when the whole burst is available again
    error: str = ""  # its cause
    fix: str = ""
    lacks_driver: bool = False
    devices: tuple[str, ...] = ()


class Inventory:
    """A cache of discovery in the state directory, one for each user and view of /dev."""

    def __init__(
        self,
        state: StateDir,
        sysroot: str,
        loader: dict[str, str],
        leased_ids: Callable[[], Container[str]],
    ) -> None:
        """`loader` holds the LOADER_VARIABLES that are set."""
        if not os.path.isdir(f"{sysroot}/"):
            raise Error(f"ACCELSHARD_SYSROOT: {sysroot!r} is not a directory", "unset it to read /")
        self._state = state
        self._sysroot = sysroot
        self._leased_ids = leased_ids
        self._given: tuple[str, ...] = ()
        self._stamp_seen = 0
        self._name = f"inventory.{os.geteuid()}.{_view(sysroot, loader)}"

    def devices(self, *, fresh: bool = False, deadline: float = _NEVER) -> list[Device]:
        now = host_time()
        self._stamp_seen, snapshot = self._stamp(), self._read()
        if fresh or snapshot.error:
            snapshot = self._refresh(now, forget=fresh, deadline=deadline)
        elif not snapshot.taken <= host_time() < snapshot.expires:
            # Any live one will do: another wrapper may have taken one, and not yet written it.
            snapshot = self._refresh(asked=0, deadline=deadline)
        if snapshot.error:
            kind = NoDriverError if snapshot.lacks_driver else DriverError
            raise kind(snapshot.error, snapshot.fix)
        self._given = snapshot.devices
        return [Device.decode(line) for line in snapshot.devices]

    def has_changed(self) -> bool:
        """Whether some wrapper has found other devices than `devices` last gave."""
        if (stamp := self._stamp()) == self._stamp_seen:
            return False
        self._stamp_seen, snapshot = stamp, self._read()
        return bool(snapshot.error) or snapshot.devices != self._given

    def _stamp(self) -> int:
        found = self._state.stat(self._name)
        return found.st_mtime_ns if found else 0

    def look_again(self) -> None:
        self._refresh(host_time())

    def recheck(self) -> None:
        """Read health again now or, if many tests are failing, soon."""
        now = host_time()
        snapshot = self._read()
        allowed = snapshot.rechecks_repaid - (RECHECK_BURST - 1) * RECHECK_INTERVAL
        if now >= allowed:
            self._refresh(now, cost=RECHECK_INTERVAL)
        elif snapshot.expires > allowed:
            self._write(snapshot.replace(expires=allowed))

    def _read(self) -> _Snapshot:
        text = self._state.read(self._name, private=True)
        try:
            return _Snapshot.decode(text[:-1]) if text.endswith("\n") else _Snapshot()
        except ValueError:
            return _Snapshot()

    def _write(self, snapshot: _Snapshot) -> None:
        try:
            self._state.write(self._name, snapshot.encode() + "\n", 0o600)
        except OSError:
            pass  # only a cache: the ledger reports an unusable directory

    def _refresh(
        self,
        asked: float,
        *,
        forget: bool = False,
        cost: float = 0,
        deadline: float = _NEVER,
        is_retry: bool = False,
    ) -> _Snapshot:
        """Gives a snapshot that was taken after `asked`, by this wrapper or by another."""
        from accelshard.devices import discovery
        from accelshard.devices.discovery_lock import DiscoveryLock

        lock = DiscoveryLock(self._state, f"{self._name}.lock")
        try:
            lock.acquire(max(deadline, host_time() + _LEAST_PATIENCE))
            old, began = self._read(), host_time()
            if asked <= old.taken <= began < old.expires:
                return old
            new = _Snapshot(rechecks_repaid=max(old.rechecks_repaid, asked) + cost)
            try:
                patience = max(deadline - began, _LEAST_PATIENCE)
                found = discovery.discover(self._sysroot, patience, lock.heartbeat)
                devices = self._reconcile(found, old, forget)
                new = new.replace(devices=tuple(device.encode() for device in devices))
            except Error as error:
                if error.status == GAVE_UP:  # that says nothing of the driver to anyone else
                    raise
                new = new.replace(error=error.cause, fix=error.fix, devices=old.devices)
                new = new.replace(lacks_driver=isinstance(error, NoDriverError))
            now = host_time()
            if is_retry or (now < began + LIFETIME and self._read().taken == old.taken):
                new = new.replace(taken=now, expires=now + LIFETIME)
                self._write(new)
                self._sweep()
                return new
        finally:
            lock.release()
        # This wrapper was stopped, and what it found is out of date.
        return self._refresh(began, forget=forget, cost=cost, deadline=deadline, is_retry=True)

    def _reconcile(self, found: list[Device], old: _Snapshot, forget: bool) -> list[Device]:
        before = [Device.decode(line) for line in old.devices]
        if not found and not forget:
            # The rest of a suite must not move to the CPU when its last device vanishes.
            gone = "the driver no longer lists it; if it was removed, run `accelshard devices`"
            return [d.with_fault(gone) for d in before if d.usable or d.faulty]
        # On a leased device, the memory in use may be the pool's own.
        ours = self._leased_ids() if any(device.crowded for device in found) else ()
        was_crowded = {device.id for device in before if device.crowded}
        return [
            d.replace(crowded=False) if d.id in ours and d.id not in was_crowded else d
            for d in found
        ]

    def _sweep(self) -> None:
        for name in self._state.names():
            if name.startswith("inventory.") and not name.startswith(self._name):
                found = self._state.stat(name)
                if found and time.time() - found.st_mtime > _SWEEP_AGE:
                    self._state.remove(name)


def _view(root: str, loader: dict[str, str]) -> str:
    """Give the cache key: a digest of what decides which devices this process can see."""
    facts = [
        _FORMAT,
        __version__,
        sysfs.read("/proc/sys/kernel/random/boot_id"),  # the clock starts again at each boot
        root,
        os.stat(f"{root}/dev").st_dev if os.path.isdir(f"{root}/dev") else None,
        sysfs.read("/proc/self/cgroup"),
        [sysfs.names(f"{root}/{directory}") for directory in _NODE_DIRECTORIES],
        loader,
    ]
    # Modulo a prime, since hashlib is slow to import.
    return f"{int.from_bytes(ascii(facts).encode(), 'big') % (2**64 - 59):016x}"
