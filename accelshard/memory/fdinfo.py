"""What each process holds on AMD and Intel GPUs, from the kernel's DRM client statistics."""

from __future__ import annotations

import os
import re
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from accelshard.devices import sysfs
from accelshard.devices.device import Device
from accelshard.devices.vendors import amd, intel

_FIELD = re.compile(r"^drm-([\w-]+):\s*(\S+) ?(\w*)", re.MULTILINE)
_UNITS = {"": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}
# A driver may give several figures for one region of memory. The first of these counts.
_MEASURES = ("total", "resident", "memory")
# A process opens its GPU early, so the older it is, the less often it is searched again.
_SEARCH_PART_OF_AGE, _LONGEST_BETWEEN_SEARCHES = 0.25, 5.0


@dataclass
class _Searched:
    first_met: float
    again_at: float = 0.0
    nodes: dict[str, str] = field(default_factory=dict)  # by descriptor, the file that it has open


class FdinfoGauge:
    def __init__(
        self, devices: list[Device], sysroot: str, processes: Callable[[], list[int]]
    ) -> None:
        ids = {device.id for device in devices}
        places = amd.drm_places(sysroot) | intel.drm_places(sysroot)
        self._places = {id: place for id, place in places.items() if id in ids}
        self._on_card = Counter((p.address, p.regions) for p in places.values())
        self._processes = processes
        self._searched: dict[int, _Searched] = {}
        self.doubts = {
            id: "the kernel's fdinfo does not say what a process holds"
            for id in ids
            if not self._has_figures(id, sysroot)
        }

    def _has_figures(self, device: str, sysroot: str) -> bool:
        try:
            with open(f"{sysroot}/dev/dri/{self._places[device].node}", "rb") as node:
                fields = _fields(os.getpid(), str(node.fileno()))
        except (OSError, KeyError):
            return False
        return _held(fields, self._places[device].regions) is not None

    def read(self, devices: set[str]) -> dict[str, dict[int, int]]:
        found: dict[str, dict[int, int]] = {id: {} for id in devices & self._places.keys()}
        counted = set()  # forks and duplicated descriptors share a client
        for pid, node, fields in self._clients() if found else ():
            address = fields.get("pdev", ("",))[0]
            if (client := (address, fields.get("client-id"))) in counted:
                continue
            counted.add(client)
            for device, amounts in found.items():
                place = self._places[device]
                # Partitions of one GPU have its address, and each a render node of its own.
                is_partition = self._on_card[place.address, place.regions] > 1
                is_on_it = node == place.node if is_partition else address == place.address
                if is_on_it and (amount := _held(fields, place.regions)):
                    amounts[pid] = amounts.get(pid, 0) + amount
        return found

    def _clients(self) -> Iterator[tuple[int, str, dict[str, tuple[str, str]]]]:
        now = time.monotonic()
        self._searched = {p: self._searched.get(p) or _Searched(now) for p in self._processes()}
        for pid, searched in self._searched.items():
            if now >= searched.again_at:
                searched.nodes = _render_nodes(pid)
                age = now - searched.first_met
                searched.again_at = now + min(age * _SEARCH_PART_OF_AGE, _LONGEST_BETWEEN_SEARCHES)
            for descriptor, node in searched.nodes.items():
                yield pid, node, _fields(pid, descriptor)


def _render_nodes(pid: int) -> dict[str, str]:
    nodes = {}
    for descriptor in sysfs.names(f"/proc/{pid}/fd"):
        with suppress(OSError):
            if node := re.search(r"renderD\d+", os.readlink(f"/proc/{pid}/fd/{descriptor}")):
                nodes[descriptor] = node[0]
    return nodes


def _fields(pid: int, descriptor: str) -> dict[str, tuple[str, str]]:
    """By name, each with its unit."""
    text = sysfs.read(f"/proc/{pid}/fdinfo/{descriptor}")
    return {name: (value, unit) for name, value, unit in _FIELD.findall(text)}


def _held(fields: dict[str, tuple[str, str]], regions: tuple[str, ...]) -> int | None:
    for name in (f"{measure}-{region}" for measure in _MEASURES for region in regions):
        value, unit = fields.get(name, ("", ""))
        if value.isdecimal() and unit in _UNITS:
            return int(value) * _UNITS[unit]
    return None
