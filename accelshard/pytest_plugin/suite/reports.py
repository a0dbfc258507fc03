"""Reports that no worker made, given to pytest so that they are in its summary and its files."""

from __future__ import annotations

from typing import Any

import pytest

from accelshard.pool.fit import Misfit
from accelshard.pytest_plugin.journaling import LEFT_OUT
from accelshard.pytest_plugin.reporting import say_in
from accelshard.pytest_plugin.skipping import objection_to
from accelshard.pytest_plugin.suite.survey import node_id_of
from accelshard.results.outcome import ERROR
from accelshard.shards.split import Case


class Reports:
    def __init__(self, config: pytest.Config) -> None:
        self._config, self._hook = config, config.hook
        self._collectors_reported: set[str] = set()
        self._warnings: set[str] = set()

    def say(self, text: str) -> None:
        say_in(self._config, text)

    def warn(self, text: str) -> None:
        if text not in self._warnings:
            self._warnings.add(text)
            self.say(f"warning: {text}")

    def refuse(self, case: Case, misfit: Misfit, require_all: bool) -> None:
        # A case that is in error was not left out: it has failed.
        extra = {} if misfit.cause == ERROR else {LEFT_OUT: (misfit.cause, misfit.reason)}
        if objection := objection_to(misfit, require_all):
            self._unrun(_report(case, "failed", f"accelshard: {objection}", "setup", **extra), case)
        else:
            place = str(self._config.rootpath / case.file), _line(case)
            details = *place, f"Skipped: accelshard: {misfit.reason}"
            self._unrun(_report(case, "skipped", details, "setup", **extra), case)

    def crash(self, case: Case, node: Any, text: str, scheduler: object) -> None:
        """As xdist reports one, so that a plugin can ask `scheduler` to run the case again."""
        report = _report(case, "failed", text, "???", node=node)
        self._hook.pytest_handlecrashitem(crashitem=report.nodeid, report=report, sched=scheduler)
        self._hook.pytest_runtest_logreport(report=report)

    def trouble(self, subject: str, text: str) -> None:
        """An error that belongs to no case."""
        self.collected(pytest.CollectReport(subject, "failed", f"accelshard: {text}", []))

    def collected(self, report: pytest.CollectReport) -> None:
        if report.nodeid not in self._collectors_reported:
            self._collectors_reported.add(report.nodeid)
            self._hook.pytest_collectreport(report=report)

    def _unrun(self, setup: pytest.TestReport, case: Case) -> None:
        self._hook.pytest_runtest_logstart(nodeid=setup.nodeid, location=setup.location)
        self._hook.pytest_runtest_logreport(report=setup)
        self._hook.pytest_runtest_logreport(report=_report(case, "passed", None, "teardown"))
        self._hook.pytest_runtest_logfinish(nodeid=setup.nodeid, location=setup.location)


def _line(case: Case) -> int:
    _, owners_line, _, line, _ = case.function
    return int(line or owners_line or 1)


def _report(case: Case, outcome: Any, details: Any, when: Any, **extra: Any) -> pytest.TestReport:
    node_id = node_id_of(case.name)
    location = case.file, _line(case) - 1, node_id.partition("::")[2].replace("::", ".")
    return pytest.TestReport(node_id, location, {}, outcome, details, when, **extra)
