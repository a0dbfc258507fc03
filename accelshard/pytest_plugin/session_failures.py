"""Under --results: notes what fails a session as a whole, which a failed case would hide.

pytest exits with 1 for both. --resume must know, or it would run the failed case alone, and pass.
"""

from __future__ import annotations

from collections.abc import Generator
from traceback import walk_tb
from types import TracebackType
from typing import Any

import pytest

from accelshard.pytest_plugin.cases.fixtures import definitions_of
from accelshard.pytest_plugin.journaling import Journaling
from accelshard.results.journal import SessionFailure

_IS_SHARED = "accelshard_shared_teardown"  # on a report: it may be of a fixture that cases share


class SharedTeardowns:
    """Marks a failure that may be of a fixture that cases share, in the process that runs them.

    Such a fixture also ends during a set-up, when its parameter changes.
    """

    def __init__(self) -> None:
        self._has_ended_one = False

    def pytest_fixture_post_finalizer(self, fixturedef: Any) -> None:
        self._has_ended_one |= fixturedef.scope != "function"

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, Any, None]:
        report = (yield).get_result()
        if call.excinfo:
            setattr(report, _IS_SHARED, self._has_ended_one and not _is_own(item, call.excinfo.tb))
        self._has_ended_one = False


def _is_own(item: pytest.Item, traceback: TracebackType) -> bool:
    """Say whether an exception came from one of the fixtures that are the case's alone."""
    by_name = definitions_of(item)
    own = (each.func for its in by_name.values() for each in its if each.scope == "function")
    codes = {getattr(function, "__code__", None) for function in own}
    return any(frame.f_code in codes for frame, _ in walk_tb(traceback))


class _Untouched(int):
    """An exit status by which to tell that a hook has set it again, to the same number."""

    def __or__(self, other: int) -> int:
        return self if other | int(self) == self else other | int(self)

    def __getattr__(self, name: str) -> Any:
        return getattr(pytest.ExitCode(self), name)


class SessionFailures:
    """Journals the failures of a session as a whole, in the main process."""

    def __init__(self, config: pytest.Config, journaling: Journaling) -> None:
        self._journaling, self._failed_reports = journaling, 0
        self._status = _Untouched(pytest.ExitCode.TESTS_FAILED)
        # Unlike a hook's wrapper, this can change its arguments, and is outside all the others.
        config.pluginmanager.add_hookcall_monitoring(self._before, self._after)

    def _note(self, text: str) -> None:
        if not self._journaling.is_stopped:
            self._journaling.add(SessionFailure(text=text))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._failed_reports += report.failed

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._failed_reports += report.failed
        if report.failed and getattr(report, _IS_SHARED, report.when == "teardown"):
            self._note(f"a shared fixture failed as it ended, in {report.nodeid}")

    def _before(self, hook: str, _implementations: Any, arguments: Any) -> None:
        if hook == "pytest_sessionfinish":
            session = arguments["session"]
            if session.testsfailed > self._failed_reports:
                self._note("a plugin counted a failure of its own, as --cov-fail-under does")
            if session.exitstatus == self._status:
                session.exitstatus = arguments["exitstatus"] = self._status

    def _after(self, _result: Any, hook: str, _implementations: Any, arguments: Any) -> None:
        if hook == "pytest_sessionfinish" and arguments["exitstatus"] is self._status:
            session = arguments["session"]
            if session.exitstatus is self._status:
                session.exitstatus = pytest.ExitCode.TESTS_FAILED
            elif session.exitstatus:
                self._note(f"a hook set the exit status to {int(session.exitstatus)}")
