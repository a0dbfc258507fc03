"""What a process has itself allocated on an AMD GPU, without its peers' buffers, from KFD.

KFD's figure leaves out page tables and, on Linux 6.1, managed memory.
"""

from __future__ import annotations

from collections.abc import Collection

from accelshard.devices import sysfs
from accelshard.memory.owners import has_hosts_pids


class KfdProcesses:
    """Finds a process's folder in KFD, which is named by a pid that a container cannot see."""

    def __init__(self, sysroot: str) -> None:
        self._root = f"{sysroot}/sys/class/kfd/kfd/proc"
        self._has_hosts_pids = has_hosts_pids()
        self._folders: dict[tuple[int, str], str] = {}  # by pid and pasid

    def refresh(self, pids: Collection[int]) -> None:
        """Forget all but these processes, since a pid may be used again."""
        self._folders = {key: folder for key, folder in self._folders.items() if key[0] in pids}

    def bytes_of(self, pid: int, pasid: str, file: str) -> int | None:
        """Give a process's bytes, or None if KFD does not say. `pasid` is from its fdinfo."""
        if (pid, pasid) not in self._folders:
            self._folders[pid, pasid] = self._find(pid, pasid)
        folder = self._folders[pid, pasid]
        # A folder that has gone is that of a process which is ending.
        return sysfs.read_number(f"{self._root}/{folder}/{file}") if folder and file else None

    def _find(self, pid: int, pasid: str) -> str:
        names = sysfs.names(self._root)
        if self._has_hosts_pids:
            return str(pid) if str(pid) in names else ""
        # Since about Linux 6.15 this file reads 0, and matches nothing.
        found = (name for name in names if sysfs.read(f"{self._root}/{name}/pasid") == pasid)
        return next(found, "") if pasid else ""
