"""pytest's main loop under `accelshard pytest`: it handles workers' events for the policy."""

from __future__ import annotations

import sys
import time
from queue import Empty
from typing import Any, cast

import pytest

from accelshard.base.errors import Error
from accelshard.pytest_driver.first_lease import end_first_lease
from accelshard.pytest_driver.suite_settings import Capacity
from accelshard.pytest_plugin.reporting import reported
from accelshard.pytest_plugin.suite.attempts import Attempts
from accelshard.pytest_plugin.suite.collecting import WorkerInput
from accelshard.pytest_plugin.suite.collection import node_id_of
from accelshard.pytest_plugin.suite.discovery import Discovery
from accelshard.pytest_plugin.suite.environment import Environment
from accelshard.pytest_plugin.suite.exits import Exits
from accelshard.pytest_plugin.suite.footprints import Footprints
from accelshard.pytest_plugin.suite.groups import Group
from accelshard.pytest_plugin.suite.leasing import Leasing
from accelshard.pytest_plugin.suite.nodes import Event, Node, Nodes
from accelshard.pytest_plugin.suite.outcomes import Outcomes
from accelshard.pytest_plugin.suite.policy import Policy, Worker
from accelshard.pytest_plugin.suite.queues import QueuedCase
from accelshard.pytest_plugin.suite.registry import Registry, SuiteCase
from accelshard.pytest_plugin.suite.run import Run
from accelshard.results.journal import Remark
from accelshard.wrapper.leasing import label_for

_REVIEW_SECONDS, _COLLECTING_REVIEW_SECONDS = 0.25, 0.05
_ASKS_A_SECOND = 40  # of the sampler, by all workers together


class Controller:
    def __init__(self, run: Run, environment: Environment) -> None:
        self._run, self._environment, self._hook = run, environment, run.config.hook
        self._input = WorkerInput.of(run.config, run.settings)
        self._nodes = Nodes(run.config, run.folder)
        self._policy = Policy(run.groups.all, run.cap.number, self)
        self._leasing = Leasing(run)
        self._footprints = Footprints(run)
        self._attempts = Attempts(run, self._footprints, self._nodes, self._policy)
        for plugin in (self._nodes, self._footprints, self._attempts):
            run.config.pluginmanager.register(plugin)
        self._review_due = 0.0
        self._stop: BaseException | None = None  # raised once the workers have gone

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        run, self._session = self._run, session
        with reported():
            self._registry = registry = Registry(run)
            self._outcomes = outcomes = Outcomes(run, registry, self._attempts)
            self._discovery = Discovery(run, registry, outcomes, self._policy, self._leasing)
        self._exits = Exits(run, session, registry, outcomes)
        run.config.pluginmanager.register(self._discovery)
        try:
            self._review()
            # Only now, so that no neighbour comes before the collector.
            end_first_lease(str(run.folder), run.first_lease, run.pool)
            self._review()
            while self._policy.workers or (self._policy.has_work and not self._stop):
                self._step()
        except KeyboardInterrupt as interrupt:
            self._stop = interrupt
            for node in self._nodes.live.values():
                outcomes.interrupt(node)
        finally:
            self._leasing.leave_other_queues()
            self._nodes.see_out()
            self._footprints.close()
        self._close()
        return True

    def _step(self) -> None:
        try:
            self._leasing.mind_the_wait(any(not w.is_idle for w in self._policy.workers))
            self._handle(
                self._nodes.events.get(timeout=max(0, self._review_due - time.monotonic()))
            )
        except Empty:
            pass
        except Error as error:
            self._give_up(error)
        if self._session.shouldfail:
            self._stop_with(self._session.Failed(self._session.shouldfail))
        elif self._session.shouldstop:
            self._stop_with(self._session.Interrupted(self._session.shouldstop))
        if time.monotonic() >= self._review_due:
            self._review()

    def _review(self) -> None:
        policy, now = self._policy, time.monotonic()
        is_known = self._discovery.collection
        self._review_due = now + (_REVIEW_SECONDS if is_known else _COLLECTING_REVIEW_SECONDS)
        self._nodes.tend()
        if self._stop:
            return
        try:
            for group in self._run.groups.all:
                if self._exits.is_failing(group) and group.queues and not group.queues.members:
                    self._exits.give_up_on(group)
            policy.review(now, self._discovery.unasked_workers(self._nodes, now))
            self._leasing.leave_other_queues()
            if self._discovery.stop_waiting():
                self._review()
            for worker in policy.workers:
                if worker.is_idle and self._leasing.is_in_the_way(worker.shares):
                    policy.retire(worker)
        except OSError as error:
            self._give_up(self._run.pool.ledger.state.unusable(error))
        except Error as error:
            self._give_up(error)

    def _stop_with(self, reason: BaseException) -> None:
        if not self._stop:
            self._stop = reason
            self._leasing.leave_other_queues()
            for worker, node in self._nodes.live.items():
                node.command("stop")
                self._policy.retire(worker)

    def _give_up(self, error: Error) -> None:
        has_failed = self._session.testsfailed or self._attempts.has_put_off
        status = pytest.ExitCode.TESTS_FAILED if has_failed else error.status
        self._stop_with(pytest.exit.Exception(f"accelshard: {error}", status))

    # What the policy asks for.

    def lease(self, group: Group, rank: int) -> Worker | None:
        if self._exits.is_failing(group):
            return None
        lease, name = None, self._nodes.name_for(group)
        if group.ticket:
            label = f"{label_for(['pytest'], self._run.settings)} {name}"
            # Inside another lease, one worker is always let in, and more only if they fit.
            only_if_free = any(not worker.is_idle for worker in self._policy.workers)
            try:
                if not (lease := self._leasing.attempt(group, rank, label, only_if_free)):
                    return None
            except Error as error:  # a device was lost during the run
                if group.must_collect:
                    raise
                if not group.queues.members:
                    self._outcomes.abandon(group, error.cause)
                return None
        return self._nodes.add(name, group, lease)

    def start(self, worker: Worker) -> None:
        node = self._nodes.live[worker]
        node.is_partial = self._discovery.is_part(files := worker.queue.files)
        node.is_tentative = worker.is_collector and self._discovery.is_tentative(worker.group)
        if node.lease and (names := self._environment.withheld()):
            self._run.say(
                "warning: pytest's main process sees no device here, so workers do not inherit "
                f"{', '.join(sorted(names))} from its hooks; pass them in `workerinput`"
            )
        settings, late = self._environment.for_worker(
            worker.group.need, node.lease, self._run.settings
        )
        given = self._input._replace(
            is_collector=worker.is_collector,
            paths=sorted(files or ()),
            late_variables=tuple(late.items()),
            samples=self._footprints.start_sampler() if node.lease else "",
            asks_a_second=_ASKS_A_SECOND / self._run.cap.number,
        )
        node.start(settings, tuple(given))

    def send(self, worker: Worker, cases: list[QueuedCase]) -> None:
        assignments = [tuple(self._registry.assignment(cast(SuiteCase, case))) for case in cases]
        self._nodes.live[worker].command("run", cases=assignments)

    def shut_down(self, worker: Worker) -> None:
        self._nodes.live[worker].command("shutdown")

    # What workers say.

    def _handle(self, event: Event) -> None:
        node, details, now = event.node, event.details, time.monotonic()
        worker = node.worker
        sent = cast("list[SuiteCase]", worker.queue.sent)
        match event.name:
            case "logstart" if sent:
                node.is_in_case = True
                self._outcomes.start(sent[0], details["location"])
            case "testreport":
                (report := details["rep"]).node = node.xdists
                if sent and report.nodeid == node_id_of(sent[0].name):
                    node.reports.append(report)
                else:
                    self._hook.pytest_runtest_logreport(report=report)
            case "asks":
                worker.is_asking = True
                self._feed(worker, now)
            case "completed":
                node.is_in_case = worker.is_asking = False
                case = worker.group.queues.finish(worker.queue, details["seconds"], now)
                self._outcomes.complete(node, cast(SuiteCase, case), details["seconds"])
                _mind_session_timeout(self._session)
                self._feed(worker, now)
            case "lacks":
                lacked = next(case for case in sent if case.name == details["case"])
                sent.remove(lacked)
                self._outcomes.lack(node, lacked)
                self._feed(worker, now)
            case "ready":
                self._ready(node, details, now)
            case "warning_recorded":
                self._hook.pytest_warning_recorded.call_historic(kwargs=details)
            case "internal_error":
                node.error = details["formatted_error"]
            case "exits":
                if error := self._exits.exits(node, details["reason"], details["status"]):
                    self._stop_with(error)
            case "workerfinished":
                self._policy.retire(worker)
                if error := self._exits.finished(node):
                    self._stop_with(error)
            case "errordown":
                node.error = node.error or str(details["error"])
                self._policy.retire(worker)
            case "gone":
                self._policy.retire(worker)
                has_failed = self._exits.gone(node, details["status"])
                self._outcomes.interrupt(node)
                self._policy.remove(worker)
                node.release(has_failed, self._footprints.of_worker(node.lease))
                if node.is_tentative and not worker.is_ready:
                    self._discovery.wait_for_all_devices()
                elif worker.is_collector and not worker.is_ready:
                    self._stop_with(self._session.Failed("the suite could not be collected"))
                self._review_due = 0
            case _:
                node.handle(event)

    def _feed(self, worker: Worker, now: float) -> None:
        if not (self._session.shouldfail or self._session.shouldstop):
            self._policy.feed(worker, now)
            if not worker.queue.sent:  # its seat is free, or it was the last that others waited for
                self._policy.feed_all(now)

    def _ready(self, node: Node, details: dict[str, Any], now: float) -> None:
        node.worker.is_ready = True
        self._exits.ready(node.worker.group)
        for name in details["rewritten_masks"]:
            self._run.say(
                f"warning: the suite changes {name}, so cases may not see their own devices"
            )
        if node.worker.is_collector:
            self._discovery.enter(node, details["collection"], now)
            self._session.testscollected = len(self._registry.cases)
        if self._discovery.collection:
            names = self._registry.names(self._registry.cases.values())
            self._hook.pytest_xdist_node_collection_finished(node=node.xdists, ids=names)
        self._review_due = 0

    def _close(self) -> None:
        run = self._run
        self._exits.announce()
        self._discovery.close(was_stopped=bool(self._stop))
        self._outcomes.close(was_stopped=bool(self._stop))
        remarks = [*self._outcomes.remarks(), *self._discovery.remarks()]
        devices = {device.id for group in self._registry.sizes() for device in group.candidates}
        overflowed = self._footprints.overflowed
        run.journaling.add(
            *(Remark(text=text) for text in remarks),
            Capacity(devices=len(devices), jobs=run.cap.number, overflowed=overflowed),
        )
        run.journaling.is_early = False
        if self._stop:
            raise self._stop


def _mind_session_timeout(session: pytest.Session) -> None:
    """pytest-timeout checks it in workers, each of which starts the clock anew."""
    key = getattr(sys.modules.get("pytest_timeout"), "SESSION_EXPIRE_KEY", None)
    if key and 0 < session.config.stash.get(key, 0) < time.time():
        session.shouldfail = session.shouldfail or "session-timeout exceeded"
