"""What each process holds on AMD and Intel GPUs, from the kernel's DRM client statistics."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from accelshard.devices import Device, DrmPlace, sysfs
from accelshard.devices.vendors import amd, intel

_IDENTITY = re.compile(r"^drm-(pdev|client-id):\s*(\S+)", re.MULTILINE)
_FIGURE = re.compile(r"^drm-(?:total|resident|memory)-(\w+):\s*(\d+) ?([KMG]iB)?$", re.MULTILINE)
_UNITS = {"": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}
# A process is searched for render nodes when its number of open files changes, which kernels show
# from 6.2 on. Otherwise the older it is, the less often: most open their GPUs early.
_SEARCH_PART_OF_AGE, _LONGEST_BETWEEN_SEARCHES = 0.25, 10.0


class _Client(NamedTuple):
    address: str
    number: str
    held: dict[str, int]  # by region


@dataclass
class _Searched:
    first_met: float
    again_at: float = 0.0
    open_files: int = 0
    nodes: dict[str, str] = field(default_factory=dict)  # by descriptor, the file that it has open


class FdinfoGauge:
    def __init__(
        self, devices: list[Device], sysroot: str, processes: Callable[[], list[int]]
    ) -> None:
        places = amd.drm_places(sysroot) | intel.drm_places(sysroot)
        # Partitions of one GPU have its address, and each a render node of its own.
        self._by_place: dict[tuple[str, str], dict[str, str]] = {}
        for device, place in places.items():
            for region in place.regions:
                self._by_place.setdefault((place.address, region), {})[place.node] = device
        self._processes = processes
        self._searched: dict[int, _Searched] = {}
        self.doubts = {
            device.id: "the kernel's fdinfo does not say what a process holds"
            for device in devices
            if not (device.id in places and _has_figures(places[device.id], sysroot))
        }

    def read(self, devices: set[str]) -> dict[str, dict[int, int]]:
        if not devices:
            return {}
        found: dict[str, dict[int, int]] = {device: {} for device in devices}
        counted = set()  # forks and duplicated descriptors share a client
        for pid, node, client in self._clients():
            if (client.address, client.number) in counted:
                continue
            counted.add((client.address, client.number))
            for region, amount in client.held.items():
                if amount and (device := self._device(client.address, region, node)) in found:
                    found[device][pid] = found[device].get(pid, 0) + amount
        return found

    def _device(self, address: str, region: str, node: str) -> str:
        by_node = self._by_place.get((address, region), {})
        return next(iter(by_node.values())) if len(by_node) == 1 else by_node.get(node, "")

    def _clients(self) -> Iterator[tuple[int, str, _Client]]:
        now = time.monotonic()
        self._searched = {p: self._searched.get(p) or _Searched(now) for p in self._processes()}
        for pid, searched in self._searched.items():
            if (open_files := _open_files(pid)) != searched.open_files or now >= searched.again_at:
                searched.open_files, searched.nodes = open_files, _render_nodes(pid)
                age = now - searched.first_met
                searched.again_at = now + min(age * _SEARCH_PART_OF_AGE, _LONGEST_BETWEEN_SEARCHES)
            for descriptor, node in searched.nodes.items():
                yield pid, node, _parse(_fdinfo(pid, descriptor))


def _has_figures(place: DrmPlace, sysroot: str) -> bool:
    try:
        with open(f"{sysroot}/dev/dri/{place.node}", "rb") as node:
            client = _parse(_fdinfo(os.getpid(), str(node.fileno())))
    except OSError:
        return False
    return not client.held.keys().isdisjoint(place.regions)


def _open_files(pid: int) -> int:
    try:
        return os.stat(f"/proc/{pid}/fd").st_size
    except OSError:
        return 0


def _render_nodes(pid: int) -> dict[str, str]:
    nodes = {}
    for descriptor in sysfs.names(f"/proc/{pid}/fd"):
        try:
            target = os.readlink(f"/proc/{pid}/fd/{descriptor}")
        except OSError:
            continue
        if "renderD" in target and (node := re.search(r"renderD\d+", target)):
            nodes[descriptor] = node[0]
    return nodes


def _fdinfo(pid: int, descriptor: str) -> bytes:
    """Read one fdinfo file by descriptor, since a file object would take most of the time."""
    with suppress(OSError):
        file = os.open(f"/proc/{pid}/fdinfo/{descriptor}", os.O_RDONLY)
        try:
            return os.read(file, 1 << 14)
        finally:
            os.close(file)
    return b""


@lru_cache(maxsize=1024)
def _parse(fdinfo: bytes) -> _Client:
    text = fdinfo.decode(errors="replace")
    identity = dict(_IDENTITY.findall(text))
    held: dict[str, int] = {}
    for region, number, unit in _FIGURE.findall(text):  # the total is the largest, if given
        held[region] = max(int(number) * _UNITS[unit], held.get(region, 0))
    return _Client(identity.get("pdev", ""), identity.get("client-id", ""), held)
