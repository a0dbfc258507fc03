"""Samples the memory that each lease holds on each device, as changes since the last sample."""

from __future__ import annotations

from collections import Counter
from typing import Protocol

from accelshard.base import processes
from accelshard.devices import Device
from accelshard.memory import trace
from accelshard.memory.nvml import NvmlGauge
from accelshard.memory.owners import Amounts, Owner, Owners
from accelshard.pool.ledger import Entry, Ledger

_DRM_VENDORS = ("amd", "intel")
MEASURED_VENDORS = ("nvidia", *_DRM_VENDORS)


class Gauge(Protocol):
    """Reads from one kind of driver how much memory each process holds."""

    doubts: dict[str, str]  # by device, why its peaks may be unknown

    def read(self, devices: set[str]) -> dict[str, Amounts | None]:
        """Give what is held on those of the devices that it knows. None: the driver failed."""

    def in_use(self, device: str) -> int:
        """Give the bytes that are taken, by unseen processes too. 0: the driver does not say."""


class Snapshots:
    def __init__(self, ledger: Ledger, devices: list[Device], sysroot: str, main: int) -> None:
        self._owners = Owners(ledger, main)
        self._known: dict[str, Entry] = {}
        self._held: dict[tuple[str, str], int] = {}  # by lease and device
        self._unknown: set[str] = set()  # leases
        # By device and a task that the driver lists but /proc does not: the leases it may be under.
        self._suspects: dict[tuple[str, int], set[str]] = {}
        self._gauges: list[Gauge] = []
        real = [device for device in devices if not device.simulated]
        if not processes.is_own_proc():
            self.doubts = {device.id: "/proc is that of another pid namespace" for device in real}
            return
        if nvidia := [device for device in real if device.vendor == "nvidia"]:
            self._gauges.append(NvmlGauge(nvidia, sysroot))
        if with_drm := [device for device in real if device.vendor in _DRM_VENDORS]:
            from accelshard.memory.fdinfo import FdinfoGauge  # a fifth of the sampler's start

            self._gauges.append(FdinfoGauge(with_drm, sysroot, self._owners.leased_processes))
        self.doubts = {id: doubt for gauge in self._gauges for id, doubt in gauge.doubts.items()}

    def changes(self) -> list[tuple[str, ...]]:
        """Take a sample, and give what has changed as lines of the trace."""
        leases = self._owners.refresh()
        lines: list[tuple[str, ...]] = []
        came: list[str] = []
        if leases is not self._known:
            came = [name for name in leases if name not in self._known]
            lines += [(trace.CAME, _holder(name, leases[name])) for name in came]
            lines += [(trace.WENT, name) for name in self._known if name not in leases]
            self._known = leases
        before, (self._held, unknown) = self._held, self._add_up(came)
        lines += [(trace.UNKNOWN, lease) for lease in unknown - self._unknown]
        self._unknown = unknown
        if self._held != before:
            changed = dict(self._held.items() - before.items())
            changed |= dict.fromkeys(before.keys() - self._held.keys(), 0)
            lines += [(trace.HOLDS, *key, str(amount)) for key, amount in changed.items()]
        return lines

    def _add_up(self, came: list[str]) -> tuple[dict[tuple[str, str], int], set[str]]:
        """Give the bytes by lease and device, and the leases that may hold more than that."""
        leased = {device for entry in self._known.values() for device in entry.shares}
        held: Counter[tuple[str, str]] = Counter()
        unknown: set[str] = set()
        suspects, self._suspects = self._suspects, {}
        for gauge in self._gauges:
            for device, amounts in gauge.read(leased).items():
                if amounts is None:
                    unknown |= self._leases_on(device)
                    continue
                for owner, amount in self._owners.of_each(amounts):
                    held.update(dict.fromkeys(_keys(owner, device), amount or 0))
                    unknown.update(owner.leases + owner.takers if amount is None else ())
                held[trace.TOTAL, device] = max(held[trace.TOTAL, device], gauge.in_use(device))
                for task in self._owners.untraceable(amounts):
                    # Not at first sight, since it may only have ended after the driver was asked.
                    unknown |= suspects.get((device, task), set())
                    older = self._leases_on(device).difference(came)
                    self._suspects[device, task] = suspects.get((device, task), older)
        return dict(held), unknown

    def _leases_on(self, device: str) -> set[str]:
        return {name for name, entry in self._known.items() if device in entry.shares}


def _keys(owner: Owner, device: str) -> list[tuple[str, str]]:
    """List the figures to which a process's memory on a device adds."""
    keys = [(lease, device) for lease in (trace.TOTAL, *(owner.leases or [trace.OUTSIDE]))]
    # For the test around it, an xdist worker's own share counts like one more device.
    return keys + [(lease, f"{device} {owner.leases[-1]}") for lease in owner.takers]


def _holder(name: str, entry: Entry) -> str:
    return trace.Holder(
        lease=name, label=entry.label, user=entry.user, shares=entry.shares, around=entry.parent
    ).encode()
