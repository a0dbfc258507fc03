"""Turning a signal that ends the run into an event, so that the reports are still written."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import pytest


@contextmanager
def heeding_signals(config: pytest.Config, heed: Callable[[int], None]) -> Iterator[None]:
    """One that is ignored, as under nohup, or that a conftest handles, is left alone."""
    stopping = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    defaults = (signal.SIG_DFL, signal.default_int_handler)
    earlier = {n: handler for n in stopping if (handler := signal.getsignal(n)) in defaults}
    pid = os.getpid()

    def handle(number: int, _frame: object) -> None:
        if os.getpid() != pid:  # a conftest's fork
            signal.signal(number, earlier[signal.Signals(number)])
            signal.raise_signal(number)
        if config.pluginmanager.has_plugin("terminalreporter"):
            writer: Any = config.get_terminal_writer()
            writer._file = _Unfailing(writer._file)
        heed(number)

    for number in earlier:
        signal.signal(number, handle)
    try:
        yield
    finally:
        for number, handler in earlier.items():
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
