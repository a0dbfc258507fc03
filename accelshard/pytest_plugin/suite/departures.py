"""What the end of a worker means: for its case, for its crew and for the run."""

from __future__ import annotations

from typing import Any

import pytest

from accelshard.base.errors import counted, outcome
from accelshard.pytest_plugin.suite.crews import Worker
from accelshard.pytest_plugin.suite.outcomes import Outcomes
from accelshard.pytest_plugin.suite.reports import Reports
from accelshard.pytest_plugin.suite.roll import Roll
from accelshard.pytest_plugin.suite.survey import PARAMETERS
from accelshard.pytest_plugin.worker_exit import fault_in

_MOST_FALSE_STARTS = 3


class Departures:
    def __init__(
        self, session: pytest.Session, roll: Roll, outcomes: Outcomes, reports: Reports
    ) -> None:
        self._session, self._roll, self._outcomes, self._reports = session, roll, outcomes, reports
        self._hook = session.config.hook
        self._crashes = 0

    def finished(self, worker: Worker) -> BaseException | None:
        """Its pytest has come to an end. Gives what to end the run with, if that is an error."""
        self._hook.pytest_testnodedown(node=worker.node.xdists, error=None)
        session, name = self._session, worker.node.name
        output: dict[str, Any] = worker.node.xdists.workeroutput
        self._outcomes.compare_parameters(output.get(PARAMETERS, {}))
        status = output["exitstatus"]
        if status == pytest.ExitCode.USAGE_ERROR:
            unsaid = [f"{name} refused the arguments; add --collect-only to see why"]
            devices = f"accelshard: {name} collected with {worker.crew.describe()}; see --gpus"
            return pytest.UsageError(*output.get("usage_error", unsaid), devices)
        if status == pytest.ExitCode.INTERNAL_ERROR:
            return pytest.exit.Exception(f"{name} ended with status {status}", status)
        if reason := output.get("shouldfail"):
            session.shouldfail = session.shouldfail or reason
        elif (reason := output.get("shouldstop")) or status == pytest.ExitCode.INTERRUPTED:
            session.shouldstop = reason or f"{name} was interrupted"
        return None

    def gone(self, worker: Worker, status: int | None, is_stopping: bool) -> None:
        """Its process has ended, and so have those that it leaked."""
        node, crew, hand = worker.node, worker.crew, worker.hand
        has_finished = hasattr(node.xdists, "workeroutput")
        how = "pytest.exit or an interrupt" if has_finished else _death(status, worker.error)
        if node.xdists and not has_finished:
            self._hook.pytest_testnodedown(node=node.xdists, error=how)
        self._outcomes.collection(worker, None)
        self._outcomes.let_through(worker)

        has_crashed = worker.is_in_case or not has_finished
        has_run = bool(hand and hand.has_run)
        fault = fault_in(node.exit_file, None if node.was_killed else status, has_run)
        is_false_start = not hand or (not has_run and bool(hand.sent))
        if has_crashed and hand and hand.sent:
            self._outcomes.crash(worker, how)
            is_false_start = False
        elif has_crashed or (is_false_start and not is_stopping):
            when = "after its last case" if has_run else "before any case"
            self._reports.trouble(node.name, f"a worker on {crew.describe()} ended {when}: {how}")
        elif fault:
            self._reports.trouble(node.name, f"a worker failed as it was ending: {fault}")
        if hand:
            crew.piles.unseat(hand)
            for case, refusal in self._roll.move_out_of(crew):  # of what it was sent
                self._roll.refuse(case, refusal)
        worker.leave(has_failed=worker.has_failed or has_crashed or bool(fault))

        crew.false_starts = crew.false_starts + 1 if is_false_start else 0
        if crew.false_starts >= _MOST_FALSE_STARTS and not crew.workers:
            self._roll.abandon(crew, f"no worker could start on {crew.describe()}")
        if has_crashed:
            self._crashes += 1
        self._mind_crash_limit()

    def _mind_crash_limit(self) -> None:
        limit = self._session.config.option.maxworkerrestart
        if limit is not None and self._crashes > int(limit):
            crashed = counted(self._crashes, "worker")
            self._session.shouldfail = f"{crashed} crashed, and --max-worker-restart is {limit}"


def _death(status: int | None, error: str) -> str:
    """xdist's error is the traceback, if Python lived to send one."""
    if status is None or "\n" in error:
        return error
    return outcome(status) if status else "exit 0"
