"""Ending a worker from outside, together with the processes that its running case has started."""

from __future__ import annotations

import signal
from collections.abc import Sequence

from accelshard.base import processes
from accelshard.base.processes import Process
from accelshard.pytest_plugin.suite.post_mortem import STACKS_SIGNAL, PostMortem
from accelshard.pytest_plugin.suite.strays import ProcessTree, is_fixtures_daemon

Steps = Sequence[tuple[float, int]]  # seconds from the start, and the signal to send then
# faulthandler can crash on a thread that is running, and the worker has just been told to stop.
# So the thread that takes that message gets a moment to finish.
TERMINATING: Steps = ((0.1, STACKS_SIGNAL), (0.6, signal.SIGTERM), (2.6, signal.SIGKILL))
KILLING: Steps = ((0.1, STACKS_SIGNAL), (0.35, signal.SIGKILL))
# Ctrl-C has mostly reached the worker already, and then its fixtures are being torn down.
INTERRUPTING: Steps = ((2, STACKS_SIGNAL), (2.5, signal.SIGINT), (20, signal.SIGKILL))
_SECONDS_TO_KILL = 2
_SECONDS_TO_DIE = 20  # a process that is stuck in a driver may never


class Termination:
    def __init__(self, family: ProcessTree, post_mortem: PostMortem) -> None:
        self._family, self._post_mortem = family, post_mortem
        self._due: list[tuple[float, int]] = []
        self._give_up_at = self._kill_case_at = float("inf")
        self._case_processes: set[str] = set()  # the case's processes, by their folders in /proc

    def begin(self, steps: Steps, now: float) -> None:
        self._post_mortem.printed()
        self._due = [(now + delay, number) for delay, number in steps]

    def end_processes(self, listed: list[Process], now: float) -> None:
        """End some of the case's processes, and not the worker."""
        self._case_processes.update(each.entry for each in listed)
        self.signal_case(signal.SIGTERM)
        self._kill_case_at = now + _SECONDS_TO_KILL

    def skip_to_last_step(self) -> None:
        del self._due[:-1]

    def advance(self, pid: int, is_in_case: bool, now: float) -> bool:
        """Send the next signal if it is due. Give False once the worker has survived them all."""
        if now >= self._kill_case_at:
            self._kill_case_at = float("inf")
            self.signal_case(signal.SIGKILL)
        if self._due and now >= self._due[0][0]:
            number = self._due.pop(0)[1]
            if number in (signal.SIGTERM, signal.SIGKILL):
                self._post_mortem.stacks()
                started = self._family.of_case() if is_in_case else ()
                self._case_processes.update(
                    each.entry for each in started if not is_fixtures_daemon(each)
                )
                self.signal_case(number)
            if number != STACKS_SIGNAL:
                processes.send(pid, number)
            elif self._post_mortem.is_recording:  # or else it has no handler yet
                processes.send(self._family.runner_or(pid), number)
            if not self._due:
                self._give_up_at = min(self._give_up_at, now + _SECONDS_TO_DIE)
        return now < self._give_up_at

    def signal_case(self, number: int) -> None:
        for process in (
            processes.descendants(of=self._case_processes) if self._case_processes else ()
        ):
            processes.send(process.pid, number)
