"""A case's reports, judged by its memory: --strict-memory may fail it, and --retry-oom put it off.

Under either option a case's reports are held back until it has ended.
"""

from __future__ import annotations

import re
from typing import Any

import pytest

from accelshard.memory import advice
from accelshard.memory.exhaustion import says_out_of_memory
from accelshard.memory.judgement import deserves_retry
from accelshard.needs import Need
from accelshard.pytest_plugin.cases.keep_together import is_only_for_xdist
from accelshard.pytest_plugin.cases.requirements import Requirements
from accelshard.pytest_plugin.suite.brief import Brief
from accelshard.pytest_plugin.suite.crews import Role, Worker
from accelshard.pytest_plugin.suite.footprints import Footprint, Footprints
from accelshard.pytest_plugin.suite.piles import Card
from accelshard.pytest_plugin.suite.spans import SPAN, Span
from accelshard.pytest_plugin.suite.survey import node_id_of

_RETRIED = "accelshard_retried_oom"  # on a report, and as a property in JUnit files
_ONLY_SUBTESTS = re.compile(r"contains \d+ failed subtests?")  # as pytest says of their case
Reports = list[pytest.TestReport]


class Attempts:
    def __init__(self, brief: Brief, footprints: Footprints) -> None:
        self.holds_back = brief.settings.retry_oom or brief.settings.strict_memory
        self.put_off: dict[str, Reports] = {}  # the first attempts, by case
        self._settings, self._crews, self._footprints = brief.settings, brief.crews, footprints

    def judge(
        self, worker: Worker, card: Card, traits: Requirements, reports: Reports
    ) -> tuple[Reports, Footprint | None]:
        """Give the reports that count, or none if the case is to run again."""
        first_attempt = self.put_off.pop(card.case.name, None)
        if not (lease := worker.lease):
            return first_attempt or reports, None
        found = self._footprints.measure(node_id_of(card.case.name), lease, _span_of(reports))
        is_victim = lease.is_shared and not first_attempt and _ran_out_of_memory(reports)
        is_retry = worker.crew.role is Role.RETRIES
        judgement = self._footprints.judge(found, lease, self._strict_need(traits), is_retry)
        if judgement.is_over_stated:
            _fail(reports, f"accelshard: the case {judgement.note}")
        if first_attempt:
            reports = self._after_retry(worker, found, first_attempt, reports)
        elif is_victim:
            self._footprints.note_victim(found, lease)
            self._replace_hoarders_beside(worker)
            retries = self._settings.retry_oom and deserves_retry(is_victim, lease, judgement)
            if retries and self._put_off(worker, card, reports):
                reports = []
        if worker.crew.role is Role.GUESSES and found.left > 0:
            own_shares = worker.crew.need.shares(lease.devices)
            if self._footprints.holds_more_than(own_shares, lease):
                worker.retire()  # its cache would hide the next case's needs again
        return reports, found

    def _strict_need(self, traits: Requirements) -> Need | None:
        """The case's own, since its worker's may be that of a case which is tied to it."""
        need = (
            traits.need(self._settings.rules.case_needs, self._settings.need())[0]
            if self._settings.strict_memory
            else None
        )
        return need if need and need.states_memory else None

    def _replace_hoarders_beside(self, victim: Worker) -> None:
        """What a worker has cached is freed only by its end, and would fail case after case."""
        for worker in self._crews.workers:
            is_beside = worker.hand and worker.shares.keys() & victim.shares.keys()
            lease = worker.lease
            if is_beside and lease and self._footprints.holds_more_than(worker.shares, lease):
                worker.retire()

    def _put_off(self, worker: Worker, card: Card, reports: Reports) -> bool:
        case = node_id_of(card.case.name)
        # Those that wait for it would be skipped, and the run would pass without them.
        if not all(map(is_only_for_xdist, card.case.keep_together)):
            self._footprints.note(case, "was not retried, since other cases are tied to it")
            return False
        if not (crew := self._crews.for_retries(worker.crew.base)):
            self._footprints.note(case, "was not retried, since the lease around the run is shared")
            return False
        self.put_off[card.case.name] = reports
        # A shared fixture that fails does so for all its cases, and they can share a worker too.
        crew.piles.add_apart(card, joins_file=reports[0].failed)
        return True

    def _after_retry(
        self, worker: Worker, found: Footprint, first_attempt: Reports, reports: Reports
    ) -> Reports:
        call = _call_in(reports)
        if any(report.failed for report in reports):
            self._footprints.note(found.case, "failed on its retry too, alone on its devices")
            return reports
        if not (call and call.passed and worker.crew.role is Role.RETRIES):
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
    return bool(failures) and all(says_out_of_memory(_words_of(each)) for each in failures)


def _words_of(failure: pytest.TestReport) -> str:
    """Its exceptions and its output. The source code in a traceback may only mention a message."""
    chain = getattr(failure.longrepr, "chain", None) or ()
    messages = [crash.message for _, crash, _ in chain if crash] or [failure.longreprtext]
    return "\n".join([*messages, *(text for _, text in failure.sections)])


def _fail(reports: Reports, text: str) -> None:
    if not any(report.failed for report in reports):
        report = _call_in(reports) or reports[0]
        report.outcome, report.longrepr = "failed", text
        vars(report).pop("wasxfail", None)
