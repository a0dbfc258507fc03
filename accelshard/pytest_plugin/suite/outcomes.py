"""What workers report of cases. Each is passed on to pytest once, after its last try."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, cast

import pytest

from accelshard.base.errors import counted, some
from accelshard.pool.fit import Misfit
from accelshard.pytest_plugin.cases.keep_together import AWAITED
from accelshard.pytest_plugin.journaling import LEFT_OUT, SHORTFALL, believable, now, outcome_of
from accelshard.pytest_plugin.skipping import objection_to
from accelshard.pytest_plugin.suite.attempts import Attempts, Reports
from accelshard.pytest_plugin.suite.collection import node_id_of
from accelshard.pytest_plugin.suite.first_try import DEVICES, MEMORY, WANTS
from accelshard.pytest_plugin.suite.groups import Group, Role
from accelshard.pytest_plugin.suite.health import Health
from accelshard.pytest_plugin.suite.nodes import Node
from accelshard.pytest_plugin.suite.registry import Attempt, Registry, SuiteCase
from accelshard.pytest_plugin.suite.run import Run
from accelshard.pytest_plugin.suite.spans import Span
from accelshard.results.journal import Underserved
from accelshard.results.omissions import NeededMore
from accelshard.results.outcome import ERROR, FAILED, PASSED, SKIPPED, Outcome, arch_of
from accelshard.wrapper.results_entries import ON_THE_CPU

_FILES = "files"  # what a case wants that a worker which collected only some did not have
_MOST_NAMED = 5
_DIFFERED = "missing, or with other parameters, in a worker with fewer devices"


class Outcomes:
    def __init__(self, run: Run, registry: Registry, attempts: Attempts, health: Health) -> None:
        self.config = run.config  # pytest-rerunfailures reads it, as of one of xdist's schedulers
        self._run, self._hook = run, run.config.hook
        self._registry, self._attempts, self._health = registry, attempts, health
        self.missed: set[SuiteCase] = set()  # they were tried again without a held device
        self._not_passed: set[str] = set()
        self._unrepeatable: set[str] = set()  # they passed, but not when they were repeated
        # By what each wanted, and by whether it had skipped or was missing.
        self._needed_more: dict[tuple[str, bool], list[str]] = defaultdict(list)
        self._must_run_again = False
        self.awaiting_check = 0  # cases, which may yet have to run again

    def start(self, case: SuiteCase, location: Any) -> None:
        if case.is_confirmed and case.is_open and not case.has_started:
            case.has_started = True
            self._hook.pytest_runtest_logstart(nodeid=node_id_of(case.name), location=location)

    def complete(self, node: Node, case: SuiteCase, seconds: float, span: Span) -> None:
        reports, node.reports, node.is_short_of_memory = node.reports, [], False
        if not (reports and case.is_open):
            if not all(report.passed for report in reports):
                self._unrepeatable.add(case.name)
            reason = "its worker gave no report of it; look for a hook that drops or swaps cases"
            self.refuse(case, Misfit(cause=ERROR, reason=reason))
            return
        measures = _measures(node, seconds)
        wants = {getattr(report, WANTS) for report in reports if hasattr(report, WANTS)}
        if any(r.failed and r.when != "teardown" and not hasattr(r, WANTS) for r in reports):
            wants.clear()
        has_skipped = bool(wants or case.misfit)
        reports, figures = self._attempts.judge(node, case, reports, span, has_skipped)
        measures = measures.replace(**vars(figures))
        if not reports:  # --retry-oom has put it off
            self._record(node, case, measures.replace(result=FAILED, is_final=False))
            case.tied.remove(case)
            case.tied, case = [], next(iter(case.tied), case)
            self.settle(case)
            return
        node.has_run |= not wants
        attempt = Attempt(node, reports, max(wants, default=""), measures)
        self._health.was_used |= (can_check := self._health.can_check(node.lease))
        if can_check and not all(report.passed or case.misfit for report in reports):
            # The case that lost a device fails, and those that found it lost run again.
            if wants or node.may_be_victim or not any(report.failed for report in reports):
                self.awaiting_check += 1
                self._health.after_check(partial(self._accept_unless_lost, case, attempt))
                return
            self._health.after_check()
        case.attempt = attempt
        self.settle(case)

    def _accept_unless_lost(self, case: SuiteCase, attempt: Attempt) -> None:
        self.awaiting_check -= 1
        if case.is_open and self._health.has_lost(attempt.node.lease) and not case.has_met_loss:
            case.has_met_loss = True  # only once, in case it is what loses devices
            case.group.queues.add([case])
            self.repeat_what_is_needed([case])
        elif case.is_open:
            case.attempt = attempt
            self.settle(case)

    def repeat_what_is_needed(self, moving: Iterable[SuiteCase]) -> None:
        """Cases that go to another worker take along those that they depend on.

        Their first results stand. They run again only so that pytest-dependency sees them pass.
        """
        for tied in {id(case.tied): case.tied for case in moving if case.is_dependent}.values():
            queues = tied[0].group.queues
            for each in set(tied).difference(queues):
                if each.is_dependent and each.attempt and not each.attempt.wants:
                    self.conclude(each)
                is_of_no_use = each.name in self._not_passed or each.name in self._unrepeatable
                if each.is_dependent and not (each.is_open or is_of_no_use):
                    queues.add([each])

    def report_late(self, node: Node, report: pytest.TestReport) -> None:
        """Pass on the report of a fixture that was torn down only after its last case ended."""
        if node.is_excused:
            cause = outcome_of([report]).message
            self._run.say(f"warning: {node.name} then failed to tear down a fixture: {cause}")
        else:
            self._hook.pytest_runtest_logreport(report=report)
            if report.failed:
                self._run.journaling.conclude(outcome_of([report]))

    def interrupt(self, node: Node) -> None:
        """Keep the failure of a case that did not come to its end, for `close` to report."""
        if any(report.failed and not hasattr(report, WANTS) for report in node.reports):
            case = cast(SuiteCase, node.worker.queue.sent[0])
            case.attempt = Attempt(node, node.reports, "", _measures(node, 0))

    def lack(self, node: Node, case: SuiteCase) -> None:
        if not case.is_confirmed:
            self._registry.withdraw([case])
        elif case.is_open:
            case.attempt = Attempt(node, [], _FILES if node.is_partial else DEVICES)
            self.settle(case)

    def settle(self, case: SuiteCase) -> None:
        """Report a case, and those tied to it, unless one of them is to be tried again."""
        if not case.is_confirmed:
            return
        attempt = case.attempt
        if attempt and not attempt.wants and any(report.failed for report in attempt.reports):
            self.conclude(case)
        tied = case.tied or [case]
        if any(each.is_open and not each.attempt for each in reversed(tied)):
            return
        block = [each for each in tied if each.attempt]
        wants = {each.attempt.wants for each in block if each.attempt} - {""}
        is_whole = MEMORY in wants or (DEVICES in wants and self._registry.was_seen_whole)
        if _FILES in wants:
            for each in block:
                each.needs_all_files, each.attempt = True, None
            block[0].group.queues.add([*block])
        elif wants and (wider := self._run.groups.wider(block[0].group, is_whole)):
            for each in block:
                each.earlier, each.attempt = _with_teardown_of(each.earlier, each.attempt), None
            self._registry.queue(block, wider)
        else:
            for each in block:
                self.conclude(each)

    def conclude(self, case: SuiteCase) -> None:
        """Report its last attempt."""
        attempt = _with_teardown_of(case.earlier, case.attempt) if case.attempt else case.earlier
        assert attempt
        node, reports = attempt.node, attempt.reports
        if not reports and case in self.missed:
            self.refuse(case, Misfit(reason="it exists only with a device that another job holds"))
            return
        if not reports:
            errors = [r.longreprtext for r in node.collect_reports if r.failed]
            reason = (
                f"it was collected, but a worker with {node.worker.group.describe()} does not have "
                "it; give it an id and parameters that are the same, and in the same order, in "
                "every process"
            )
            self.refuse(case, Misfit(cause=ERROR, reason="\n".join([reason, *errors])))
            return
        for report in reports:
            self._check_dependency(report)
        outcome = outcome_of(reports)
        if case.attempt and case.earlier and case.earlier.wants and not _has_skipped(reports):
            key = case.earlier.wants, bool(case.earlier.reports)
            self._needed_more[key].append(node_id_of(case.name))
        self._report(case, reports)
        fields = {name: getattr(outcome, name) for name in ("result", "message", "details")}
        self._record(node, case, attempt.measures.replace(**fields))

    def _check_dependency(self, report: pytest.TestReport) -> None:
        awaited = self._registry.cases.get(getattr(report, AWAITED, ""))
        if awaited and not (awaited.misfit or awaited.name in self._not_passed):
            report.outcome = "failed"
            if awaited.name in self._unrepeatable:
                cause = "which passed, but not when it was repeated in a new worker"
                report.longrepr = f"accelshard: it depends on {awaited.name}, {cause}"
                return
            report.longrepr = (
                f"accelshard: it depends on {awaited.name}, which did not run in this worker; give "
                "both one need, and declare the dependency in a `dependency` marker"
            )

    def _report(self, case: SuiteCase, reports: Reports, is_last: bool = True) -> None:
        case.is_confirmed = True
        self.start(case, reports[0].location)
        for report in reports:
            if report.failed and hasattr(report, "node") and not case.misfit:
                _add_note(report, f"It ran on {self._run.describe(report.node.devices)}.")
            self._hook.pytest_runtest_logreport(report=report)
        if is_last:
            case.is_open, case.attempt, case.earlier, case.out_of_memory = False, None, None, None
            self._hook.pytest_runtest_logfinish(nodeid=report.nodeid, location=report.location)
            if not all(report.passed for report in reports):
                self._not_passed.add(case.name)

    def _record(self, node: Node, case: SuiteCase, outcome: Outcome) -> None:
        name, fingerprint = node_id_of(case.name), case.collected.fingerprint or ""
        outcome = outcome.replace(test=name, fingerprint=fingerprint, lease=node.name)
        if self._run.provenance and (lack := self._lack(node, case, outcome)):
            self._run.journaling.add(Underserved(tests=(name,), reason=lack))
        node.outcomes.append(outcome)
        self._run.journaling.conclude(outcome)

    def _lack(self, node: Node, case: SuiteCase, outcome: Outcome) -> str:
        if case in self.missed and outcome.result == SKIPPED:
            return "it skipped without a device that another job held"
        if node.devices:
            return ""
        settings = self._run.settings
        need, _ = case.collected.requirements.need(settings.rules.case_needs, settings.need())
        return ON_THE_CPU if need.count else ""

    def refuse(self, case: SuiteCase, misfit: Misfit) -> None:
        """Report a case that no worker can be sent."""
        if not case.is_open:
            return
        # A case that is in error was not left out: it has failed.
        left_out = {LEFT_OUT: (misfit.cause, misfit.reason), SHORTFALL: misfit.shortfall}
        extra = {} if misfit.cause == ERROR else left_out
        if objection := objection_to(misfit, self._run.settings.require_all):
            setup = _made_up(case, "failed", f"accelshard: {objection}", "setup", **extra)
        else:
            why = case.file, 1, f"Skipped: accelshard: {misfit.reason}"
            setup = _made_up(case, "skipped", why, "setup", **extra)
        self._report(case, [setup, _made_up(case, PASSED, None, "teardown")])
        self.settle(case)

    def crash(self, node: Node, text: str, may_rerun: bool = True) -> None:
        """Report a worker's running case as xdist does, unless it is to go to another."""
        queue = node.worker.queue
        case, reports, node.reports = cast(SuiteCase, queue.sent[0]), node.reports, []
        if node.may_be_victim and self._health.has_lost(node.lease):
            return
        if not case.is_open:  # it was only being repeated
            self._unrepeatable.add(queue.sent.popleft().name)
            self._run.fail(node.name, text)
            return
        details = text + node.post_mortem.text(reports)
        report = _made_up(case, "failed", details, "???", node=node.xdist_node)
        self._must_run_again = False
        if may_rerun:
            self._hook.pytest_handlecrashitem(crashitem=report.nodeid, report=report, sched=self)
        if is_final := not self._must_run_again:
            queue.sent.popleft()
        self._report(case, [*(r for r in reports if not hasattr(r, WANTS)), report], is_final)
        measures = _measures(node, time.monotonic() - queue.free_at)
        has_failed = any(each.failed for each in reports)
        measures = measures.replace(was_stopped=self._run.journaling.is_stopped and not has_failed)
        self._record(node, case, measures.replace(result=ERROR, message=text, is_final=is_final))
        self.settle(case)

    def mark_test_pending(self, _node_id: str) -> None:
        """A plugin calls this on a scheduler to have a crashed case run again."""
        self._must_run_again = True

    def abandon(self, group: Group, reason: str) -> None:
        afresh = defaultdict(list)
        for case in self._registry.take_queued(group):
            if case.earlier and self._health.problems:  # fewer devices may be enough for it
                afresh[case.earlier.node.worker.group.base].append(case)
                case.earlier = None
            elif case.is_confirmed:
                self.refuse(case, case.misfit or Misfit(cause=ERROR, reason=reason))
            else:
                self._registry.withdraw([case])
        for first_group, cases in afresh.items():
            self._registry.queue(cases, first_group)

    def close(self, was_stopped: bool) -> None:
        """Report what was held back when the run stopped, and account for the rest."""
        unrun = []
        for case in [case for case in self._registry.cases.values() if case.is_open]:
            if case.attempt and not case.attempt.wants:
                self.conclude(case)
            elif reports := case.out_of_memory:
                self._report(case, reports)
                self._run.journaling.conclude(outcome_of(reports))
            elif case.is_confirmed:
                unrun.append(case)
        if unrun and was_stopped:
            names = some(self._registry.names(unrun), _MOST_NAMED)
            self._run.say(f"{counted(len(unrun), 'case')} did not run: {names}")
        for case in () if was_stopped else unrun:
            self.refuse(case, Misfit(cause=ERROR, reason="no worker ran it"))

    def needed_more(self) -> Iterator[NeededMore]:
        for (wants, has_skipped), names in self._needed_more.items():
            why = f"skipped for lack of {wants}" if has_skipped else _DIFFERED
            reason = f"{why}, so ran one at a time with every device"
            yield NeededMore(tests=tuple(names), reason=reason)

    def remarks(self) -> Iterator[str]:
        for wants, setting in ((DEVICES, "gpus=N"), (MEMORY, 'memory="SIZE"')):
            lists = (its for (wanted, _), its in self._needed_more.items() if wanted == wants)
            if names := sorted(name for its in lists for name in its):
                yield (
                    f"{counted(len(names), 'case')} needed more {wants}, and so ran one at a time "
                    f"with every device: {some(names, 2)}. To run them side by side, write "
                    f"@pytest.mark.accelerator({setting}), or a [[need]] in accelshard.toml"
                )


def _measures(node: Node, seconds: float) -> Outcome:
    return Outcome(
        seconds=round(believable(seconds), 6),
        ended=round(now(), 3),
        arch=arch_of(node.devices),
        devices=tuple(device.title for device in node.devices),
        allocation=node.allocation,
        is_retry=node.worker.group.role is Role.OUT_OF_MEMORY,
    )


def _has_skipped(reports: Reports) -> bool:
    """Say whether a case skipped, whatever became of its teardown."""
    return outcome_of([r for r in reports if r.when != "teardown"] or reports).result == SKIPPED


def _add_note(report: pytest.TestReport, text: str) -> None:
    """Add a note to a failure's own text, since JUnit's schema gives a case no properties."""
    if add_section := getattr(report.longrepr, "addsection", None):
        add_section("accelshard", text)
    else:
        report.longrepr = f"{report.longrepr}\n{text}"


def _with_teardown_of(earlier: Attempt | None, later: Attempt | None) -> Attempt:
    """Keep an earlier try's failed teardown, which may be of a fixture that other cases used."""
    assert later
    last = earlier.reports[-1] if earlier and earlier.reports else None
    has_failed = last and last.failed and last.when == "teardown" and not hasattr(last, WANTS)
    if last and has_failed and later.reports and not later.reports[-1].failed:
        return later._replace(reports=[*later.reports[:-1], last])
    return later


def _made_up(case: SuiteCase, result: Any, why: Any, when: Any, **extra: Any) -> pytest.TestReport:
    _, owners_line, _, line, _ = case.collected.case.function
    node_id = node_id_of(case.name)
    title = node_id.partition("::")[2].replace("::", ".")
    location = case.collected.case.file, int(line or owners_line or 1) - 1, title
    return pytest.TestReport(node_id, location, {}, result, why, when, **extra)
