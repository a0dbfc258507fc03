"""The processes that cases start and leave running, as the main process sees them."""

from __future__ import annotations

import os
import signal
from collections.abc import Collection
from contextlib import suppress

from accelshard.base import processes
from accelshard.base.errors import counted, say
from accelshard.base.processes import Process
from accelshard.devices.users import has_node_open

_WATCH_INTERVAL = 1.0


class ProcessTree:
    """One worker's parent and its descendants, which include the worker's orphans."""

    def __init__(self) -> None:
        self.parent = self.worker = ""  # their folders in /proc
        self.fork = 0  # the pid of the worker's fork that runs its case, if one does
        self.case_began = 0  # a tick
        # The processes that are older than the worker, and those that its wider fixtures start.
        self.not_of_cases = frozenset(processes.all_pids())

    def runner_or(self, workers_pid: int) -> int:
        """Give the pid of the process whose stacks show the running case."""
        is_in_fork = self.fork and any(each.pid == self.fork for each in self.of_case())
        return self.fork if is_in_fork else workers_pid

    def of_case(self) -> list[Process]:
        """List what the running case, or the one that has just ended, started itself."""
        return self._of_case_from([self.parent] if self.parent else [])

    def helpers_among(self, left: Collection[str]) -> list[str]:
        """Pick from a dead worker's orphans those that its case's own fixtures would have ended."""
        eldest = [each for each in left if processes.process_status(each).get("PPid") not in left]
        started = self._of_case_from(eldest)
        return [each.entry for each in started if _is_from_setup(each) and not _is_detached(each)]

    def _of_case_from(self, roots: list[str]) -> list[Process]:
        family = processes.descendants(self.not_of_cases, roots) if roots else []
        others = [each for each in family if each.entry not in (self.parent, self.worker)]
        # A sandbox may give 0 for every start.
        return [p for p in others if not 0 < processes.start_tick(p.entry) < self.case_began]


def is_fixtures_daemon(process: Process) -> bool:
    """Say whether a fixture started a process as a daemon, which other workers may be using."""
    return _is_detached(process) and _is_from_setup(process)


def _is_detached(process: Process) -> bool:
    with suppress(ProcessLookupError):
        return os.getsid(process.pid) != os.getsid(0)
    return False


def _is_from_setup(process: Process) -> bool:
    return " (setup)\0" in processes.environment_of(process.entry)  # PYTEST_CURRENT_TEST


class Strays:
    """What workers left that used no device. One that opens a device later has no lease for it."""

    def __init__(self) -> None:
        self.entries: set[str] = set()
        self._due = 0.0

    def watch(self, now: float) -> None:
        if not self.entries or now < self._due:
            return
        self._due, running = now + _WATCH_INTERVAL, processes.descendants(of=self.entries)
        self.entries = {process.entry for process in running}
        if users := list(filter(has_node_open, running)):
            for process in users:
                processes.send(process.pid, signal.SIGKILL)
            count = counted(len(users), "process")
            say(f"ended {count} that opened a device with no lease: {processes.describe(users)}")
