"""Waiting for children, while each signal reaches them once.

Children stay in our process group, so that the terminal and Bazel's SIGKILL reach them. A signal
sent to the group therefore must not be passed on, and one sent to us alone must. The kernel does
not say which it was. So a witness waits in the group with its signals blocked: what is pending
for the witness went to the whole group.
"""

from __future__ import annotations

import os
import select

from accelshard.base import processes
from accelshard.base.processes import signal
from accelshard.base.statedir import pause

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# Not passed on. So a SIGTSTP that is sent to the wrapper alone does not stop the test.
_OURS_ALONE = "KILL STOP CHLD PIPE XFSZ TSTP TTIN TTOU CONT SEGV BUS FPE ILL"
_RELAYED = {*range(1, 32), *range(signal.SIGRTMIN, signal.SIGRTMAX + 1)} - {
    getattr(signal, f"SIG{name}") for name in _OURS_ALONE.split()
}
_STOPPING = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
_SETTLE = 0.01  # `timeout` signals its child and then the group; take the two as one


class Relay:
    """A signal relay. Create it, `fork` the children, then `wait` until none is `running`."""

    def __init__(self) -> None:
        self.running: set[int] = set()
        self._received: set[int] = set()
        # Held back until our handlers are in place; the children get the dispositions we got.
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, _RELAYED)
        self._on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self._handlers: dict[int, Any] = {}
        self._alarm = -1
        self._witness = 0

    def fork(self) -> int:
        if pid := os.fork():
            self.running.add(pid)
        else:
            signal.signal(signal.SIGCHLD, self._on_child)
            signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)
        return pid

    def _listen(self) -> None:
        self._alarm, bell = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(bell, warn_on_full_buffer=False)
        self._lifeline, _ = os.pipe()  # the witness ends when the other end closes, with us
        self._witness = self._start_witness()
        for number in (*_RELAYED, signal.SIGCHLD):
            self._handlers[number] = signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, (*_RELAYED, signal.SIGCHLD))

    def _start_witness(self) -> int:
        def become_cat() -> None:  # or `pkill accelshard` would signal it too
            os.dup2(self._lifeline, 0)
            os.execve("/bin/cat", ["cat"], {})

        # Not posix_spawn, which waits for the exec: forever, if the test stops its group just then.
        try:
            return processes.fork_helper(become_cat)
        except OSError:
            return 0  # then every signal is passed on: twice is better than never

    def wait(self, timeout: float) -> dict[int, int]:
        """Wait for one event at most. Gives the exit statuses of the children that ended."""
        if self._alarm < 0:
            self._listen()
            timeout = 0  # a child may have ended before we listened
        alarm = select.poll()
        alarm.register(self._alarm, select.POLLIN)
        if alarm.poll(timeout * 1000) and (numbers := self._drain()):
            pause(_SETTLE)
            self._pass_on(list(dict.fromkeys(numbers + self._drain())))
        return self._reap()

    def _drain(self) -> list[int]:
        try:
            return [number for number in os.read(self._alarm, 4096) if number in _RELAYED]
        except BlockingIOError:
            return []

    def _pass_on(self, numbers: list[int]) -> None:
        self._received.update(numbers)
        to_group = processes.pending_signals(self._witness) if self._witness else set()
        if to_group:  # a pending signal cannot be cleared from outside
            fresh = self._start_witness()
            self.dismiss_witness()
            self._witness = fresh
            numbers += [number for number in self._drain() if number not in numbers]
        for pid in self.running:
            for number in numbers:
                if number not in to_group or os.getpgid(pid) != os.getpgrp():
                    processes.send(pid, number)

    def _reap(self) -> dict[int, int]:
        ended = {}
        try:
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = child
                if pid in self.running:
                    self.running.remove(pid)
                    ended[pid] = os.waitstatus_to_exitcode(status)
                elif pid == self._witness:
                    self._witness = 0
        except ChildProcessError:
            pass
        return ended

    def dismiss_witness(self) -> None:
        if self._witness:
            os.kill(self._witness, signal.SIGKILL)
            os.waitpid(self._witness, 0)
            self._witness = 0

    @property
    def stopped_by(self) -> int:
        """The signal by which the user asked for an end, or 0."""
        heeded = [n for n in self._received & _STOPPING if self._handlers[n] != signal.SIG_IGN]
        return min(heeded, default=0)

    def close(self) -> None:
        """Put signals back as they were, for a process that has more to do."""
        self.dismiss_witness()
        signal.set_wakeup_fd(-1)
        for number, handler in (self._handlers | {signal.SIGCHLD: self._on_child}).items():
            signal.signal(number, handler)
        self._received.update(self._drain())
