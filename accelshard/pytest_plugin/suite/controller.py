"""pytest's main loop under `accelshard pytest`: it hears workers out, and keeps them staffed."""

from __future__ import annotations

import os
import sys
import time
from pathlib import Path
from queue import Empty

import pytest

from accelshard.base.errors import Error
from accelshard.pool.capacity import cores
from accelshard.pool.fit import Misfit
from accelshard.pool.held import HeldLease
from accelshard.pytest_driver.suite_settings import Capacity
from accelshard.pytest_plugin import QUESTIONS
from accelshard.pytest_plugin.reporting import reported
from accelshard.pytest_plugin.suite import survey
from accelshard.pytest_plugin.suite.attempts import Attempts
from accelshard.pytest_plugin.suite.brief import Brief
from accelshard.pytest_plugin.suite.crews import Crew, Worker
from accelshard.pytest_plugin.suite.departures import Departures
from accelshard.pytest_plugin.suite.footprints import Footprints
from accelshard.pytest_plugin.suite.nodes import Event, Node, Nodes
from accelshard.pytest_plugin.suite.outcomes import Outcomes
from accelshard.pytest_plugin.suite.reports import Reports
from accelshard.pytest_plugin.suite.roll import Roll
from accelshard.pytest_plugin.suite.staffing import Staffing
from accelshard.results.estimates import Estimates
from accelshard.shards.split import Case
from accelshard.wrapper.environment import rival_of_torch_cap

_REVIEW_SECONDS, _SCOUTING_REVIEW_SECONDS = 0.25, 0.05


class Controller:
    def __init__(self, config: pytest.Config, brief: Brief) -> None:
        self._config, self._brief, self._crews = config, brief, brief.crews
        self._nodes = Nodes(config, Path(brief.order.folder))
        self._footprints = Footprints(brief)
        self._attempts = Attempts(brief, self._footprints)
        for plugin in (self._nodes, self._footprints, self._attempts):
            config.pluginmanager.register(plugin)
        self._reports = Reports(config)
        self._staffing = Staffing(brief.pool, brief.crews, brief.cap.number, self)
        self._workers: dict[Node, Worker] = {}
        self._needs_in_use: set[int] = set()
        self._cores = cores(brief.settings.pool.sysroot)
        self._startup_seconds = 0.0
        self._review_due = 0.0
        self._stop: BaseException | None = None  # raised once the workers have gone

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        self._session = session
        brief = self._brief
        with reported():
            self._roll = Roll(self._config, brief.settings, brief.runner, self._crews, self._refuse)
        self._outcomes = Outcomes(
            self._config, self._roll, self._reports, self._attempts, brief.journaling
        )
        self._departures = Departures(session, self._roll, self._outcomes, self._reports)
        try:
            if names := brief.variables_set_here():
                self._reports.warn(
                    f"workers inherit {', '.join(names)} from pytest's main process, which sees no "
                    "device; set what depends on the devices only in workers"
                )
            if brief.settings.strict_memory and (warning := rival_of_torch_cap(dict(os.environ))):
                self._reports.warn(warning)
            self._review()
            self._roll.estimates = Estimates.load(Path(brief.order.estimates))
            while self._workers or (not self._stop and any(map(self._wanted, self._crews.all))):
                self._step()
        finally:
            self._staffing.leave_queues()
            self._see_workers_out()
            self._footprints.close()
        self._close()
        return True

    def _step(self) -> None:
        if event := self._next_event():
            try:
                self._handle(event)
            except Error as error:
                self._give_up(error)
        if self._session.shouldfail:
            self._stop_with(self._session.Failed(self._session.shouldfail))
        elif self._session.shouldstop:
            self._stop_with(self._session.Interrupted(self._session.shouldstop))
        if time.monotonic() >= self._review_due:
            self._review()

    def _next_event(self) -> Event | None:
        try:
            return self._nodes.events.get(timeout=max(0, self._review_due - time.monotonic()))
        except Empty:
            return None

    def _review(self) -> None:
        self._tend_workers()
        if not self._stop:
            try:
                self._staffing.review(self._wanted)
            except Error as error:
                self._give_up(error)
        if self._workers and not self._roll.first:
            self._review_due = time.monotonic() + _SCOUTING_REVIEW_SECONDS

    def _tend_workers(self) -> None:
        self._review_due = time.monotonic() + _REVIEW_SECONDS
        for node, worker in self._workers.items():
            node.kill_if_overdue()
            if worker.lease:
                worker.lease.renew()

    def _wanted(self, crew: Crew) -> int:
        if crew.is_abandoned or (crew.false_starts and crew.coming):
            return 0
        if self._roll.first:
            return crew.vacancies or int(crew.could_use_help(self._startup_seconds))
        # The suite may need other workers than these, so they must not slow the first one down.
        busy = sum(worker.node.wants_a_core for worker in crew.workers)
        return max(0, min(crew.seats - len(crew.workers), self._cores - busy))

    def _stop_with(self, reason: BaseException) -> None:
        self._stop = self._stop or reason
        self._staffing.leave_queues()
        for worker in self._workers.values():
            worker.retire()

    def _give_up(self, error: Error) -> None:
        has_failed = self._session.testsfailed or self._attempts.put_off
        status = pytest.ExitCode.TESTS_FAILED if has_failed else error.status
        self._stop_with(pytest.exit.Exception(f"accelshard: {error}", status))

    # What staffing and the roll ask for.

    def next_label(self) -> str:
        return f"{self._brief.label} {self._nodes.next_name}"

    def hire(self, crew: Crew, lease: HeldLease | None) -> None:
        if lease and len(lease.devices) == len(crew.base.candidates):
            lease.rotate(crew.hired)
        first = self._roll.first
        questions = self._brief.questions._replace(
            file=str(self._nodes.survey_file(self._nodes.next_name)),
            ignores_last_failed=bool(first and not first.is_retry),
            samples=self._footprints.start_sampler() if lease else "",
        )
        charge = self._brief.charge(crew.need, lease)
        node = self._nodes.start(charge, {QUESTIONS: tuple(questions)})
        self._workers[node] = Worker(crew, lease, node)
        crew.workers.append(self._workers[node])
        crew.hired += 1

    def abandon(self, crew: Crew, reason: str) -> None:
        if not crew.piles.unclaimed:
            self._reports.trouble(crew.describe(), f"cases may be missing, since {reason}")
        self._roll.abandon(crew, reason)

    def say(self, text: str) -> None:
        self._reports.say(text)

    def _refuse(self, case: Case, refusal: Misfit) -> None:
        self._reports.refuse(case, refusal, self._brief.settings.require_all)

    # What workers say.

    def _handle(self, event: Event) -> None:
        if not (worker := self._workers.get(event.node)):
            return
        hook, details, node = self._config.hook, event.details, event.node
        match event.name:
            case "testreport":
                self._outcomes.report(worker, details["rep"])
            case "logstart":
                worker.is_in_case = True
                hook.pytest_runtest_logstart(**details)
            case "logfinish":
                self._outcomes.finish(worker, details)
            case "runtest_protocol_complete":
                worker.is_in_case = False
                self._outcomes.completion(worker, details["duration"])
                _mind_session_timeout(self._session)
                if not (self._session.shouldfail or self._session.shouldstop):
                    worker.feed()
            case "warning_recorded":
                hook.pytest_warning_recorded.call_historic(kwargs=details)
            case "started":
                if worker.lease:
                    worker.lease.assign(node.parents_pid)
                node.set_up()
            case "workerready":
                node.introduce(details["workerinfo"])
            case "collectreport":
                self._outcomes.collector(worker, details["rep"])
            case "collectionfinish":
                self._collected(worker, details["ids"])
            case "internal_error":
                self._reports.trouble(node.name, details["formatted_error"])
            case "workerfinished":
                worker.retire()
                node.close()
                if error := self._departures.finished(worker):
                    self._stop_with(error)
            case "errordown":
                worker.error = worker.error or str(details["error"])
                worker.retire()
                node.close()
            case "gone":
                del self._workers[node]
                worker.peak = self._footprints.of_worker(worker.lease) if worker.lease else 0
                self._departures.gone(worker, details["status"], is_stopping=bool(self._stop))
                self._review_due = 0

    def _collected(self, worker: Worker, node_ids: list[str]) -> None:
        found = survey.read(worker.node.survey_file, node_ids)
        self._startup_seconds = time.monotonic() - worker.hired_at
        self._needs_in_use.update(found.needs_in_use)
        is_first = not self._roll.first
        refusals = self._roll.enter(found, worker)
        self._session.testscollected = len(self._roll.listed)
        if is_first:
            for line in self._brief.plan(len(self._roll.listed)):
                self.say(line)
        for name in found.rewritten_masks:
            self._reports.warn(f"the suite changes {name}, so cases may not see their own devices")
        for case, refusal in refusals:
            self._roll.refuse(case, refusal)
        self._outcomes.collection(worker, found)
        self._config.hook.pytest_xdist_node_collection_finished(
            node=worker.node.xdists, ids=list(map(survey.node_id_of, self._roll.listed))
        )
        if not (self._session.shouldfail or self._session.shouldstop):
            self._review()  # first, since it may be in the way of a crew that it has just revealed
            worker.seat(found.places)
            worker.feed()

    def _see_workers_out(self) -> None:
        """After an interrupt or an error. A lease is freed only when its worker has gone."""
        for node in self._workers:
            node.shut_down()
            node.close()
        while self._workers:
            self._tend_workers()
            if (event := self._next_event()) and event.node in self._workers:
                if event.name == "gone":
                    self._workers.pop(event.node).leave(has_failed=True)
                else:
                    event.node.close()

    def _close(self) -> None:
        brief = self._brief
        self._outcomes.close_collectors(brief.settings.require_all)
        self._outcomes.close_cases(was_stopped=bool(self._stop))
        if not self._stop:
            for line in brief.unused_needs(self._needs_in_use):
                self._reports.warn(line)
        crews = [crew for crew in self._crews.all if crew.size]
        capacity = Capacity(
            devices=len({device.id for crew in crews for device in crew.candidates}),
            jobs=brief.cap.number,
            overflowed=self._footprints.overflowed,
        )
        brief.journaling.add(capacity)
        brief.journaling.is_early = False
        if self._stop:
            raise self._stop

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        has_cases = hasattr(self, "_roll") and self._roll.collectors
        is_shard = self._brief.runner.total_shards > 1
        if has_cases and is_shard and session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
            session.exitstatus = pytest.ExitCode.OK  # they are all in other shards


def _mind_session_timeout(session: pytest.Session) -> None:
    """pytest-timeout checks it in workers, each of which starts the clock anew."""
    key = getattr(sys.modules.get("pytest_timeout"), "SESSION_EXPIRE_KEY", None)
    if key and 0 < session.config.stash.get(key, 0) < time.time():
        session.shouldfail = session.shouldfail or "session-timeout exceeded"
