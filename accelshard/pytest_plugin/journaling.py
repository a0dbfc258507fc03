"""Keeps the journal of pytest's main process, from the reports that its cases send."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import pytest

from accelshard.base.errors import Error
from accelshard.base.record import Record
from accelshard.base.statedir import host_time
from accelshard.merging.shard import pytests_file
from accelshard.results.bazel_warnings import Shortfall
from accelshard.results.journal import (
    End,
    JournalWriter,
    LeftOut,
    Selection,
    Start,
    Stop,
    Underserved,
)
from accelshard.results.outcome import ERROR, EXPECTED_FAILURE, FAILED, PASSED, SKIPPED, Outcome

LEFT_OUT = "accelshard_left_out"  # on the report of a case that we left out: its cause and reason
SHORTFALL = "accelshard_shortfall"  # on that of a case that needs more than its lease has
ONLY_COLLECTS = ("collectonly", "showfixtures", "show_fixtures_per_test")
_ONLY_INFORMS = ("help", "markers", "cacheshow", "version")
_HAD_ONE_DEVICE = "it is for several devices, and had one"
_LONGEST_DETAILS = 20_000
_MOST_SECONDS = 10**6  # a case that freezes the clock may seem to take years
# Taken before any suite is imported, since one may mock the clocks or travel in time.
_clock = time.clock_gettime
_HOST_CLOCKS_LEAD = host_time() - _clock(time.CLOCK_MONOTONIC)

Report = pytest.TestReport | pytest.CollectReport


def now() -> float:
    """Give the time on the host's clock."""
    return _clock(time.CLOCK_MONOTONIC) + _HOST_CLOCKS_LEAD


def believable(seconds: float) -> float:
    return seconds if 0 <= seconds < _MOST_SECONDS else 0


def outcome_of(reports: list[pytest.TestReport]) -> Outcome:
    """Combine the reports of one case's phases and subtests. The first failure stands."""
    failures = [report for report in reports if report.failed]
    others = [r for r in reports if r.skipped or (r.passed and r.when == "call")]
    # A call's report comes after those of its subtests, and includes their time.
    phases = {report.when: believable(report.duration) for report in reports}
    decisive = (failures[:1] or others or reports)[-1]
    return _outcome(decisive, round(sum(phases.values()), 6))


def _outcome(report: Report, seconds: float = 0) -> Outcome:
    test = report.nodeid
    if report.skipped:
        reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else EXPECTED_FAILURE
        return Outcome(test=test, result=SKIPPED, seconds=seconds, message=reason)
    if not report.failed:
        return Outcome(test=test, result=PASSED, seconds=seconds)
    details = report.longreprtext[-_LONGEST_DETAILS:]
    crash = getattr(report.longrepr, "reprcrash", None)
    return Outcome(
        test=test,
        result=FAILED if report.when == "call" else ERROR,
        seconds=seconds,
        message=(crash.message if crash else details.rpartition("\n")[2])[:_LONGEST_DETAILS],
        details=details,
    )


def runs_cases(config: pytest.Config) -> bool:
    return not any(map(vars(config.known_args_namespace).get, ONLY_COLLECTS + _ONLY_INFORMS))


class Journaling:
    def __init__(self, config: pytest.Config, writer: JournalWriter | None) -> None:
        """Journal a session. With no `writer`, its outcomes are only passed to `place`."""
        self.writer = writer
        self.place: Callable[[Outcome, pytest.TestReport], Outcome] = lambda outcome, _: outcome
        self.running: dict[str, list[pytest.TestReport]] = {}
        self.is_early = False
        # `accelshard pytest` adds its workers' outcomes itself, once it knows their memory.
        self.in_suite = False
        self._selected: set[str] | None = None
        self._number = writer.number if writer else 0
        self._session: pytest.Session | None = None
        self.is_stopped = self._keeps_output = False
        self.runs_cases = runs_cases(config)
        if not self.runs_cases:
            self.add(Selection())

    @property
    def is_first(self) -> bool:
        """Whether the script around this pytest has started none before."""
        return not self._number

    def file_beside(self, folder: str, kind: str) -> Path:
        return pytests_file(folder, self._number, kind)

    def add(self, *entries: Record) -> None:
        try:
            if self.writer:
                self.writer.add(*entries)
        except Error as error:
            self.writer = None
            pytest.exit(f"accelshard: {error}", error.status)

    def conclude(self, outcome: Outcome) -> None:
        reports = self.running.pop(outcome.test, None)
        is_for_merge = self.writer and self.writer.keeps_results
        self.add(self._for_junit(outcome, reports[-1]) if reports and is_for_merge else outcome)

    def _for_junit(self, outcome: Outcome, report: pytest.TestReport) -> Outcome:
        sections = report.sections if self._keeps_output else ()
        output = "\n".join(f"--- {title} ---\n{text}" for title, text in sections)
        properties = tuple(f"{name}={value}" for name, value in report.user_properties)
        return outcome.replace(properties=properties, output=output[-_LONGEST_DETAILS:])

    def note_stop(self) -> None:
        """Record a signal. What fails outside a case from now on has failed because of it."""
        self.is_stopped = True
        self.add(Stop())

    def close(self) -> None:
        """End the journal. As a clean-up, this runs even if a conftest has called sys.exit."""
        status = int(self._session.exitstatus or 0) if self._session else 0
        end = End(status=status, is_early=self.is_early)
        if isinstance(reason := sys.exc_info()[1], SystemExit):
            end = End(status=int(bool(reason.code)), is_early=True)
        if self.writer:
            with suppress(Error):  # with no end, it counts as cut short
                self.writer.close(end)

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self._session = session
        has_junit = session.config.pluginmanager.has_plugin("junitxml")
        self._keeps_output = has_junit and session.config.getini("junit_logging") != "no"

    def _select(self, node_ids: Iterable[str]) -> None:
        fresh = tuple(each for each in node_ids if each not in (self._selected or ()))
        if self.runs_cases and (fresh or self._selected is None):
            self._selected = (self._selected or set()).union(fresh)
            self.add(Selection(tests=fresh))

    @pytest.hookimpl(trylast=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._select(item.nodeid for item in session.items)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        self._select(ids)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not (report.passed or self.is_stopped):
            self.add(_outcome(report).replace(is_case=False))

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self.running[nodeid] = []
        self.add(Start(test=nodeid))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        shortfall = getattr(report, SHORTFALL, "")
        if left_out := getattr(report, LEFT_OUT, None):
            self.add(LeftOut(tests=(report.nodeid,), cause=left_out[0], reason=left_out[1]))
        elif shortfall and not Shortfall.decode(shortfall).is_optional:
            self.add(Underserved(tests=(report.nodeid,), reason=_HAD_ONE_DEVICE))
        reports = self.running.setdefault(report.nodeid, [])
        reports.append(report)
        if report.when in ("setup", "call"):
            # At once, since the teardown may hang.
            if report.failed and next(each for each in reports if each.failed) is report:
                self.add(outcome_of(reports).replace(is_final=False))
        elif not (self.in_suite and hasattr(report, "node")):
            self.is_early |= report.when != "teardown"  # xdist's word that a worker crashed
            self._finish(report.nodeid)

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        if self.in_suite:
            return
        if self.running.get(nodeid) == []:  # a hook has given its reports another name
            self.conclude(Outcome(test=nodeid, result=SKIPPED, message="it had no report"))
        self._finish(nodeid)

    def _finish(self, node_id: str) -> None:
        if not (reports := self.running.get(node_id)):
            return
        outcome = outcome_of(reports)
        # pytest-rerunfailures has an outcome of its own, for an attempt that does not count.
        decisive = [r for r in reports if r.when == "call" or not r.passed] or reports
        if decisive[-1].outcome not in (PASSED, FAILED, SKIPPED) and not outcome.has_failed:
            return
        outcome = outcome if self.in_suite else outcome.replace(ended=round(now(), 3))
        self.conclude(self.place(outcome, reports[-1]))

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self.is_early |= bool(self.running) or excinfo.errisinstance(pytest.exit.Exception)

    def pytest_internalerror(self) -> None:
        self.is_early |= bool(self.running)
