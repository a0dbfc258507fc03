"""Judging a case by its memory: --strict-memory may fail it, and --retry-oom put it off."""

from __future__ import annotations

import re
from typing import Any

import pytest

from accelshard.memory import advice, exhaustion
from accelshard.memory.exhaustion import Shortage
from accelshard.memory.judgement import deserves_retry
from accelshard.memory.messages import DEVICE, shortages_in
from accelshard.needs import Need
from accelshard.pool.held import HeldLease
from accelshard.pytest_plugin.cases.keep_together import is_only_for_xdist
from accelshard.pytest_plugin.suite.causes import Cause
from accelshard.pytest_plugin.suite.collection import node_id_of
from accelshard.pytest_plugin.suite.footprints import Footprint, Footprints
from accelshard.pytest_plugin.suite.nodes import Node, Nodes
from accelshard.pytest_plugin.suite.policy import Policy
from accelshard.pytest_plugin.suite.registry import SuiteCase
from accelshard.pytest_plugin.suite.run import Run
from accelshard.pytest_plugin.suite.self_check import output_of
from accelshard.pytest_plugin.suite.spans import Span
from accelshard.results.outcome import Outcome

_RETRIED = "accelshard_retried_oom"  # on a report, and as a property in JUnit files
_FIRST_SAID = "accelshard_first_attempt"  # a property too
_ONLY_SUBTESTS = re.compile(r"contains \d+ failed subtests?")  # as pytest says of their case
Reports = list[pytest.TestReport]


class Attempts:
    def __init__(self, run: Run, footprints: Footprints, nodes: Nodes, policy: Policy) -> None:
        self.has_put_off = False
        self._settings, self._groups, self._footprints = run.settings, run.groups, footprints
        self._nodes, self._policy = nodes, policy
        self._first_said: dict[SuiteCase, str] = {}
        self._of_fixtures: dict[tuple[str, str], Shortage | None] = {}  # by lease and fixture

    def judge(
        self, node: Node, case: SuiteCase, reports: Reports, span: Span, has_skipped: bool
    ) -> tuple[Reports, Outcome]:
        """Give the reports that count, or none if the case is to run again, and its figures."""
        if not (lease := node.lease):
            return reports, Outcome()
        found = self._footprints.measure(node_id_of(case.name), lease, span)
        if has_skipped:
            return reports, Outcome()
        shortage, first_attempt = self._shortage_in(reports, found, lease), case.out_of_memory
        # Replacing the worker forgives nothing, so for that a message is enough.
        is_suspect = found.may_have_met_leftovers and any(report.failed for report in reports)
        node.is_short_of_memory = bool(shortage) or (
            is_suspect and DEVICE in shortages_in(output_of(*reports))
        )
        judgement = self._footprints.judge(
            found, lease, self._strict_need(case), bool(first_attempt)
        )
        if judgement.is_over_stated:
            _fail(reports, f"accelshard: the case {judgement.note}")
        if first_attempt:
            reports = self._after_retry(case, first_attempt, reports)
        elif shortage:
            self._footprints.note_victim(found, lease, shortage)
            self._replace_hoarders_beside(node)
            may_pass = deserves_retry(lease, judgement, found.may_have_met_leftovers)
            if self._settings.retry_oom and may_pass and self._put_off(case, reports):
                self._first_said[case], reports = shortage.words, []
        figures = Outcome(peak=found.peak, cached=found.cached, is_measured=found.is_measured)
        if shortage:
            figures = figures.replace(shortage=shortage.words, room=shortage.room)
        return reports, figures

    def _shortage_in(self, reports: Reports, found: Footprint, lease: HeldLease) -> Shortage | None:
        """Give the evidence, if each of the case's failures was for lack of device memory."""
        shortages = []
        for report in reports:
            if not report.failed or _ONLY_SUBTESTS.fullmatch(str(report.longrepr)):
                continue
            if (cause := Cause.of(report)).is_assertion:
                shortage = exhaustion.of_assertion(cause.message)
            else:
                output = output_of(report, reports[-1])  # pytest-isolate gives it all to the last
                usage = self._footprints.usage(found, lease, cause.moment)
                shortage = exhaustion.of_error(cause.message, output, usage)
                if cause.fixture and report.when == "setup":  # only its first case has its output
                    key = lease.own.name, cause.fixture
                    shortage = self._of_fixtures.setdefault(key, shortage)
            shortages.append(shortage)
        return shortages[0] if shortages and all(shortages) else None

    def _strict_need(self, case: SuiteCase) -> Need | None:
        """Give the case's own, since its worker's may be that of a case which is tied to it."""
        settings = self._settings
        if not settings.strict_memory:
            return None
        need, _ = case.collected.requirements.need(settings.rules.case_needs, settings.need())
        return need if need.states_memory else None

    def _replace_hoarders_beside(self, victim: Node) -> None:
        """Retire the neighbours that exceed their shares: only a worker's end frees its cache."""
        for worker, node in self._nodes.live.items():
            is_beside = worker.is_ready and worker.shares.keys() & victim.worker.shares.keys()
            if (
                is_beside
                and node is not victim
                and node.lease
                and self._footprints.holds_more_than(worker.shares, node.lease)
            ):
                self._policy.retire(worker)

    def _put_off(self, case: SuiteCase, reports: Reports) -> bool:
        name = node_id_of(case.name)
        # Those that wait for it would be skipped, and the run would pass without them.
        if not all(map(is_only_for_xdist, case.collected.case.keep_together)):
            self._footprints.note(name, "was not retried, since other cases are tied to it")
            return False
        if not (group := self._groups.for_out_of_memory(case.group.base)):
            self._footprints.note(name, "was not retried, since the lease around the run is shared")
            return False
        self.has_put_off, case.out_of_memory, case.group = True, reports, group
        # A shared fixture that fails does so for all its cases, and they can share a worker too.
        case.block = Cause.of(reports[0]).fixture or case.name
        group.queues.add([case])
        return True

    def _after_retry(self, case: SuiteCase, first_attempt: Reports, reports: Reports) -> Reports:
        name, call, said = node_id_of(case.name), _call_in(reports), self._first_said[case]
        if any(report.failed for report in reports):
            self._footprints.note(name, "failed on its retry too, alone on its devices")
            return reports
        if not (call and call.passed):
            self._footprints.note(name, "did not run to its end on its retry")
            return first_attempt
        self._footprints.note(name, advice.first_said(said))
        self._footprints.note(name, advice.RETRIED)
        setattr(call, _RETRIED, True)
        ours = (_RETRIED, "true"), (_FIRST_SAID, said)
        for report in reports:
            report.user_properties = [*report.user_properties, *ours]
        return reports

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: Any) -> tuple[str, str, str] | None:
        is_retried = getattr(report, _RETRIED, False)
        return ("passed on retry", "R", "PASSED ON RETRY") if is_retried else None


def _call_in(reports: Reports) -> pytest.TestReport | None:
    """Give the report of the case's own call, which comes after those of its subtests."""
    return next((report for report in reversed(reports) if report.when == "call"), None)


def _fail(reports: Reports, text: str) -> None:
    if not any(report.failed for report in reports):
        report = _call_in(reports) or reports[0]
        report.outcome, report.longrepr = "failed", text
        vars(report).pop("wasxfail", None)
