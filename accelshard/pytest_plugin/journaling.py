"""Writing each case's start and result to the shard's journal."""

from __future__ import annotations

import pytest

from accelshard.results.journal import Journal, Result

_LONGEST_DETAILS = 20_000


def _result(report: pytest.TestReport | pytest.CollectReport, seconds: float) -> Result:
    if report.passed:
        return Result("passed", seconds)
    if report.skipped:
        reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else "expected failure"
        return Result("skipped", seconds, reason)
    details = report.longreprtext[-_LONGEST_DETAILS:]
    crash = getattr(report.longrepr, "reprcrash", None)
    message = crash.message if crash else details.rpartition("\n")[2]
    outcome = "failed" if report.when == "call" else "error"
    return Result(outcome, seconds, message[:_LONGEST_DETAILS], details)


class Journaling:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._journal.judge(report.nodeid, _result(report, 0))
            self._journal.finish(report.nodeid)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._journal.start(nodeid)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        # pytest-rerunfailures has an outcome of its own, for an attempt that does not count.
        if report.failed or report.skipped or (report.passed and report.when == "call"):
            self._journal.judge(report.nodeid, _result(report, report.duration))
        if report.when not in ("setup", "call"):  # the teardown, or the crash of an xdist worker
            self._journal.finish(report.nodeid)
            if report.when != "teardown":
                self._journal.note(was_disrupted=True)

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        if excinfo.errisinstance(pytest.exit.Exception):
            self._journal.note(was_disrupted=True)

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        self._journal.finish(nodeid)
