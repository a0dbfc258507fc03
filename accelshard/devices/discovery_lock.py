"""The discovery lock, by which wrappers that start together share one discovery."""

from __future__ import annotations

import os

from accelshard.base.errors import GAVE_UP, Error
from accelshard.base.statedir import StateDir, host_time, lock

_HEARTBEAT_TIMEOUT = 2.0  # a holder with no heartbeat for this long was stopped
_TAKEOVERS = 3


class DiscoveryLock:
    """A file lock that is taken over when its holder's heartbeat stops.

    It only saves work, so after any trouble with its file the caller goes on without it.
    """

    def __init__(self, state: StateDir, name: str) -> None:
        self._state = state
        self._name = name
        self._fd = -1

    def acquire(self, deadline: float) -> None:
        try:
            for _ in range(_TAKEOVERS):
                self._fd = self._state.open_own(self._name, 0o600)
                if self._wait_while_holder_runs(deadline):
                    self.heartbeat()
                    return
                # The lock stays with the old file, and those who wait meet again at a new one.
                found = self._state.stat(self._name)
                if found and os.path.samestat(found, os.fstat(self._fd)):
                    self._state.remove(self._name)
                self.release()
        except OSError:
            self.release()

    def _wait_while_holder_runs(self, deadline: float) -> bool:
        """Wait for the lock, and say whether it was acquired before its holder fell silent."""
        while (left := deadline - host_time()) > 0:
            last_beat = os.fstat(self._fd).st_mtime_ns
            if lock(self._fd, min(left, _HEARTBEAT_TIMEOUT)):
                return True
            if left >= _HEARTBEAT_TIMEOUT and os.fstat(self._fd).st_mtime_ns == last_beat:
                return False
        raise out_of_time()

    def heartbeat(self) -> None:
        try:
            os.utime(self._fd)
        except OSError:
            pass

    def release(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
            self._fd = -1


def out_of_time() -> Error:
    return Error(
        "gave up waiting for the devices to be discovered",
        "raise --wait, or see what `accelshard doctor` says",
        GAVE_UP,
    )
