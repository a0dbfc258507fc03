"""Judging a case by its memory: --strict-memory may fail it, and --retry-oom put it off."""

from __future__ import annotations

import re
from typing import Any

import pytest

from accelshard.memory import advice
from accelshard.memory.exhaustion import says_out_of_memory
from accelshard.memory.judgement import deserves_retry
from accelshard.needs import Need
from accelshard.pytest_plugin.cases.keep_together import is_only_for_xdist
from accelshard.pytest_plugin.suite.collection import node_id_of
from accelshard.pytest_plugin.suite.footprints import Footprint, Footprints
from accelshard.pytest_plugin.suite.groups import Role
from accelshard.pytest_plugin.suite.nodes import Node, Nodes
from accelshard.pytest_plugin.suite.policy import Policy
from accelshard.pytest_plugin.suite.registry import SuiteCase
from accelshard.pytest_plugin.suite.run import Run
from accelshard.pytest_plugin.suite.self_check import words_of
from accelshard.pytest_plugin.suite.spans import SPAN, Span

_RETRIED = "accelshard_retried_oom"  # on a report, and as a property in JUnit files
_ONLY_SUBTESTS = re.compile(r"contains \d+ failed subtests?")  # as pytest says of their case
Reports = list[pytest.TestReport]


class Attempts:
    def __init__(self, run: Run, footprints: Footprints, nodes: Nodes, policy: Policy) -> None:
        self.has_put_off = False
        self._settings, self._groups, self._footprints = run.settings, run.groups, footprints
        self._nodes, self._policy = nodes, policy

    def judge(
        self, node: Node, case: SuiteCase, reports: Reports, has_skipped: bool
    ) -> tuple[Reports, Footprint | None]:
        """Give the reports that count, or none if the case is to run again."""
        if not (lease := node.lease):
            return reports, None
        found = self._footprints.measure(node_id_of(case.name), lease, _span_of(reports))
        if has_skipped:
            return reports, None
        group, first_attempt = node.worker.group, case.out_of_memory
        is_victim = lease.is_shared and not first_attempt and _ran_out_of_memory(reports)
        judgement = self._footprints.judge(
            found, lease, self._strict_need(case), bool(first_attempt)
        )
        if judgement.is_over_stated:
            _fail(reports, f"accelshard: the case {judgement.note}")
        if first_attempt:
            reports = self._after_retry(found, first_attempt, reports)
        elif is_victim:
            self._footprints.note_victim(found, lease)
            self._replace_hoarders_beside(node)
            retries = self._settings.retry_oom and deserves_retry(is_victim, lease, judgement)
            if retries and self._put_off(case, reports):
                reports = []
        has_cached = group.role is Role.GUESSES and found.left > 0
        if has_cached and self._footprints.holds_more_than(group.need.shares(lease.devices), lease):
            self._policy.retire(node.worker)  # its cache would hide the next case's needs again
        return reports, found

    def _strict_need(self, case: SuiteCase) -> Need | None:
        """Give the case's own, since its worker's may be that of a case which is tied to it."""
        settings = self._settings
        if not settings.strict_memory:
            return None
        need, _ = case.collected.requirements.need(settings.rules.case_needs, settings.need())
        return need if need.states_memory else None

    def _replace_hoarders_beside(self, victim: Node) -> None:
        """What a worker has cached is freed only by its end, and would fail case after case."""
        for worker, node in self._nodes.live.items():
            is_beside = worker.is_ready and worker.shares.keys() & victim.worker.shares.keys()
            if (
                is_beside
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
        case.block = case.file if reports[0].failed else case.name
        group.queues.add([case])
        return True

    def _after_retry(self, found: Footprint, first_attempt: Reports, reports: Reports) -> Reports:
        call = _call_in(reports)
        if any(report.failed for report in reports):
            self._footprints.note(found.case, "failed on its retry too, alone on its devices")
            return reports
        if not (call and call.passed):
            self._footprints.note(found.case, "did not run to its end on its retry")
            return first_attempt
        self._footprints.note(found.case, advice.RETRIED)
        setattr(call, _RETRIED, True)
        for report in reports:
            report.user_properties = [*report.user_properties, (_RETRIED, "true")]
        return reports

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: Any) -> tuple[str, str, str] | None:
        is_retried = getattr(report, _RETRIED, False)
        return ("passed on retry", "R", "PASSED ON RETRY") if is_retried else None


def _span_of(reports: Reports) -> Span:
    """A plugin may run a case several times over."""
    spans = [Span(*getattr(report, SPAN)) for report in reports if hasattr(report, SPAN)]
    return spans[0]._replace(end=spans[-1].end) if spans else Span(0, 0, False, [])


def _call_in(reports: Reports) -> pytest.TestReport | None:
    """The case's own comes after those of its subtests."""
    return next((report for report in reversed(reports) if report.when == "call"), None)


def _ran_out_of_memory(reports: Reports) -> bool:
    failures = [r for r in reports if r.failed and not _ONLY_SUBTESTS.fullmatch(str(r.longrepr))]
    return bool(failures) and all(says_out_of_memory(words_of(each)) for each in failures)


def _fail(reports: Reports, text: str) -> None:
    if not any(report.failed for report in reports):
        report = _call_in(reports) or reports[0]
        report.outcome, report.longrepr = "failed", text
        vars(report).pop("wasxfail", None)
