"""In a worker: what it can tell of its own state after a case, for the main process to judge."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from os import sysconf
from time import CLOCK_BOOTTIME, clock_gettime
from typing import Any

import pytest

from accelshard.base import processes
from accelshard.devices.sticky_errors import sticky_error_in
from accelshard.pytest_plugin.suite.causes import failed_fixture
from accelshard.pytest_plugin.suite.context import fault_of_contexts

_TICKS_A_SECOND = sysconf("SC_CLK_TCK")
_XFAILED = ("_pytest.outcomes.XFailed", "XFailed")  # how the words of pytest.xfail() begin


def tick_now() -> int:
    """Give the time as /proc dates a process's start."""
    return int(clock_gettime(CLOCK_BOOTTIME) * _TICKS_A_SECOND)


def _words_of(report: pytest.TestReport) -> str:
    """Give a report's exceptions and output, without the source, which may only quote an error."""
    chain = getattr(report.longrepr, "chain", None) or ()
    messages = [crash.message for _, crash, _ in chain if crash] or [report.longreprtext]
    return "\n".join([*messages, output_of(report)])


def output_of(*reports: pytest.TestReport) -> str:
    return "\n".join(dict.fromkeys(text for report in reports for _, text in report.sections))


class SelfCheck:
    def __init__(self, tell: Callable[..., None]) -> None:
        self._tell = tell
        self._has_failed = self._is_suspect = self._has_set_up = False
        self._sticky_error = ""

    @contextmanager
    def around_wider_fixture(self) -> Iterator[None]:
        pids = _all_pids()
        yield  # what one that fails has started is the case's to answer for
        if pids and (started := _all_pids() - pids):
            self._tell("fixture_started", pids=sorted(started))

    def note(self, report: pytest.TestReport) -> None:
        if report.passed:
            self._has_set_up |= report.when == "setup"
            return
        self._has_failed |= not report.skipped or hasattr(report, "wasxfail")
        error = sticky_error_in(words := _words_of(report))
        if isinstance(report.longrepr, tuple) or words.startswith(_XFAILED):
            # The reason for a skip may only name a known bug.
            self._is_suspect |= bool(error)
            error = sticky_error_in(output_of(report))
        self._sticky_error = self._sticky_error or error

    def findings(self, following: pytest.Item | None) -> dict[str, Any]:
        """Give the worker's state after a failure. It then waits to hear if it may go on."""
        spoilt = self._sticky_error
        if (self._has_failed or self._is_suspect) and not spoilt:
            with suppress(Exception):  # the suite may have mocked anything
                spoilt = fault_of_contexts()
        found: dict[str, Any] = {"spoilt": spoilt} if self._has_failed or spoilt else {}
        if self._has_failed and not self._has_set_up and failed_fixture(following):
            found["fails_when_new"] = True  # so a new worker for each case would only cost time
        self._has_failed, self._is_suspect, self._sticky_error = False, False, ""
        return found


def _all_pids() -> set[int]:
    with suppress(Exception):  # the suite may have mocked anything
        return set(processes.all_pids())
    return set()
