"""In a worker: running the cases that the main process names, in place of xdist's own loop.

xdist's worker starts a case only once it has been sent the next. This one asks for the next as a
case is torn down, so no case waits behind a long one, and the worker can be left idle.
"""

from __future__ import annotations

import sys
from collections import defaultdict, deque
from contextlib import ExitStack, nullcontext, suppress
from os import environ, getpid
from queue import SimpleQueue
from typing import Any

import pytest

from accelshard.base import processes
from accelshard.pool.fit import Misfit
from accelshard.pytest_plugin.cases.description import files_with_snapshots
from accelshard.pytest_plugin.cases.keep_together import AwaitedCases
from accelshard.pytest_plugin.cases.parameters import function_of
from accelshard.pytest_plugin.cases.requirements import requirements_of
from accelshard.pytest_plugin.journaling import now
from accelshard.pytest_plugin.protocol import deselect
from accelshard.pytest_plugin.skipping import leave_out
from accelshard.pytest_plugin.suite import terminal
from accelshard.pytest_plugin.suite.benchmarks import benchmarks_of
from accelshard.pytest_plugin.suite.causes import note_cause, wider_fixtures
from accelshard.pytest_plugin.suite.collecting import Collector, OwnFiles, WorkerInput, fingerprint
from accelshard.pytest_plugin.suite.collection import node_id_of
from accelshard.pytest_plugin.suite.deadlines import Deadlines
from accelshard.pytest_plugin.suite.first_try import DEVICES, Assignment, FirstTry
from accelshard.pytest_plugin.suite.forks import InWorker
from accelshard.pytest_plugin.suite.mask_check import MaskCheck, is_autouse
from accelshard.pytest_plugin.suite.post_mortem import Recorder
from accelshard.pytest_plugin.suite.self_check import SelfCheck, tick_now
from accelshard.pytest_plugin.suite.spans import Spans

EVENT = "accelshard"  # in xdist's channel
# The main process has done this once, and a late worker would wipe what earlier ones wrote.
_ONLY_ONCE = {"cacheclear": False, "clean_alluredir": False, "log_file_mode": "a"}


def register(config: pytest.Config, fields: tuple[Any, ...], name: str) -> None:
    given = WorkerInput(*fields)
    vars(config.option).update(_ONLY_ONCE, max_warnings=sys.maxsize)  # the main process counts all
    if given.takes_turns:
        config.option.usepdb = getattr(config.known_args_namespace, "usepdb", False)  # xdist's no
        terminal.attach(config, given.streams)
    if not given.is_collector:
        config.option.lf = False  # the collector has chosen
    for plugin in (
        WorkerLoop(config, given, name),
        not given.is_collector and OwnFiles(given.paths),
        "pytest_dependency" in sys.modules and AwaitedCases(),
    ):
        if plugin:
            config.pluginmanager.register(plugin)


class WorkerLoop:
    def __init__(self, config: pytest.Config, given: WorkerInput, name: str) -> None:
        self._config, self._given, self._pid = config, given, getpid()
        plugins: Any = config.pluginmanager
        [self._xdist] = [p for p in plugins.get_plugins() if type(p).__name__ == "WorkerInteractor"]
        self._collector = Collector(config, given) if given.is_collector else None
        if self._collector:
            plugins.register(self._collector)
        self._call_hook, plugins._inner_hookexec = plugins._inner_hookexec, self._intercept
        self._commands: SimpleQueue[tuple[str, dict[str, Any]]] = SimpleQueue()
        self._queue: deque[tuple[pytest.Item, Assignment]] = deque()
        self._is_closed = False  # nothing more will be sent
        self._is_stopped = False
        self._try = FirstTry(config)
        self._send = InWorker(self._send_event)
        self._case_pid = self._pid  # a plugin may run each case in a fork
        self._check = SelfCheck(self._tell)
        self._spans: Spans | None = None
        with suppress(OSError):  # peaks are then unknown
            self._spans = Spans(given.samples, name, given.is_strict) if given.samples else None
        self._masks = MaskCheck(given.mask_variables, self._tell_of_case, self._ask)
        self._deadlines = Deadlines(given.case_timeout, self._tell)
        self._recorder = Recorder(config, given.stacks_file)
        self._benchmarks = benchmarks_of(config, is_worker=True) if given.takes_turns else None
        for plugin in filter(None, (self._try, self._deadlines, self._recorder, self._benchmarks)):
            plugins.register(plugin)
        self._is_paused = False  # until the main process has judged its state
        self._is_running = self._has_run = self._is_used_up = False
        # The case that pytest was told comes next, and the one that the teardown was done for.
        self._guess: pytest.Item | None = None
        self._next: pytest.Item | None = None
        self._must_ask = False
        self._description, self._others_files = "", set[str]()

    def _tell(self, event: str, **details: Any) -> None:
        if getpid() in (self._pid, self._case_pid):  # and not a fork that a case has made
            self._send(event, details, False)

    def _tell_of_case(self, event: str, **details: Any) -> None:
        """Send an event about the running case, even from one of its own forks."""
        if self._is_running:
            self._send(event, details, False)

    def _ask(self, event: str, **details: Any) -> None:
        """Send an event during a case, and exit unless the main process says to go on."""
        if self._is_running and getpid() == self._case_pid and not self._send(event, details, True):
            pytest.exit("the run has stopped")

    def _send_event(self, event: str, details: dict[str, Any], needs_consent: bool) -> bool:
        self._xdist.sendevent(EVENT, event=event, **details)
        if not needs_consent:
            return True
        self._is_paused = True
        while self._is_paused and not self._is_stopped:
            self._obey(*self._commands.get())
        return not self._is_paused

    @pytest.hookimpl(trylast=True)
    def pytest_sessionstart(self) -> None:
        # Whether an error in collecting stops the run is for the main process to say.
        self._maxfail, self._config.option.maxfail = self._config.option.maxfail, 0
        environ.update({k: v for k, v in self._given.late_variables if k not in environ})

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        if isinstance(error := excinfo.value, pytest.exit.Exception):
            status = pytest.ExitCode.INTERRUPTED if error.returncode is None else error.returncode
            self._tell("exits", reason=str(error.msg), status=int(status))
        else:
            self._tell("interrupted")

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        """Deselect other runs' snapshot tests, or their snapshots would be taken for unused."""
        self._xdist.channel.setcallback(self._commands.put, endmarker=("stop", {}))
        if self._given.is_part and files_with_snapshots(items := session.items):
            self._description = self._describe(items)
            self._send_event("has_snapshots", {"collection": self._description}, True)
            deselect(self._config, items, [str(i.path) not in self._others_files for i in items])

    def _describe(self, items: list[pytest.Item]) -> str:
        return self._collector.describe(items).encode() if self._collector else ""

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        self._config.option.maxfail = 0 if self._given.may_retry else self._maxfail
        session.testsfailed = 0
        self._items = items = session.items
        self._places = {item: place for place, item in enumerate(items)}
        self._by_id: dict[tuple[str, str], list[pytest.Item]] = defaultdict(list)
        for item in items:
            self._by_id[str(item.path), item.nodeid].append(item)
        self._fingerprints = {item: fingerprint(item) for item in items}  # before a case has run
        collection = self._description or self._describe(items)
        if not self._given.takes_turns:  # only now, or every worker would show what imports print
            terminal.attach(self._config, self._given.streams)
        status = processes.process_status("self")
        self._tell(
            "ready",
            collection=collection,
            masks=self._masks.start(),
            captured=self._recorder.start(self._given.takes_turns),
            entries=(status["PPid"], status["Pid"]),
            tick=tick_now(),
        )
        last = None
        while True:
            coming = None if session.shouldfail or session.shouldstop else self._await_next()
            if last and coming is not self._next:
                with self._deadlines.for_late_teardown():
                    _tear_down_rest(last, coming)
            if not (last := coming):
                break
            with terminal.hearing_ctrl_c() if self._given.takes_turns else nullcontext():
                self._run(*self._queue.popleft())
        self._recorder.mute()
        self._deadlines.for_clean_up()
        return True

    def _run(self, item: pytest.Item, assignment: Assignment) -> None:
        self._try.begin(assignment)
        self._deadlines.begin()
        self._recorder.mute()
        self._has_run, self._is_used_up = True, assignment.is_fresh
        self._xdist.item_index = place = self._places[item]
        self._must_ask = not (self._queue or self._is_closed or self._is_used_up)
        # The next case may be unknown until this one's teardown, so `nextitem` starts as a guess.
        neighbour = self._items[place + 1 - len(self._items)]
        guess = neighbour if self._must_ask and neighbour is not item else None
        self._next = self._guess = self._first_in_queue() if self._queue else guess
        if self._spans:
            self._spans.begin(wider_fixtures(item))
        began, self._is_running = now(), True
        self._config.hook.pytest_runtest_protocol(item=item, nextitem=self._guess)
        self._must_ask = self._is_running = False
        self._deadlines.for_self_check()
        seconds, span = now() - began, tuple(self._spans.end() if self._spans else ())
        findings = self._check.findings(self._next) | self._masks.findings()
        if self._given.streams:
            with suppress(Exception):  # the suite may have put anything in its place
                sys.stdout.flush()
        if self._benchmarks and (figures := self._benchmarks.take()):
            self._tell("benchmarks", figures=figures)
        self._is_paused = bool(findings)
        self._tell("completed", seconds=seconds, findings=findings, span=span, tick=tick_now())

    def _first_in_queue(self) -> pytest.Item | None:
        """Give None if it is for another process. The main process then takes the rest back."""
        item, assignment = self._queue[0]
        is_for_another = self._is_used_up or (assignment.is_fresh and self._has_run)
        return None if is_for_another else item

    def _await_next(self, is_ending_one: bool = False) -> pytest.Item | None:
        while not (self._commands.empty() and self._knows_next()):
            if is_ending_one and self._commands.empty():
                self._tell("asks")
            command, details = self._commands.get()
            self._obey(command, details)
            if command == "run" and is_ending_one and not details["cases"]:
                return self._guess
        return self._first_in_queue() if self._queue and not self._is_stopped else None

    def _obey(self, command: str, details: dict[str, Any]) -> None:
        self._is_paused &= command != "resume"
        self._is_closed |= command in ("shutdown", "stop")
        self._is_stopped |= command == "stop"
        self._others_files.update(details.get("others_files", ()))
        for fields in details.get("cases", ()):
            if item := self._find(assignment := Assignment(*fields)):
                self._queue.append((item, assignment))
            else:
                self._try.moving[assignment.tie] = DEVICES
                self._tell("lacks", case=assignment.name)

    def _knows_next(self) -> bool:
        return self._is_stopped or (not self._is_paused and bool(self._queue or self._is_closed))

    def _find(self, wanted: Assignment) -> pytest.Item | None:
        if len(items := self._by_id[wanted.path, node_id_of(wanted.name)]) <= wanted.repeat:
            return None
        item = items[wanted.repeat]
        if wanted.requirements:
            stated = requirements_of([item], self._given.needs, self._given.exclusions)[item]
            if stated != wanted.requirements:
                return None
        if wanted.fingerprint in (None, self._fingerprints[item]):
            return item
        alike = (other for other, its in self._fingerprints.items() if its == wanted.fingerprint)
        is_same = wanted.may_differ and function_of(item) not in map(function_of, alike)
        return item if is_same else None

    def _intercept(self, hook: str, implementations: Any, arguments: Any, *rest: Any) -> Any:
        """Tell teardowns which case really comes next, and keep a first skip from the plugins."""
        if self._given.takes_turns:
            implementations = self._for_terminal(hook, implementations, arguments)
        if hook == "pytest_runtest_logreport":
            if self._is_running and self._is_paused:  # its fork was refused, and has not failed
                pytest.exit("the run has stopped")
            self._check.note(arguments["report"])
        elif hook == "pytest_runtest_makereport":
            self._masks.note_phase()
            report = self._call_hook(hook, implementations, arguments, *rest)
            self._deadlines.after_phase(report)
            if report.failed and (excinfo := arguments["call"].excinfo):
                moment = self._spans.mark(insists=True) if self._spans else 0
                with suppress(Exception):  # an exception's own code may raise anything
                    note_cause(report, arguments["item"], excinfo.value, moment)
            elif self._spans and report.when == "call" and self._case_pid != self._pid:
                self._spans.mark(insists=True)  # a fork's memory is freed before its case ends
            return report
        elif hook == "pytest_runtest_setup" and (pid := getpid()) != self._case_pid:
            self._case_pid = pid
            self._tell("runs_in_fork", pid=pid)
        elif hook == "pytest_fixture_setup":  # a hook's wrapper would slow every case's own too
            fixture, request = arguments["fixturedef"], arguments["request"]
            if (is_wider := fixture.scope != "function") or is_autouse(fixture, request):
                with ExitStack() as watchers:
                    watchers.enter_context(self._masks.around_fixture(fixture, request))
                    if is_wider and self._case_pid == self._pid:  # so it outlives the case
                        watchers.enter_context(self._check.around_wider_fixture())
                        if self._spans:
                            watchers.enter_context(self._spans.around_setup(fixture))
                    return self._call_hook(hook, implementations, arguments, *rest)
        if hook == "pytest_runtest_teardown" and arguments["nextitem"] is self._guess:
            session = arguments["item"].session
            if not (session.shouldfail or session.shouldstop) and getpid() == self._pid:
                if self._must_ask:
                    self._must_ask, self._next = False, self._await_next(is_ending_one=True)
                arguments = {**arguments, "nextitem": self._next}
        elif hook == "pytest_runtest_logreport" and self._try.assignment.may_want:
            ours = [i for i in implementations if i.plugin is self._xdist]
            others = [each for each in implementations if each not in ours]
            for report in self._try.to_show(arguments["report"]):
                self._call_hook(hook, others, {"report": report}, *rest)
            implementations = ours
        return self._call_hook(hook, implementations, arguments, *rest)

    def _for_terminal(self, hook: str, implementations: Any, arguments: Any) -> list[Any]:
        """Hide a hook from the terminal's plugins, where the main process speaks instead."""
        hidden = {"terminalreporter"}
        is_collecting = isinstance(arguments.get("report"), pytest.CollectReport)
        if hook == "pytest_exception_interact" and is_collecting and not self._collector:
            hidden.add("pdbinvoke")
        return [each for each in implementations if each.plugin_name not in hidden]

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if misfit := self._try.assignment.misfit:
            leave_out(item, Misfit.decode(misfit), self._given.require_all)


def _tear_down_rest(last: pytest.Item, following: pytest.Item | None) -> None:
    """End the fixtures that were kept for a case which, after a pause, did not come."""
    state = last.session._setupstate
    call = pytest.CallInfo.from_call(lambda: state.teardown_exact(following), "teardown")
    if call.excinfo:
        last.ihook.pytest_runtest_logreport(report=pytest.TestReport.from_item_and_call(last, call))
