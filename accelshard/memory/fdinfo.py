"""What each process holds on AMD and Intel GPUs, from the kernel's DRM client statistics.

AMD's driver gives them from about Linux 5.19. They leave out managed memory, and count a buffer
that processes share in each of them.
"""

from __future__ import annotations

import os
import re
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from accelshard.devices import Device, DrmPlace, sysfs
from accelshard.devices.vendors import amd, intel
from accelshard.memory.kfd import KfdProcesses
from accelshard.memory.owners import Amounts

_IDENTITY = re.compile(r"^(drm-pdev|drm-client-id|pasid):\s*(\S+)", re.MULTILINE)
_FIGURE = re.compile(r"^drm-(?:total|resident|memory)-(\w+):\s*(\d+) ?([KMG]iB)?$", re.MULTILINE)
_UNITS = {"": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}
_RUNTIMES_OWN = 16 << 20  # bytes that a runtime may take on each GPU, before KFD knows of it
# A process is searched for render nodes when its number of open files changes, which kernels show
# from 6.2 on. Otherwise the older it is, the less often: most open their GPUs early.
_SEARCH_PART_OF_AGE, _LONGEST_BETWEEN_SEARCHES = 0.25, 10.0


class _Client(NamedTuple):
    address: str
    number: str
    pasid: str  # AMD's name for its address space
    held: dict[str, int]  # by region


@dataclass
class _Searched:
    first_met: float
    again_at: float = 0.0
    open_files: int = 0
    nodes: dict[str, str] = field(default_factory=dict)  # by descriptor, the file that it has open


class FdinfoGauge:
    def __init__(
        self,
        devices: list[Device],
        sysroot: str,
        processes: Callable[[], dict[int, Collection[str]]],
    ) -> None:
        """Make a gauge for the processes that `processes` gives, each with its lease's devices."""
        self._places = places = amd.drm_places(sysroot) | intel.drm_places(sysroot)
        # Partitions of one GPU have its address, and each a render node of its own.
        self._by_place: dict[tuple[str, str], dict[str, str]] = {}
        for device, place in places.items():
            for region in place.regions:
                self._by_place.setdefault((place.address, region), {})[place.node] = device
        self._processes, self._kfd = processes, KfdProcesses(sysroot)
        self._searched: dict[int, _Searched] = {}
        self.doubts = {
            device.id: "the kernel's fdinfo does not say what a process holds"
            for device in devices
            if not (device.id in places and _has_figures(places[device.id], sysroot))
        }

    def read(self, devices: set[str]) -> dict[str, Amounts | None]:
        found: dict[str, Amounts] = {device: {} for device in devices & self._places.keys()}
        leased = self._processes() if found else {}
        self._kfd.refresh(leased)
        counted = set()  # forks and duplicated descriptors share a client
        for pid, node, client in self._clients(leased):
            if (client.address, client.number) in counted:
                continue
            counted.add((client.address, client.number))
            for region, amount in client.held.items():
                if not (amount and (device := self._device(client.address, region, node)) in found):
                    continue
                place, amounts = self._places[device], found[device]
                if amount > _RUNTIMES_OWN and self._counts_peers(place, leased[pid]):
                    amounts[pid] = self._kfd.bytes_of(pid, client.pasid, place.kfd_file)
                elif (so_far := amounts.get(pid, 0)) is not None:
                    amounts[pid] = so_far + amount
        return dict(found)

    def _counts_peers(self, place: DrmPlace, leased: Collection[str]) -> bool:
        links = [self._places[device].link for device in leased if device in self._places]
        return bool(place.link) and links.count(place.link) > 1

    def in_use(self, device: str) -> int:
        return sysfs.read_number(self._places[device].used_file)

    def _device(self, address: str, region: str, node: str) -> str:
        by_node = self._by_place.get((address, region), {})
        return next(iter(by_node.values())) if len(by_node) == 1 else by_node.get(node, "")

    def _clients(self, pids: Collection[int]) -> Iterator[tuple[int, str, _Client]]:
        now = time.monotonic()
        self._searched = {pid: self._searched.get(pid) or _Searched(now) for pid in pids}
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
    address, number, pasid = (identity.get(k, "") for k in ("drm-pdev", "drm-client-id", "pasid"))
    return _Client(address, number, pasid, held)
