"""Supervises a test, from its start until the last process that it leaked is gone."""

from __future__ import annotations

import os
import time

from accelshard.base import processes
from accelshard.base.errors import Error, counted, say
from accelshard.base.processes import signal
from accelshard.base.statedir import RENEW_INTERVAL, pause
from accelshard.wrapper.relay import Relay

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from accelshard.base.processes import Process
    from accelshard.devices import Device
    from accelshard.pool.held import HeldLease

    Finder = Callable[[], list[Process]]

_TIMED_OUT = 128 + signal.SIGALRM  # as from Bazel's own process wrapper
# Helpers such as multiprocessing's leave by themselves, just after their parent.
_SECONDS_TO_LEAVE = 0.2
_SECONDS_TO_FINISH = 5.0  # for a process that uses no device, such as a log writer
_SECONDS_TO_END = {signal.SIGTERM: 2.0, signal.SIGKILL: 10.0}
_LOOK_INTERVAL = 0.03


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
        self._keeper: _Keeper | None = None
        self._lease: HeldLease | None = None

    def fork(self, has_lease: bool = False, mark: str = "") -> int:
        """Fork as os.fork does. The child is the test, and only its variables contain `mark`."""
        try:
            self._test = self._relay.fork()
            if self._test and has_lease:
                self._keeper = _Keeper(self._test, mark)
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
        """Wait for the test and all that it left. Give its status, and how many had to be ended."""
        status = self.wait_for_test(lease, limit, on_tick)
        return status, self.end_device_users(lease.devices if lease else []) + self.end_rest()

    def wait_for_test(
        self,
        lease: HeldLease | None = None,
        limit: TimeLimit | None = None,
        on_tick: Callable[[], int] = lambda: 0,
    ) -> int:
        self._lease, limit = lease, limit or TimeLimit(float("inf"), 0)
        while not (ended := self._relay.wait(min(RENEW_INTERVAL, limit.left))):
            if helper := on_tick():  # the pid of a child of ours, which is no part of the test
                self._spared |= {helper}
            limit.enforce(self._spared | {self._keeper.pid} if self._keeper else self._spared)
            if lease:
                lease.renew()
        self._relay.dismiss_witness()
        if self._keeper:
            self._keeper.dismiss()
        # A test may well exit 0 on SIGTERM.
        return _TIMED_OUT if limit.is_exceeded else ended[self._test]

    def left_running(self) -> list[Process]:
        return processes.descendants(self._spared) if processes.has_children() else []

    def end_device_users(self, devices: list[Device]) -> int:
        """End those of the test's remaining processes that use a device, and count them."""
        if not _await(self.left_running, self._idle, _SECONDS_TO_LEAVE):
            return 0
        from accelshard.devices.users import device_users

        return end_leaks(lambda: device_users(self.left_running(), devices), self._idle)

    def end_rest(self) -> int:
        def awaited() -> list[Process]:
            # A signal that comes only now is from somebody who does not want to wait.
            return self.left_running() if self.stopped_by == stopped_by else []

        stopped_by = self.stopped_by
        _await(awaited, self._idle, _SECONDS_TO_FINISH)
        return end_leaks(self.left_running, self._idle)

    def _idle(self) -> None:
        self._relay.wait(_LOOK_INTERVAL)
        if self._lease:
            self._lease.renew()

    @property
    def stopped_by(self) -> int:
        return self._relay.stopped_by

    def close(self) -> bool:
        """Restore signals before another test starts, and say whether we were asked to end."""
        self._relay.close()
        return bool(self.stopped_by)


def _await(find: Finder, idle: Callable[[], None], seconds: float) -> list[Process]:
    """Wait until no process is found, or else give those that still are."""
    deadline = time.monotonic() + seconds
    while (found := find()) and time.monotonic() < deadline:
        idle()
    return found


def end_leaks(find: Finder, idle: Callable[[], None] = lambda: pause(_LOOK_INTERVAL)) -> int:
    """Signal processes until no more are found. Name them, and give their number."""
    leaks: dict[int, Process] = {}
    signalled: set[tuple[int, int]] = set()

    def send() -> list[Process]:
        for process in (found := find()):
            if (process.pid, number) not in signalled:
                signalled.add((process.pid, number))
                leaks[process.pid] = process
                processes.send(process.pid, number)
                processes.send(process.pid, signal.SIGCONT)
        return found

    for number in (signal.SIGTERM, signal.SIGKILL):
        if not (left := _await(send, idle, _SECONDS_TO_END[number])):
            break
    if leaks:
        count, names = counted(len(leaks), "process"), processes.describe([*leaks.values()])
        say(f"{'could not end all of' if left else 'ended'} {count} that the test leaked: {names}")
    return len(leaks)


def end_after_grace(find: Finder) -> None:
    _await(find, lambda: pause(_LOOK_INTERVAL), _SECONDS_TO_FINISH)
    end_leaks(find)


class _Keeper:
    """A child that takes over if we are killed: it holds the lease, and ends the test's leaks.

    The test has a descriptor of the lease too, but may close it, or pass it on to a leak.
    """

    def __init__(self, test: int, mark: str) -> None:
        self._test, self._mark = test, mark
        self._watched, self._held = os.pipe()
        self.pid = processes.fork_helper(self._outlast_test)
        os.close(self._watched)

    def _outlast_test(self) -> None:
        processes.rename("lease keeper")  # out of reach of `killall accelshard`
        os.close(self._held)
        os.closerange(0, 3)  # somebody may read the test's output to its end
        os.read(self._watched, 1)
        while processes.is_alive(self._test):
            pause(_LOOK_INTERVAL)
        if self._mark:
            end_after_grace(self._leaks)

    def _leaks(self) -> list[Process]:
        """They have gone to another parent, so only their variables tell whose they are."""
        entries = map(str, processes.all_pids())
        marked = [each for each in entries if self._mark in processes.environment_of(each)]
        return processes.descendants(of=marked)

    def dismiss(self) -> None:
        processes.send(self.pid, signal.SIGKILL)
        processes.wait_for(self.pid)
        os.close(self._held)
