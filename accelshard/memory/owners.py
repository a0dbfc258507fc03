"""Whose lease a process is under: the ledger names a process for each, and /proc the ancestors.

In a sandbox every wrapper has the same pid, so a process is known by its pid namespace too.
"""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from accelshard.base import processes
from accelshard.memory.trace import MAIN
from accelshard.pool.ledger import LEASE, NESTED, Entry, Ledger, pid_namespace

_DESCRIPTION = ".info"
_FIRST_PID_NAMESPACE = 0xEFFFFFFC  # the kernel's constant
Amounts = dict[int, int | None]  # bytes, by process or thread. None: the driver does not say
_Identity = tuple[int, int]  # a pid namespace, and a pid in it


def has_hosts_pids() -> bool:
    return pid_namespace() == _FIRST_PID_NAMESPACE


class Owner(NamedTuple):
    """The leases to which a process's memory counts."""

    leases: tuple[str, ...] = ()  # those whose shares it uses, innermost first
    takers: tuple[str, ...] = ()  # the leases of the tests that took these beside their own


class _Process(NamedTuple):
    pid: int
    lineage: tuple[_Identity, ...]  # itself first


class Owners:
    def __init__(self, ledger: Ledger, main: int) -> None:
        """Follow a ledger's leases. `main` is the pid of pytest's main process, or 0."""
        self._ledger = ledger
        self._namespace = pid_namespace()
        self._main = self._namespace, main
        self._versions: dict[str, int] = {}  # the inode of each lease's description
        self._leases: dict[str, Entry] = {}
        self._by_root: dict[_Identity, str] = {}
        self._owners: dict[_Process, Owner] = {}
        # A pid may be used again, so a process is forgotten after one sample that does not meet it.
        self._met: dict[int, _Process] = {}
        self._met_before: dict[int, _Process] = {}

    def refresh(self) -> dict[str, Entry]:
        """Begin a sample. Gives the host's leases, as the same object if they have not changed."""
        self._met_before, self._met = self._met, {}
        if len(self._owners) > 2 * len(self._met_before):
            self._owners = {}  # most are of processes that have ended
        if (versions := self._list_versions()) != self._versions:
            self._read_leases(versions)
        return self._leases

    def _list_versions(self) -> dict[str, int]:
        self._ledger.state.reattach()
        with os.scandir(self._ledger.state.fd) as files:
            return {
                file.name.removesuffix(_DESCRIPTION): file.inode()
                for file in files
                if file.name.endswith(_DESCRIPTION)
                and file.name.startswith((f"{LEASE}.", f"{NESTED}."))
            }

    def _read_leases(self, versions: dict[str, int]) -> None:
        unchanged = {name for name, _ in versions.items() & self._versions.items()}
        entries = {n: self._leases[n] if n in unchanged else self._ledger.read(n) for n in versions}
        self._leases = {name: entry for name, entry in entries.items() if entry}
        # One that is still being published is read again.
        self._versions = {name: versions[name] for name in self._leases}
        self._by_root = {
            (entry.pid_namespace, entry.pid if entry.worker is None else entry.worker): name
            for name, entry in self._leases.items()
        }
        self._owners = {}

    def of_each(self, amounts: Amounts) -> Iterator[tuple[Owner, int | None]]:
        """Give each process's owner and amount. A driver may list several of its threads."""
        by_process: dict[_Process, set[int]] = {}
        for task, amount in amounts.items():
            figures = by_process.setdefault(self._process(task), set())
            figures.update(() if amount is None else [amount])
        return ((self._owner(p), sum(its) if its else None) for p, its in by_process.items())

    def untraceable(self, tasks: Iterable[int]) -> list[int]:
        """List those that were never met in /proc, such as a thread that ended too soon."""
        return [task for task in tasks if not self._process(task).lineage]

    def leased_processes(self) -> dict[int, Collection[str]]:
        """Give the devices of each process that is under a lease."""
        owners = ((pid, self._owner(self._process(pid))) for pid in processes.all_pids())
        return {
            pid: self._leases.get(owner.leases[0], Entry()).shares
            for pid, owner in owners
            if owner.leases
        }

    def _owner(self, process: _Process) -> Owner:
        if process not in self._owners:
            names = [self._by_root[each] for each in process.lineage if each in self._by_root]
            if not names and self._main in process.lineage:
                names = [MAIN]
            on_host = [place for place, name in enumerate(names) if name.startswith(LEASE)]
            own = on_host[0] + 1 if on_host else len(names)
            self._owners[process] = Owner(tuple(names[:own]), tuple(names[own:]))
        return self._owners[process]

    def _process(self, task: int) -> _Process:
        if task not in self._met:
            self._met[task] = self._met_before.get(task) or self._read_process(task)
        return self._met[task]

    def _read_process(self, task: int) -> _Process:
        if not (status := processes.process_status(task)):
            return _Process(task, ())
        pids = list(map(int, status.get("NStgid", status["Tgid"]).split()))  # outermost first
        namespace = self._namespace if len(pids) == 1 else 0
        with suppress(OSError):  # another user's sandbox
            namespace = namespace or os.stat(f"/proc/{task}/ns/pid").st_ino
        parent = int(status["PPid"])
        ancestors = self._process(parent).lineage if parent else ()
        return _Process(pids[0], ((namespace, pids[-1]), *ancestors))
