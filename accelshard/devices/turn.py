"""Taking turns at discovery, so that wrappers which start together share one."""

from __future__ import annotations

import os

from accelshard.base.errors import GAVE_UP, Error
from accelshard.base.statedir import StateDir, host_time, lock

_SILENCE = 2.0  # a holder that shows no sign of life for this long was stopped
_TAKEOVERS = 3


class Turn:
    """It only saves work, so any trouble with its file means going on without it."""

    def __init__(self, state: StateDir, name: str) -> None:
        self._state = state
        self._name = name
        self._fd = -1

    def take(self, deadline: float) -> None:
        try:
            for _ in range(_TAKEOVERS):
                self._fd = self._state.open_own(self._name, 0o600)
                if self._wait_while_holder_runs(deadline):
                    self.beat()
                    return
                # The lock stays with the old file, and those who wait meet again at a new one.
                found = self._state.stat(self._name)
                if found and os.path.samestat(found, os.fstat(self._fd)):
                    self._state.remove(self._name)
                self.end()
        except OSError:
            self.end()

    def _wait_while_holder_runs(self, deadline: float) -> bool:
        """Says whether the lock was taken."""
        while (left := deadline - host_time()) > 0:
            last_beat = os.fstat(self._fd).st_mtime_ns
            if lock(self._fd, min(left, _SILENCE)):
                return True
            if left >= _SILENCE and os.fstat(self._fd).st_mtime_ns == last_beat:
                return False
        raise out_of_time()

    def beat(self) -> None:
        try:
            os.utime(self._fd)
        except OSError:
            pass

    def end(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
            self._fd = -1


def out_of_time() -> Error:
    return Error(
        "gave up waiting for the devices to be discovered",
        "raise --wait, or see what `accelshard doctor` says",
        GAVE_UP,
    )
