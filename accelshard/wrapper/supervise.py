"""Supervises a test, from its start until the last process that it leaked is gone."""

from __future__ import annotations

import time

from accelshard.base import processes
from accelshard.base.errors import Error, counted, say
from accelshard.base.processes import signal
from accelshard.base.statedir import RENEW_INTERVAL
from accelshard.wrapper.relay import Relay

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from accelshard.pool.held import HeldLease

_TIMED_OUT = 128 + signal.SIGALRM  # as from Bazel's own process wrapper
# Helpers such as multiprocessing's leave by themselves, just after their parent.
_LEAK_STEPS = ((None, 0.2), (signal.SIGTERM, 2.0), (signal.SIGKILL, 10.0))


class TimeLimit:
    """Ends a test as Bazel would: SIGTERM to all of its processes, and SIGKILL after a grace."""

    def __init__(self, seconds: float, grace: float) -> None:
        self.is_exceeded = False
        self._seconds = seconds
        self._grace = grace
        self._due = time.monotonic() + seconds

    @property
    def left(self) -> float:
        return max(0.0, self._due - time.monotonic())

    def enforce(self, spared: frozenset[int]) -> None:
        if self.left:
            return
        if not self.is_exceeded:
            say(f"timed out after {self._seconds:g} s of its own, not counting any wait")
        for process in processes.descendants(spared):
            processes.send(process.pid, signal.SIGKILL if self.is_exceeded else signal.SIGTERM)
        self._due = time.monotonic() + (RENEW_INTERVAL if self.is_exceeded else self._grace)
        self.is_exceeded = True


class Supervisor:
    def __init__(self) -> None:
        # Orphans come to us rather than to init, even from a session of their own.
        processes.prctl(processes.PR_SET_CHILD_SUBREAPER, 1)
        # A shell that execs us leaves us its children, such as the tee of `> >(tee log)`.
        earlier = processes.descendants() if processes.has_children() else []
        self._spared = frozenset(process.pid for process in earlier)
        self._relay = Relay()
        self._test = 0

    def fork(self) -> int:
        """Fork as os.fork does. The child is the test."""
        try:
            self._test = self._relay.fork()
        except OSError as error:
            raise Error(
                f"cannot start the test: {error.strerror}",
                "run fewer tests at once, or raise the limits",
            ) from None
        return self._test

    def wait(
        self,
        lease: HeldLease | None,
        limit: TimeLimit | None = None,
        on_tick: Callable[[], int] = lambda: 0,
    ) -> tuple[int, int]:
        """Wait for the test, and give its exit status and how many processes it leaked."""
        limit = limit or TimeLimit(float("inf"), 0)
        while not (ended := self._relay.wait(min(RENEW_INTERVAL, limit.left))):
            if helper := on_tick():  # the pid of a child of ours, which is no part of the test
                self._spared |= {helper}
            limit.enforce(self._spared)
            if lease:
                lease.renew()
        self._relay.dismiss_witness()
        # A test may well exit 0 on SIGTERM.
        status = _TIMED_OUT if limit.is_exceeded else ended[self._test]
        return status, _end_leaks(self._relay, lease, self._spared)

    def close(self) -> bool:
        """Restore signals before another test starts, and say whether we were asked to end."""
        self._relay.close()
        return bool(self._relay.stopped_by)


def _end_leaks(relay: Relay, lease: HeldLease | None, spared: frozenset[int]) -> int:
    leaks: dict[int, str] = {}
    for number, patience in _LEAK_STEPS:
        deadline = time.monotonic() + patience
        signalled = set()
        while time.monotonic() < deadline:
            if not (processes.has_children() and (running := processes.descendants(spared))):
                _report("ended", leaks)
                return len(leaks)
            for process in running:
                if number and process.pid not in signalled:
                    signalled.add(process.pid)
                    leaks[process.pid] = process.name
                    processes.send(process.pid, number)
                    processes.send(process.pid, signal.SIGCONT)
            relay.wait(0.05)
            if lease:
                lease.renew()
    _report("could not end all of", leaks)
    return len(leaks)


def _report(outcome: str, leaks: dict[int, str]) -> None:
    if leaks:
        names = ", ".join(f"{name} (pid {pid})" for pid, name in list(leaks.items())[:5])
        say(f"{outcome} {counted(len(leaks), 'process')} that the test leaked: {names}")
