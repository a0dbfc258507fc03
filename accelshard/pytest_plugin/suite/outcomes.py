"""What workers report: passed on to pytest, checked, and entered against the roll."""

from __future__ import annotations

import time
from collections import defaultdict
from typing import Any

import pytest

from accelshard.base.errors import counted
from accelshard.pool.fit import HARDWARE, Misfit
from accelshard.pytest_plugin.cases.keep_together import AWAITED
from accelshard.pytest_plugin.journaling import Journaling, believable, now, outcome_of
from accelshard.pytest_plugin.suite.attempts import Attempts
from accelshard.pytest_plugin.suite.crews import Role, Worker
from accelshard.pytest_plugin.suite.reports import Reports
from accelshard.pytest_plugin.suite.roll import Roll
from accelshard.pytest_plugin.suite.survey import Survey, node_id_of
from accelshard.results.journal import LeftOut
from accelshard.results.outcome import ERROR, FAILED, Outcome, arch_of

_MOST_NAMED = 5


class Outcomes:
    def __init__(
        self,
        config: pytest.Config,
        roll: Roll,
        reports: Reports,
        attempts: Attempts,
        journal: Journaling,
    ) -> None:
        self.config = config  # pytest-rerunfailures reads it, as of one of xdist's schedulers
        self._journal = journal
        self._roll, self._reports, self._attempts = roll, reports, attempts
        self._running: dict[Worker, list[pytest.TestReport]] = {}  # the reports of its case
        self._collecting: dict[Worker, list[pytest.CollectReport]] = defaultdict(list)
        self._skipped_collectors: dict[str, pytest.CollectReport] = {}
        self._pairings: dict[tuple[str, str], str] = {}  # by function and its parameters
        self._with_needs: set[str] = set()  # of the skipped collectors
        self._must_run_again = False

    def collector(self, worker: Worker, report: pytest.CollectReport) -> None:
        self._collecting[worker].append(report)

    def collection(self, worker: Worker, survey: Survey | None) -> None:
        self._with_needs.update(survey.skipped_with_needs if survey else ())
        for report in self._collecting.pop(worker, ()):
            if report.skipped:  # a worker with other devices may yet collect it
                self._skipped_collectors.setdefault(report.nodeid, report)
            elif not self._is_excused(worker, report.nodeid):
                self._reports.collected(report)

    def _is_excused(self, worker: Worker, collector: str) -> bool:
        """A worker on the CPU need not be able to import the files that others run."""
        return (
            not worker.lease
            and self._roll.scouts not in (None, worker.crew)
            and not self._roll.has_cases_for(worker.crew, collector)
        )

    def report(self, worker: Worker, report: Any) -> None:
        report.node = worker.node.xdists
        awaited = getattr(report, AWAITED, None)
        if awaited and awaited not in self._roll.refused:
            report.outcome = "failed"
            report.longrepr = (
                f"accelshard: it depends on {awaited}, which did not run in this worker; give both "
                "one need, and declare the dependency in a `dependency` marker"
            )
        sent = worker.hand.sent if worker.hand else ()
        if is_its_case := sent and report.nodeid == node_id_of(sent[0].case.name):
            self._running.setdefault(worker, []).append(report)
        if not (is_its_case and self._attempts.holds_back):
            self.config.hook.pytest_runtest_logreport(report=report)

    def finish(self, worker: Worker, details: dict[str, Any]) -> None:
        if not (worker in self._running and self._attempts.holds_back):
            self.config.hook.pytest_runtest_logfinish(**details)

    def let_through(self, worker: Worker) -> None:
        """Whatever was held back of a case that did not come to its end."""
        self._release(self._running.pop(worker, []))

    def _release(self, reports: list[pytest.TestReport]) -> None:
        if reports and self._attempts.holds_back:
            hook, last = self.config.hook, reports[-1]
            for report in reports:
                hook.pytest_runtest_logreport(report=report)
            hook.pytest_runtest_logfinish(nodeid=last.nodeid, location=last.location)

    def completion(self, worker: Worker, seconds: float) -> None:
        assert worker.hand
        seconds = believable(seconds)
        card = worker.crew.piles.finish(worker.hand, seconds, time.monotonic())
        case = card.case
        if not (reports := self._running.pop(worker, None)):
            reason = "its worker gave no report of it; look for a hook that drops or swaps cases"
            self._roll.refuse(case, Misfit(cause=ERROR, reason=reason))
            return
        traits = self._roll.listed[case.name].traits
        reports, footprint = self._attempts.judge(worker, card, traits, reports)
        put_off = Outcome(test=node_id_of(case.name), result=FAILED, is_final=False)
        outcome = outcome_of(reports) if reports else put_off
        if footprint:
            outcome = outcome.replace(
                peak=footprint.peak, cached=footprint.cached, is_measured=footprint.is_measured
            )
        worker.has_failed |= outcome.has_failed
        if reports:
            self._conclude(case.name, reports)
        self._record(worker, outcome, seconds)

    def _record(self, worker: Worker, outcome: Outcome, seconds: float) -> None:
        outcome = outcome.replace(
            seconds=round(seconds, 6),
            ended=round(now(), 3),
            arch=arch_of(worker.devices),
            allocation=worker.allocation,
            is_retry=worker.crew.role is Role.RETRIES,
        )
        worker.outcomes.append(outcome)
        self._journal.conclude(outcome)

    def _conclude(self, name: str, reports: list[pytest.TestReport]) -> None:
        self._release(reports)
        self._roll.open.remove(name)
        if any(report.failed for report in reports):
            self._roll.note_failure(name)

    def compare_parameters(self, digests: dict[str, list[str]]) -> None:
        for function, (values, pairing) in digests.items():
            if self._pairings.setdefault((function, values), pairing) != pairing:
                self._reports.trouble(
                    function,
                    "workers have its parameters in different orders, so some ran twice and others "
                    "never; sort them, or give them ids",
                )

    def crash(self, worker: Worker, how: str) -> None:
        assert worker.hand
        case = worker.hand.sent[0].case
        text = f"worker {worker.node.name!r} crashed while running {node_id_of(case.name)!r}: {how}"
        seconds = time.monotonic() - worker.hand.since
        self._must_run_again = False
        self._reports.crash(case, worker.node.xdists, text, self)
        outcome = Outcome(test=node_id_of(case.name), result=ERROR, message=text)
        self._record(worker, outcome.replace(is_final=not self._must_run_again), seconds)
        if not self._must_run_again:
            worker.hand.sent.popleft()
            self._roll.open.remove(case.name)
            self._roll.note_failure(case.name)

    def mark_test_pending(self, _node_id: str) -> None:
        """What a plugin calls on a scheduler to have a crashed case run again."""
        self._must_run_again = True

    def close_collectors(self, require_all: bool) -> None:
        """Report those that every worker skipped."""
        skipped = [c for c in self._skipped_collectors if c not in self._roll.collectors]
        for collector in skipped:
            report = self._skipped_collectors[collector]
            if require_all and collector in self._with_needs:
                text = f"it skips cases with needs, and --require-all is set: {report.longreprtext}"
                self._reports.trouble(collector, text)
            else:
                self._reports.collected(report)
        if left_out := tuple(sorted(self._with_needs.intersection(skipped))):
            reason = "it skips itself even with every device, and has cases that state needs"
            self._journal.add(LeftOut(tests=left_out, cause=HARDWARE, reason=reason))

    def close_cases(self, was_stopped: bool) -> None:
        for name, first_attempt in self._attempts.put_off.items():
            if name in self._roll.open:  # the run stopped before its retry
                self._conclude(name, first_attempt)
                self._journal.conclude(outcome_of(first_attempt))
        unrun = [each.case for name, each in self._roll.listed.items() if name in self._roll.open]
        if unrun and was_stopped:
            names = [node_id_of(case.name) for case in unrun[:_MOST_NAMED]]
            more = ", ..." if len(unrun) > _MOST_NAMED else ""
            self._reports.say(
                f"{counted(len(unrun), 'case')} did not run: {', '.join(names)}{more}"
            )
        elif unrun:
            for case in unrun:
                self._roll.refuse(case, Misfit(cause=ERROR, reason="no worker ran it"))
