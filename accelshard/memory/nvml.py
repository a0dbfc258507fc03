"""What each process holds on NVIDIA GPUs."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from typing import Any

from accelshard.devices import Device, sysfs
from accelshard.devices.vendors import nvidia
from accelshard.pool.ledger import pid_namespace

_FIRST_PID_NAMESPACE = 0xEFFFFFFC  # the kernel's constant
_TRANSLATES_PIDS, _COUNTS_IN_NAMESPACES = (535, 113), (565, 0)  # the first drivers that do


class NvmlGauge:
    def __init__(self, devices: list[Device], sysroot: str) -> None:
        self._handles: dict[str, Any] = {}
        self.doubts = {device.id: "NVML does not list it" for device in devices}
        import pynvml

        self._nvml = pynvml
        with suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            self._open(nvidia.handles(pynvml), is_wsl=os.path.exists(sysroot + sysfs.WSL_NODE))

    def _open(self, handles: dict[str, Any], is_wsl: bool) -> None:
        version = self._driver_version()
        # Its pids are the host's, and may be those of unrelated processes here.
        misleads = version < _TRANSLATES_PIDS and pid_namespace() != _FIRST_PID_NAMESPACE
        for device in self.doubts.keys() & handles.keys():
            amounts = self._ask(handles[device])
            if amounts is not None and not misleads:
                self._handles[device] = handles[device]
            if amounts is None:
                self.doubts[device] = "the driver does not list a GPU's processes"
            elif version < _COUNTS_IN_NAMESPACES:
                self.doubts[device] = "in a container or a sandbox, a driver before 565 gives none"
            elif is_wsl or (amounts and not any(amounts.values())):
                self.doubts[device] = "the driver does not say what a process holds"
            else:
                del self.doubts[device]

    def _driver_version(self) -> tuple[int, ...]:
        try:
            return tuple(map(int, re.findall(r"\d+", self._nvml.nvmlSystemGetDriverVersion())))
        except self._nvml.NVMLError:
            return _COUNTS_IN_NAMESPACES

    def read(self, devices: set[str]) -> dict[str, dict[int, int]]:
        return {id: self._ask(self._handles[id]) or {} for id in devices & self._handles.keys()}

    def _ask(self, handle: Any) -> dict[int, int] | None:
        try:
            processes = self._nvml.nvmlDeviceGetComputeRunningProcesses(handle)
        except self._nvml.NVMLError:
            return None
        return {process.pid: process.usedGpuMemory or 0 for process in processes}
