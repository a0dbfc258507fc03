"""In a worker: what it can tell of its own state after a case, for the main process to judge."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import pytest

from accelshard.base import processes
from accelshard.pytest_plugin.suite.context import fault_of_contexts, sticky_error_in


def words_of(report: pytest.TestReport) -> str:
    """Its exceptions and its output. The source code in a traceback may only mention a message."""
    chain = getattr(report.longrepr, "chain", None) or ()
    messages = [crash.message for _, crash, _ in chain if crash] or [report.longreprtext]
    return "\n".join([*messages, *(text for _, text in report.sections)])


class SelfCheck:
    def __init__(self, tell: Callable[..., None]) -> None:
        self._tell = tell
        self._has_failed = False
        self._sticky_error = ""

    @contextmanager
    def around_wider_fixture(self) -> Iterator[None]:
        pids = _all_pids()
        yield  # what one that fails has started is the case's to answer for
        if pids and (started := _all_pids() - pids):
            self._tell("fixture_started", pids=sorted(started))

    def note(self, report: pytest.TestReport) -> None:
        if not report.passed:
            self._has_failed |= not report.skipped or hasattr(report, "wasxfail")
            self._sticky_error = self._sticky_error or sticky_error_in(words_of(report))

    def findings(self) -> dict[str, Any]:
        """After a case. If there are any, the worker waits to hear whether it may go on."""
        found: dict[str, Any] = {}
        if self._has_failed or self._sticky_error:
            with suppress(Exception):  # the suite may have mocked anything
                self._sticky_error = self._sticky_error or fault_of_contexts()
            found["spoilt"] = self._sticky_error
        self._has_failed, self._sticky_error = False, ""
        return found


def _all_pids() -> set[int]:
    with suppress(Exception):  # the suite may have mocked anything
        return set(processes.all_pids())
    return set()
