"""In a worker: marking a skip that may not stand, and keeping that try from the other plugins."""

from __future__ import annotations

import re
from collections.abc import Generator
from contextlib import suppress
from typing import Any, NamedTuple

import pytest

from accelshard.pytest_plugin.skipping import is_left_out
from accelshard.pytest_plugin.suite.collection import XFAIL

WANTS = "accelshard_wants"  # on a report that may not stand: one of these two
DEVICES, MEMORY = "devices", "memory"
SPEAKS_OF_MEMORY = re.compile(r"(?i)memory|(\b|_)(mem|v?ram|oom|hbm)(\b|_)|\d ?[GM]i?B\b")


class Assignment(NamedTuple):
    """A case, as the main process sends it."""

    name: str
    path: str
    repeat: int
    misfit: str = ""  # encoded, if it is to be left out
    fingerprint: str | None = None
    may_differ: bool = False  # from that fingerprint, unless a sibling has it
    may_want: tuple[str, ...] = ()  # what another try could give it
    skips: tuple[str, ...] = ()  # those that it is known to have with every device too
    is_fresh: bool = False  # it must be its worker's only case
    tie: str = ""  # names the cases that move together
    requirements: tuple[Any, ...] = ()  # as an earlier run saw them, if this one has yet to


class FirstTry:
    def __init__(self, config: pytest.Config) -> None:
        self._plugins: Any = config.pluginmanager
        self.moving: dict[str, str] = {}  # by tie, what one of its cases has wanted
        self.begin(Assignment("", "", 0))

    def begin(self, assignment: Assignment) -> None:
        self.assignment, self._wants = assignment, ""
        self._setup: list[pytest.TestReport] = []  # of which the plugins have yet to hear
        self._has_ended_shared_fixture = False

    def to_show(self, report: pytest.TestReport) -> list[pytest.TestReport]:
        """Give the reports that the worker's other plugins may see, now that this one is logged."""
        self._wants = getattr(report, WANTS, self._wants)  # it may come from a forked child
        if hasattr(report, WANTS) or (self._wants and report.passed):
            return []
        shown, self._setup = [*self._setup, report], []
        if report.when == "setup" and report.passed:  # the call may yet skip
            shown, self._setup = [], shown
        return shown

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, Any, None]:
        report, assignment = (yield).get_result(), self.assignment
        wants = ""
        if call.when == "teardown":
            # A shared fixture's failure may be about another case.
            wants = self._wants if report.failed and not self._has_ended_shared_fixture else ""
        elif (reason := _skip_in(report, call)) is not None and not is_left_out(item):
            if SPEAKS_OF_MEMORY.search(reason):
                wants = MEMORY
            elif reason not in assignment.skips:
                wants = DEVICES
        elif report.failed and assignment.tie:  # perhaps for want of a case that skipped before it
            wants = self.moving.get(assignment.tie, "")
        if wants in assignment.may_want:
            self._wants = self.moving[assignment.tie] = wants
            setattr(report, WANTS, wants)

    def pytest_fixture_post_finalizer(self, fixturedef: Any) -> None:
        self._has_ended_shared_fixture |= fixturedef.scope != "function"

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        # Allure writes a result of its own in each worker, whatever reports it was shown.
        if self._wants:
            with suppress(AttributeError):
                self._plugins.get_plugin("allure_listener")._cache.pop(nodeid)


def _skip_in(report: pytest.TestReport, call: pytest.CallInfo[None]) -> str | None:
    """Give the reason of a skip. The exception comes first, since a hook may make it a failure."""
    error = call.excinfo.value if call.excinfo else None
    if isinstance(error, (pytest.skip.Exception, pytest.xfail.Exception)):
        return str(error.msg)
    if report.skipped and not hasattr(report, "wasxfail"):
        return str(report.longrepr[2] if type(report.longrepr) is tuple else report.longrepr)
    return XFAIL if report.skipped else None
