"""Which processes use a device, and so must not outlast its lease."""

from __future__ import annotations

import os
import re
from contextlib import suppress

from accelshard.base import children
from accelshard.base.errors import Error
from accelshard.base.processes import Process
from accelshard.devices import Device
from accelshard.devices.vendors import nvidia

# Under any root, as in a chroot. Names are whole, since people keep their projects in ~/dev too.
_NODE = re.compile(
    r"/dev/(nvidia(\d+|ctl|-uvm)|nvgpu/igpu\d+/[\w-]+|nvhost-[\w-]*gpu|dxg|kfd"
    r"|dri/(card|renderD)\d+|(accel/)?accel\d+|vfio/(devices/)?(vfio\d*|\d+))( \(deleted\))?$"
)


def has_node_open(process: Process) -> bool:
    folder = f"/proc/{process.entry}/fd"
    with suppress(FileNotFoundError, ProcessLookupError, PermissionError):
        for descriptor in os.listdir(folder):
            with suppress(FileNotFoundError):  # it was closed just now
                if _NODE.search(os.readlink(f"{folder}/{descriptor}")):
                    return True
    return False


def device_users(listed: list[Process], leased: list[Device]) -> list[Process]:
    """Pick the processes that have a device node open, or that the driver lists."""
    pids = {process.pid for process in listed if has_node_open(process)}
    # A process that has closed its descriptors may still hold memory, and only NVML tells of that.
    has_nvml = any(d.vendor == "nvidia" and not (d.simulated or d.assumed) for d in leased)
    if has_nvml and len(pids) < len(listed):
        try:
            pids.update(children.run(nvidia.running_pids))
        except (Error, TimeoutError):
            return listed  # any of them may be why the driver does not answer
    return [process for process in listed if process.pid in pids]
