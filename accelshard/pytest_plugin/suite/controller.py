"""pytest's main loop under `accelshard pytest`: it handles workers' events for the policy."""

from __future__ import annotations

import signal
import sys
import time
from typing import Any, cast

import pytest

from accelshard.base.errors import Error
from accelshard.pytest_driver.first_lease import end_first_lease
from accelshard.pytest_plugin import journaling
from accelshard.pytest_plugin.reporting import reported
from accelshard.pytest_plugin.suite.attempts import Attempts
from accelshard.pytest_plugin.suite.benchmarks import benchmarks_of
from accelshard.pytest_plugin.suite.collection import node_id_of
from accelshard.pytest_plugin.suite.containment import Containment
from accelshard.pytest_plugin.suite.discovery import Discovery
from accelshard.pytest_plugin.suite.environment import Environment
from accelshard.pytest_plugin.suite.exits import Exits
from accelshard.pytest_plugin.suite.footprints import Footprints
from accelshard.pytest_plugin.suite.groups import Group
from accelshard.pytest_plugin.suite.health import Health
from accelshard.pytest_plugin.suite.leasing import Leasing
from accelshard.pytest_plugin.suite.nodes import Event, Node, Nodes
from accelshard.pytest_plugin.suite.outcomes import Outcomes
from accelshard.pytest_plugin.suite.policy import Policy, Worker
from accelshard.pytest_plugin.suite.queues import QueuedCase
from accelshard.pytest_plugin.suite.registry import Registry, SuiteCase
from accelshard.pytest_plugin.suite.run import Run
from accelshard.pytest_plugin.suite.signals import Signals
from accelshard.pytest_plugin.suite.spans import Span
from accelshard.pytest_plugin.suite.starting import Starter
from accelshard.pytest_plugin.suite.terminal import Streams
from accelshard.pytest_plugin.suite.warning_relay import WarningRelay
from accelshard.results.journal import Problem, Remark
from accelshard.results.periods import Capacity, PeriodLog
from accelshard.wrapper.leasing import label_for

_REVIEW_SECONDS, _COLLECTING_REVIEW_SECONDS = 0.25, 0.05


class Controller:
    def __init__(self, run: Run, environment: Environment, streams: Streams) -> None:
        self._run, self._hook = run, run.config.hook
        self._nodes = Nodes(run.config, run.folder)
        self._policy = Policy(run.groups.all, run.cap.number, self)
        self._health = Health(run, self._wake)
        self._containment = Containment(run, self._nodes, self._policy, self._health)
        self._leasing = Leasing(run, self._health)
        self._footprints = Footprints(run)
        self._starter = Starter(run, environment, self._footprints, streams)
        self._attempts = Attempts(run, self._footprints, self._nodes, self._policy)
        self._benchmarks = benchmarks_of(run.config, is_worker=False) if run.takes_turns else None
        self._warnings = WarningRelay(run.config)
        plugins = self._nodes, self._footprints, self._attempts, self._benchmarks, self._warnings
        for plugin in plugins:
            if plugin:
                run.config.pluginmanager.register(plugin)
        self._review_due = 0.0
        self._periods = PeriodLog(journaling.now)
        self._signals: list[int] = []  # that have yet to be acted on
        self._stop: BaseException | None = None  # raised once the workers have gone

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        run, self._session = self._run, session
        with reported():
            self._registry = registry = Registry(run)
            self._outcomes = outcomes = Outcomes(run, registry, self._attempts, self._health)
            self._discovery = Discovery(run, registry, outcomes, self._policy, self._leasing)
        self._exits = Exits(run, session, registry, outcomes)
        run.config.pluginmanager.register(self._discovery)
        signals = Signals(run.config, self._heed)
        try:
            self._review()
            # Only now, so that no neighbour comes before the collector.
            end_first_lease(str(run.folder), run.first_lease, run.pool)
            self._review()
            while self._policy.workers or self._has_more_to_do():
                self._step()
        except (KeyboardInterrupt, SystemExit) as error:  # from a conftest's hook or signal handler
            is_exit = isinstance(error, SystemExit)
            self._stop = session.Interrupted(repr(error)) if is_exit else error
            for node in self._nodes.live.values():
                outcomes.interrupt(node)
        finally:
            signals.defer()
            self._leasing.leave_other_queues()
            self._nodes.end_all()
            self._footprints.close()
        self._close()
        return True

    def _has_more_to_do(self) -> bool:
        is_checking = self._health.is_busy and not self._containment.is_interrupted
        return is_checking or (self._policy.has_work and not self._stop)

    def _wake(self) -> None:
        self._nodes.events.put(None)

    def _heed(self, number: int) -> None:
        is_for_debugger = any(node.is_debugging for node in self._nodes.live.values())
        if not (number == signal.SIGINT and is_for_debugger):
            self._signals.append(number)
            self._wake()

    def _step(self) -> None:
        try:
            self._leasing.enforce_wait_limit(any(not w.is_idle for w in self._policy.workers))
            event = self._nodes.next_event(max(0, self._review_due - time.monotonic()))
            while self._signals:  # first, since the signal may be what has ended a worker
                number = self._signals.pop(0)
                self._run.journaling.note_stop()
                self._containment.interrupt(number)
                self._stop_with(self._session.Interrupted(signal.Signals(number).name))
            if event:
                self._handle(event)
            else:
                self._review_due = 0
        except Error as error:
            self._give_up(error)
        if self._session.shouldfail:
            self._stop_with(self._session.Failed(self._session.shouldfail))
        elif self._session.shouldstop:
            self._stop_with(self._session.Interrupted(self._session.shouldstop))
        if time.monotonic() >= self._review_due:
            self._review()
        self._periods.note(self._policy.hindrance)

    def _review(self) -> None:
        policy, now = self._policy, time.monotonic()
        is_known = self._discovery.collection
        self._review_due = now + (_REVIEW_SECONDS if is_known else _COLLECTING_REVIEW_SECONDS)
        is_idle = not any(worker.queue.sent for worker in policy.workers)
        if is_idle and self._health.was_used and not policy.has_work:
            self._health.after_check()  # cases that fall back to the CPU pass on a lost device
        self._health.review(now, is_idle)
        policy.expects_more = bool(self._outcomes.awaiting_check)
        self._containment.review(now)
        self._nodes.tend(now)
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
        node.is_partial = self._discovery.is_part(worker.queue.files)
        node.is_tentative = worker.is_collector and self._discovery.is_tentative(worker.group)
        self._starter.start(node)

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
            case "ready" | "logstart" | "testreport" | "completed" | "lacks" if node.is_overdue:
                pass  # it is too late for its case, and any next one runs again
            case "logstart" if sent:
                self._containment.begin_case(node, now)
                self._outcomes.start(sent[0], details["location"])
            case "testreport":
                (report := details["rep"]).node = node.xdist_node
                if sent and report.nodeid == node_id_of(sent[0].name):
                    node.reports.append(report)
                else:
                    self._outcomes.report_late(node, report)
            case "conftest_sets_masks":
                self._containment.check_masks(node, details["masks"], details["culprit"])
                node.command("resume")
            case "has_snapshots":
                self._discovery.tell_others_files(node, details["collection"])
            case "case_sets_masks" if node.is_in_case:
                self._containment.note_masks(node, node_id_of(sent[0].name), details["masks"])
            case "asks":
                worker.is_asking = True
                self._feed(worker, now)
            case "completed":
                self._completed(node, details, now)
            case "benchmarks" if self._benchmarks:
                self._benchmarks.add(details["figures"])
            case "lacks":
                lacked = next(case for case in sent if case.name == details["case"])
                sent.remove(lacked)
                self._outcomes.lack(node, lacked)
                self._feed(worker, now)
            case "ready":
                self._ready(node, details, now)
            case "warning_recorded":
                self._warnings.pass_on(node.name, details)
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
                self._policy.retire(worker)
                if error := self._exits.errordown(node, str(details["error"])):
                    self._stop_with(error)
            case "gone":
                if not node.begin_ending_helpers(details["status"]):
                    self._gone(node, details["status"])
            case _:
                node.handle(event)

    def _completed(self, node: Node, details: dict[str, Any], now: float) -> None:
        worker = node.worker
        node.is_in_case = node.is_debugging = worker.is_asking = False
        case = worker.group.queues.finish(worker.queue, details["seconds"], now)
        self._outcomes.complete(
            node, cast(SuiteCase, case), details["seconds"], Span(*details["span"])
        )
        self._policy.expects_more = bool(self._outcomes.awaiting_check)
        if findings := details["findings"]:
            self._containment.inspect(node, node_id_of(case.name), findings)
            self._review_due = 0
        node.deadline, node.family.fork, node.family.case_began = 0, 0, details["tick"]
        _enforce_session_timeout(self._session)
        self._feed(worker, now)

    def _gone(self, node: Node, status: int | None) -> None:
        worker = node.worker
        self._policy.retire(worker)
        has_failed = self._exits.gone(node, status)
        self._outcomes.interrupt(node)
        self._policy.remove(worker)
        if not self._stop and (has_failed or node.is_dismissed):
            self._outcomes.repeat_what_is_needed(cast("list[SuiteCase]", worker.queue.sent))
        if has_failed and self._health.can_check(node.lease):
            self._health.hurry()
            self._health.after_check()
        node.release(has_failed, self._footprints.of_worker(node.lease))
        if node.is_tentative and not worker.is_ready:
            self._discovery.wait_for_all_devices()
        elif worker.is_collector and not worker.is_ready:
            self._stop_with(self._session.Failed("the suite could not be collected"))
        self._review_due = 0

    def _feed(self, worker: Worker, now: float) -> None:
        if not (self._session.shouldfail or self._session.shouldstop):
            self._policy.feed(worker, now)
            if not worker.queue.sent:  # its seat is free, or it was the last that others waited for
                self._policy.feed_all(now)

    def _ready(self, node: Node, details: dict[str, Any], now: float) -> None:
        node.worker.is_ready, node.deadline = True, 0
        self._health.was_used |= self._health.can_check(node.lease)  # a whole file may have skipped
        self._exits.ready(node.worker.group)
        node.family.parent, node.family.worker = details["entries"]
        node.family.case_began = details["tick"]
        node.post_mortem.keep_captured(node.family.worker, details["captured"])
        if node.worker.is_collector:
            self._discovery.enter(node, details["collection"], now)
            self._session.testscollected = len(self._registry.cases)
        if self._discovery.collection:
            names = self._registry.names(self._registry.cases.values())
            self._hook.pytest_xdist_node_collection_finished(node=node.xdist_node, ids=names)
        self._review_due = 0
        self._containment.check_masks(node, details["masks"], "a conftest or a test file")

    def _close(self) -> None:
        run = self._run
        self._exits.announce()
        self._nodes.tell_number()
        self._health.close()
        self._discovery.close(was_stopped=bool(self._stop))
        self._outcomes.close(was_stopped=bool(self._stop))
        # Each of these is needed, or the reports would be green.
        for text in () if self._session.testsfailed else self._health.problems:
            run.fail("devices", text)
        if self._containment.is_interrupted and not self._session.testsfailed:
            run.fail("run", f"it was stopped ({self._stop})")
        parts = self._outcomes, self._discovery, self._containment
        remarks = [text for part in parts for text in part.remarks()]
        devices = {device.id for group in self._registry.sizes() for device in group.candidates}
        cost = self._policy.cost
        run.journaling.add(
            *(Problem(text=text) for text in self._health.problems),
            *(Remark(text=text) for text in remarks),
            *self._outcomes.needed_more(),
            *self._periods.close(),
            Capacity(
                devices=len(devices),
                jobs=run.cap.number,
                start_seconds=cost.fixed,
                collect_seconds=cost.of_files(cost.by_file),
            ),
        )
        run.journaling.is_early = False
        if self._stop:
            raise self._stop


def _enforce_session_timeout(session: pytest.Session) -> None:
    """Enforce pytest-timeout's limit on a session, whose clock each worker would start anew."""
    key = getattr(sys.modules.get("pytest_timeout"), "SESSION_EXPIRE_KEY", None)
    if key and 0 < session.config.stash.get(key, 0) < time.time():
        session.shouldfail = session.shouldfail or "session-timeout exceeded"
