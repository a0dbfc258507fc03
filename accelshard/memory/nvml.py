"""What each process holds on NVIDIA GPUs.

NVML leaves out managed memory, and memory from `malloc` that a GH200 moves to its GPU. Drivers 565
to 570.144, and 575.51, go on listing the thread that started CUDA after it has ended. If it was
never seen alive, the peak of every test that was then on that GPU is unknown.
"""

from __future__ import annotations

import os
import re
from contextlib import suppress
from typing import Any

from accelshard.devices import Device, sysfs
from accelshard.devices.vendors import nvidia
from accelshard.memory.owners import Amounts, has_hosts_pids

_TRANSLATES_PIDS, _COUNTS_ANY_THREAD = (535, 113), (565, 0)  # the first drivers that do
# Each list that has a process gives all of that process's memory.
_COMPUTE, _OTHER_LISTS = "Compute", ("Graphics", "MPSCompute")


class NvmlGauge:
    def __init__(self, devices: list[Device], sysroot: str) -> None:
        self._handles: dict[str, Any] = {}
        self._lists: dict[str, list[str]] = {}  # by device, those that the driver offers
        self.doubts = {device.id: "NVML does not list it" for device in devices}
        import pynvml

        self._nvml = pynvml
        with suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            self._version = self._driver_version()
            self._open(nvidia.handles(pynvml), is_wsl=os.path.exists(sysroot + sysfs.WSL_NODE))

    def _open(self, handles: dict[str, Any], is_wsl: bool) -> None:
        is_hindered = self._version < _COUNTS_ANY_THREAD and not has_hosts_pids()
        # Its pids are the host's, and may be those of unrelated processes here.
        misleads = is_hindered and self._version < _TRANSLATES_PIDS
        for device in self.doubts.keys() & handles.keys():
            amounts = self._list(handles[device], _COMPUTE)
            if amounts is not None and not misleads:
                self._handles[device] = handle = handles[device]
                offered = (each for each in _OTHER_LISTS if self._list(handle, each) is not None)
                self._lists[device] = [_COMPUTE, *offered]
            if amounts is None:
                self.doubts[device] = "the driver does not list a GPU's processes"
            elif is_hindered:
                self.doubts[device] = "in a container or a sandbox, a driver before 565 gives none"
            elif is_wsl or (amounts and not any(amounts.values())):
                self.doubts[device] = "the driver does not say what a process holds"
            else:
                del self.doubts[device]

    def _driver_version(self) -> tuple[int, ...]:
        try:
            return tuple(map(int, re.findall(r"\d+", self._nvml.nvmlSystemGetDriverVersion())))
        except self._nvml.NVMLError:
            return _COUNTS_ANY_THREAD

    def read(self, devices: set[str]) -> dict[str, Amounts | None]:
        return {device: self._read(device) for device in devices & self._handles.keys()}

    def _read(self, device: str) -> Amounts | None:
        found: Amounts = {}
        for kind in self._lists[device]:
            if (amounts := self._list(self._handles[device], kind)) is None:
                return None
            found |= {pid: amount for pid, amount in amounts.items() if not found.get(pid)}
        return found

    def _list(self, handle: Any, kind: str) -> Amounts | None:
        try:
            listed = getattr(self._nvml, f"nvmlDeviceGet{kind}RunningProcesses_v3")(handle)
        except self._nvml.NVMLError:
            return None
        # An earlier driver gives 0 for a process whose first thread did not start CUDA.
        zero = None if self._version < _COUNTS_ANY_THREAD else 0
        return {p.pid: zero if p.usedGpuMemory == 0 else p.usedGpuMemory for p in listed}

    def in_use(self, device: str) -> int:
        with suppress(KeyError, self._nvml.NVMLError):
            handle, version = self._handles[device], self._nvml.nvmlMemory_v2
            return int(self._nvml.nvmlDeviceGetMemoryInfo(handle, version).used)
        return 0
