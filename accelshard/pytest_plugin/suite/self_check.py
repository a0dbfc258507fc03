"""In a worker: what it can tell of its own state after a case, for the main process to judge."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from os import sysconf
from time import CLOCK_BOOTTIME, clock_gettime
from typing import Any, NamedTuple

import pytest

from accelshard.base import processes
from accelshard.pytest_plugin.suite.context import fault_of_contexts, sticky_error_in

_TICKS_A_SECOND = sysconf("SC_CLK_TCK")
_CAUSE = "accelshard_cause"
_XFAILED = ("_pytest.outcomes.XFailed", "XFailed")  # how the words of pytest.xfail() begin


def tick_now() -> int:
    """Give the time as /proc dates a process's start."""
    return int(clock_gettime(CLOCK_BOOTTIME) * _TICKS_A_SECOND)


def messages_of(report: pytest.TestReport) -> list[str]:
    """Give its exceptions, the last one last. A traceback's code may only mention a message."""
    chain = getattr(report.longrepr, "chain", None) or ()
    return [crash.message for _, crash, _ in chain if crash] or [report.longreprtext]


def output_of(*reports: pytest.TestReport) -> str:
    return "\n".join(dict.fromkeys(text for report in reports for _, text in report.sections))


class Cause(NamedTuple):
    moment: int = 0  # in the sampler's trace
    is_assertion: bool = False
    is_in_wider_fixture: bool = False

    @staticmethod
    def of(report: pytest.TestReport) -> Cause:
        return Cause(*getattr(report, _CAUSE, ()))


def note_cause(
    report: pytest.TestReport, item: pytest.Item, call: pytest.CallInfo[None], moment: int
) -> None:
    """On the failure's report, since the case may be running in a fork."""
    error = call.excinfo and call.excinfo.value
    is_assertion = isinstance(error, AssertionError | pytest.fail.Exception)
    setattr(report, _CAUSE, (moment, is_assertion, _has_failed_fixture(item)))


def _has_failed_fixture(item: pytest.Item | None) -> bool:
    """pytest keeps a wider fixture's exception, and raises it for each case that uses it."""
    by_name = getattr(getattr(item, "_fixtureinfo", None), "name2fixturedefs", {})
    wider = (each for defs in by_name.values() for each in defs if each.scope != "function")
    return any(each.cached_result and each.cached_result[2] for each in wider)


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
        error = sticky_error_in(words := "\n".join([*messages_of(report), output_of(report)]))
        if isinstance(report.longrepr, tuple) or words.startswith(_XFAILED):
            # The reason for a skip may only name a known bug.
            self._is_suspect |= bool(error)
            error = sticky_error_in(output_of(report))
        self._sticky_error = self._sticky_error or error

    def findings(self, following: pytest.Item | None) -> dict[str, Any]:
        """After a case. If there are any, the worker waits to hear whether it may go on."""
        spoilt = self._sticky_error
        if (self._has_failed or self._is_suspect) and not spoilt:
            with suppress(Exception):  # the suite may have mocked anything
                spoilt = fault_of_contexts()
        found: dict[str, Any] = {"spoilt": spoilt} if self._has_failed or spoilt else {}
        if self._has_failed and not self._has_set_up and _has_failed_fixture(following):
            found["fails_when_new"] = True  # so a new worker for each case would only cost time
        self._has_failed, self._is_suspect, self._sticky_error = False, False, ""
        return found


def _all_pids() -> set[int]:
    with suppress(Exception):  # the suite may have mocked anything
        return set(processes.all_pids())
    return set()
