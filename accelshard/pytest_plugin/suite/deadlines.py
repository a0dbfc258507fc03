"""In a worker: telling the main process by when it must have heard more, or end the worker."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import pytest

from accelshard.base.errors import duration

_MARGIN = 5.0  # for pytest-timeout to act first, if it can
_SECONDS_TO_CLEAN_UP = 60.0


class Deadlines:
    def __init__(self, case_timeout: float | None, tell: Callable[..., None]) -> None:
        """Report deadlines of `case_timeout`: none if it is 0, and pytest-timeout's if None."""
        self._case_timeout, self._tell = case_timeout, tell
        self.begin()

    def begin(self) -> None:
        self._seconds = self._case_timeout or 0.0
        self._name = f"--case-timeout of {duration(self._seconds)}" if self._seconds else ""
        self._is_only_for_call = self._is_calling = self._has_failed = False

    def _set(self, extra: float = 0) -> None:
        if self._seconds:
            self._tell("deadline", seconds=self._seconds + extra, limit=self._name)

    def _clear(self) -> None:
        self._tell("deadline", seconds=0, limit="")

    def pytest_runtest_logstart(self) -> None:
        # If it has failed, it is being run again, for which pytest-timeout sets no timer.
        if self._case_timeout or (self._has_failed and not self._is_only_for_call):
            self._set()

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self, settings: Any) -> None:
        minds_debugger = not getattr(settings, "disable_debugger_detection", False)
        is_off = minds_debugger and sys.modules["pytest_timeout"].is_debugging()
        if self._case_timeout is None and not is_off:
            self._seconds = float(settings.timeout) + _MARGIN
            self._name = f"timeout of {duration(settings.timeout)}"
            self._is_only_for_call = self._is_calling = bool(settings.func_only)
            self._set()

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_cancel_timer(self) -> None:
        if self._is_calling:
            self._is_calling = False
            self._clear()

    def after_phase(self, report: pytest.TestReport) -> None:
        if not self._seconds:
            return
        has_failed = report.failed or hasattr(report, "wasxfail")
        self._has_failed |= has_failed
        if self._has_failed and report.when == "teardown":
            self._clear()  # the pause before a rerun is not the case's time
        elif has_failed and self._case_timeout is None:
            # pytest-timeout stops at a failure, but a teardown that then waits for ranks may hang.
            is_lenient = self._is_only_for_call or not report.failed  # an xfail may still be green
            self._set(_SECONDS_TO_CLEAN_UP if is_lenient else 0)

    def for_self_check(self) -> None:
        if self._has_failed:
            self._set(_SECONDS_TO_CLEAN_UP)

    def pytest_enter_pdb(self) -> None:
        self._seconds = 0
        self._tell("debugs")

    @contextmanager
    def for_late_teardown(self) -> Iterator[None]:
        if not self._is_only_for_call:
            self._set()
        yield
        self._clear()

    def for_clean_up(self) -> None:
        self.begin()
        self._set(_SECONDS_TO_CLEAN_UP)
