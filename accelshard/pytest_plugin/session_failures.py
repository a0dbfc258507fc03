"""Under --results: notes what fails a session as a whole, which a failed case would hide.

pytest exits with 1 for both. --resume must know, or it would run the failed case alone, and pass.
"""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

import pytest

from accelshard.pytest_plugin.journaling import Journaling
from accelshard.results.journal import SessionFailure

OWN_TEARDOWN = "accelshard_own_teardown"  # on a report: no fixture that cases share has failed


class _Untouched(int):
    """An exit status by which to tell that a hook has set it again, to the same number."""

    def __or__(self, other: int) -> int:
        return self if other | int(self) == self else other | int(self)

    def __getattr__(self, name: str) -> Any:
        return getattr(pytest.ExitCode(self), name)


class SessionFailures:
    def __init__(self, journaling: Journaling) -> None:
        self._journaling, self._failed_reports = journaling, 0

    def _note(self, text: str) -> None:
        if not self._journaling.is_stopped:
            self._journaling.add(SessionFailure(text=text))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._failed_reports += report.failed

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._failed_reports += report.failed
        if report.failed and report.when == "teardown" and not hasattr(report, OWN_TEARDOWN):
            self._note(f"a teardown failed after {report.nodeid}, perhaps for an earlier case")

    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, None, None]:
        if session.testsfailed > self._failed_reports:
            self._note("a plugin counted a failure of its own, as --cov-fail-under does")
        if session.exitstatus != pytest.ExitCode.TESTS_FAILED:
            yield
            return
        session.exitstatus = untouched = _Untouched(session.exitstatus)
        yield
        if session.exitstatus is untouched:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        elif session.exitstatus:
            self._note(f"a hook set the exit status to {int(session.exitstatus)}")
