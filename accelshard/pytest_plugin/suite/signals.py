"""Turning a signal that ends the run into an event, so that the reports are still written."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable
from typing import Any

import pytest

_STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_SECONDS_FOR_REPORTS = 10.0


class Signals:
    """Passes SIGINT, SIGTERM and SIGHUP to `heed`, unless they are ignored or already handled."""

    def __init__(self, config: pytest.Config, heed: Callable[[int], None]) -> None:
        self._config, self._heed, self._pid = config, heed, os.getpid()
        self._has_had_time = False
        defaults = (signal.SIG_DFL, signal.default_int_handler)
        self._earlier = {n: old for n in _STOPPING if (old := signal.getsignal(n)) in defaults}
        for number in self._earlier:
            signal.signal(number, self._handle)
        config.add_cleanup(self._restore)

    def defer(self) -> None:
        """Delay any later signal, since only the reports are left to write."""
        self._heed = self._raise_later

    def _raise_later(self, number: int) -> None:
        def raise_again() -> None:
            self._has_had_time = True
            os.kill(self._pid, number)

        timer = threading.Timer(_SECONDS_FOR_REPORTS, raise_again)
        timer.daemon = True
        timer.start()

    def _handle(self, number: int, _frame: object) -> None:
        if self._has_had_time or os.getpid() != self._pid:  # the latter is a conftest's fork
            self._restore()
            signal.raise_signal(number)
        if self._config.pluginmanager.has_plugin("terminalreporter"):
            writer: Any = self._config.get_terminal_writer()
            writer._file = _Unfailing(writer._file)
        self._heed(number)

    def _restore(self) -> None:
        for number, handler in self._earlier.items():
            signal.signal(number, handler)


class _Unfailing:
    """Output that may have lost its reader to the same signal: a closed terminal, or a `tee`."""

    def __init__(self, file: Any) -> None:
        self._file = file

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def write(self, text: str) -> None:
        try:
            self._file.write(text)
            self._file.flush()
        except OSError:
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self._file.fileno())

    def flush(self) -> None:
        self.write("")
