"""A worker's process, and its lease."""

from __future__ import annotations

import os
import shlex
import signal
import sys
import threading
import time
from collections import Counter
from contextlib import suppress
from itertools import count
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

import execnet
import pytest
from xdist.workermanage import WorkerController

from accelshard.base import children, processes
from accelshard.base.errors import duration
from accelshard.devices import sysfs
from accelshard.devices.masks import masks_in
from accelshard.pool.held import HeldLease
from accelshard.pytest_driver.worker_parent import (
    PYTHONS_ARGUMENTS,
    Leaks,
    WorkerSettings,
    supervise_worker,
)
from accelshard.pytest_plugin import EXIT_FILE, WORKER_INPUT
from accelshard.pytest_plugin.case_history import past_cases
from accelshard.pytest_plugin.suite.collecting import WorkerInput
from accelshard.pytest_plugin.suite.gateway import open_gateway
from accelshard.pytest_plugin.suite.groups import Group
from accelshard.pytest_plugin.suite.policy import Worker
from accelshard.pytest_plugin.suite.post_mortem import PostMortem
from accelshard.pytest_plugin.suite.rendezvous import Ports
from accelshard.pytest_plugin.suite.strays import ProcessTree, Strays
from accelshard.pytest_plugin.suite.termination import INTERRUPTING, Steps, Termination
from accelshard.pytest_plugin.suite.worker_loop import EVENT
from accelshard.results import history
from accelshard.results.outcome import Outcome, allocation_of
from accelshard.wrapper.supervise import end_after_grace

_SECONDS_TO_EXIT = 300  # for Python, once pytest has cleaned up
_LONGEST_NAME = 300


class Event(NamedTuple):
    node: Node
    name: str  # xdist's, the worker loop's, or else "started", "closed" or "gone"
    details: dict[str, Any]


class Nodes:
    """The live workers' processes, and the queue of events that they send."""

    def __init__(self, config: pytest.Config, folder: Path) -> None:
        self.config, self.folder = config, folder
        self.events: SimpleQueue[Event | None] = SimpleQueue()  # None only wakes the main loop
        self.strays = Strays()
        self.live: dict[Worker, Node] = {}
        self.specs: list[Any] = []
        self._names: set[str] = set()
        self._started: Counter[Group] = Counter()

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        # Its status line counts on a fixed set of workers.
        if reporter := self.config.pluginmanager.get_plugin("terminaldistreporter"):
            self.config.pluginmanager.unregister(reporter)

    @pytest.hookimpl(trylast=True)
    def pytest_xdist_setupnodes(self, specs: list[Any]) -> None:
        self.specs = list(specs)
        specs.clear()  # so that xdist starts none itself

    @property
    def manager(self) -> Any:
        session: Any = self.config.pluginmanager.get_plugin("dsession")
        session.nodemanager.specs = self.specs  # it tells each worker their number
        return session.nodemanager

    def name_for(self, group: Group) -> str:
        """Name a new worker. Suites give jobs to gw0 and its like, so no serial one is named so."""
        names = (f"gw{number}" for number in count(len(self.specs) * group.is_serial))
        return next(name for name in names if name not in self._names)

    def add(self, name: str, group: Group, lease: HeldLease | None) -> Worker:
        if lease and len(lease.devices) == len(group.base.candidates) and not group.is_serial:
            lease.rotate(self._started[group])
        self._names.add(name)
        self._started[group] += 1
        worker = Worker(group, lease.own.entry.shares if lease else {})
        self.live[worker] = Node(self, name, worker, lease)
        return worker

    def tell_number(self) -> None:
        """Set xdist's count of workers, by which plugins check that no result is missing."""
        self.config.option.numprocesses = len(self._names) or self.config.option.numprocesses

    def tend(self, now: float) -> None:
        self.strays.watch(now)
        for node in self.live.values():
            node.tend(now)

    def next_event(self, timeout: float) -> Event | None:
        try:
            event = self.events.get(timeout=timeout)
        except Empty:
            return None
        if event:
            event.node.handled += 1
        return event if event and event.node.worker in self.live else None

    def end_all(self) -> None:
        """End any workers that an error has left, and free each lease when its worker has gone."""
        for node in list(self.live.values()):
            node.end("", INTERRUPTING)
            if not node.began:
                node.release(has_failed=False, peak=0)
        while self.live:
            self.tend(time.monotonic())
            if (event := self.next_event(0.25)) and event.name == "gone":
                event.node.release(has_failed=False, peak=0)
            elif event:
                event.node.close()


class Node:
    """One worker's process as the main process sees it. The name is xdist's."""

    def __init__(self, nodes: Nodes, name: str, worker: Worker, lease: HeldLease | None) -> None:
        self.name, self.worker, self.lease = name, worker, lease
        self.devices = lease.devices if lease else []
        self.allocation = allocation_of(lease).encode()
        self.masks: dict[str, str] = {}  # as it was started with
        self.ports: Ports | None = None
        self.family = ProcessTree()
        self.stacks_file = str(nodes.folder / f"{name}.stacks")
        self.post_mortem = PostMortem(self.stacks_file)
        self.exit_file = str(nodes.folder / f"{name}.exit")
        self.xdist_node: Any = None  # the node that xdist's hooks know
        self.began = self.collecting_since = 0.0
        self.is_partial = False  # it collects only some of the files
        self.is_tentative = False  # it is a collector with only some of the devices
        self.is_in_case = self.is_debugging = False
        self.busy_since, self.named_at = 0.0, -float("inf")
        self.deadline, self.limit = 0.0, ""  # when it is to be ended, if ever, and by what rule
        self.ending = ""  # why we are ending it, as a phrase that follows its case's name
        self.is_overdue = False
        self.is_dismissed = False  # it is not sound, and runs no further case
        self.has_fault = False  # its context is spoilt, or its device lost
        self.is_short_of_memory = False  # to judge by its last case
        self.doubts = 0  # its failures since which the devices have not been checked
        self.may_be_victim = False  # a device may have been lost before its case began
        self.handled = self._told = 0  # events
        self.has_run = False  # a case that it did not hand back
        self.has_exited = False  # by pytest.exit
        self.error = ""  # why it was lost
        self.reports: list[pytest.TestReport] = []  # of its running case
        self.collect_reports: list[pytest.CollectReport] = []
        self.outcomes: list[Outcome] = []
        self._nodes, self._leaks_file = nodes, nodes.folder / f"{name}.leaks"
        self._gateway: Any = None
        self._pid = 0  # the worker's, and not its parent's
        self._early_commands: list[str] = []
        self.termination = Termination(self.family, self.post_mortem)
        self._shown_case = ""

    def start(self, settings: WorkerSettings, given: WorkerInput) -> None:
        self.began, self._input = time.monotonic(), tuple(given)
        kept = {name: text for name, text in os.environ.items() if name not in settings.unset}
        self.masks = masks_in(kept | settings.variables)
        model = self._nodes.specs[int(self.name[2:]) % len(self._nodes.specs)]
        settings = settings.replace(
            python=sys.executable,
            variables=model.env | settings.variables,
            leaks_file=str(self._leaks_file),
            ignores_ctrl_c=given.takes_turns,
        )
        file = self._nodes.folder / f"{self.name}.settings"  # since any user can read arguments
        file.write_text(settings.encode())
        spec: Any = execnet.XSpec(str(model))
        spec.id = self.name
        spec.python = shlex.join(
            [*children.command(supervise_worker, str(file)), PYTHONS_ARGUMENTS]
        )
        arguments = spec, [descriptor for _, descriptor in given.streams]
        threading.Thread(target=self._live, args=arguments, name=self.name, daemon=True).start()

    def _live(self, spec: Any, descriptors: list[int]) -> None:
        """Start the worker's parent and wait for its end. This runs in a thread."""
        try:
            self._gateway = open_gateway(self._nodes.manager.group, spec, descriptors)
            self._pid = self._gateway._rinfo().pid
            self._tell(("started", {}))
        except Exception as error:  # whatever it was, the main thread must hear of the end
            self._tell(("errordown", {"error": error}))
            self._tell(("closed", {}))
        status = None
        if self._gateway:
            status = self._gateway._io.wait_and_hang_up()
            self._gateway.join()  # so that "gone" comes after all that the worker sent
        self._tell(("gone", {"status": status}))

    def _tell(self, event: tuple[str, dict[str, Any]]) -> None:
        name, details = event
        details.pop("node", None)
        self._told += 1
        self._nodes.events.put(Event(self, name, details))

    @property
    def is_excused(self) -> bool:
        """Whether its clean-up may fail unreported: it has a fault, and has failed a case."""
        return self.has_fault and any(each.has_failed and each.is_final for each in self.outcomes)

    @property
    def has_pending_events(self) -> bool:
        return self.handled < self._told

    def handle(self, event: Event) -> None:
        match event.name:
            case "started":
                self._set_up()
            case "workerready":
                self.collecting_since = time.monotonic()
                known = {"id": self.name, "spec": self._gateway.spec}
                self.xdist_node.workerinfo = event.details["workerinfo"] | known
                self._nodes.config.hook.pytest_testnodeready(node=self.xdist_node)
            case "collectreport":
                self.collect_reports.append(event.details["rep"])
            case "deadline":
                seconds, self.limit = event.details["seconds"], event.details["limit"]
                self.deadline = seconds and time.monotonic() + seconds
            case "debugs":
                self.is_debugging = True
            case "runs_in_fork":
                self.family.fork = event.details["pid"]
            case "fixture_started":
                self.family.not_of_cases |= frozenset(event.details["pids"])
            case "interrupted":  # a second SIGINT would cut its teardown short
                self.termination.skip_to_last_step()
            case "closed":  # and no sooner, since execnet interrupts a clean-up after 5 s
                self.close()
                if not self.deadline:
                    self.deadline = time.monotonic() + _SECONDS_TO_EXIT
                    self.limit = f"{duration(_SECONDS_TO_EXIT)} that Python is given to exit"

    def _set_up(self) -> None:
        if self.lease:
            self.lease.assign(self._gateway._io.popen.pid)
        config = self._nodes.config
        config.hook.pytest_xdist_newgateway(gateway=self._gateway)
        self.xdist_node = _Controller(self._nodes.manager, self._gateway, config, self._tell)
        self.xdist_node.devices = self.devices
        self.xdist_node.workerinput.update({WORKER_INPUT: self._input, EXIT_FILE: self.exit_file})
        with suppress(OSError):  # here and below: it has died, and "gone" will say so
            self.xdist_node.setup()
            for name in self._early_commands:
                self.command(name)

    def command(self, name: str, **details: Any) -> None:
        if not hasattr(self.xdist_node, "channel"):
            self._early_commands.append(name)
            return
        with suppress(OSError):
            self.xdist_node.sendcommand(name, **details)

    def close(self) -> None:
        if self._gateway:
            self._gateway.exit()

    def show_case(self, case: str) -> None:
        """Tell `accelshard status`."""
        if self.lease and case != self._shown_case:
            self._shown_case = case
            with suppress(OSError):
                self.lease.own.write_private_label(case[:_LONGEST_NAME])

    def end(self, reason: str, steps: Steps) -> None:
        """Signal the worker, and the processes that its case started, until they have gone."""
        self.command("stop")
        self.ending = self.ending or reason
        self.termination.begin(steps, time.monotonic())
        if self.worker.is_ready and not (self.is_in_case or self.is_overdue):
            self.termination.skip_to_last_step()  # it leaves by itself

    def tend(self, now: float) -> None:
        if self.lease:
            self.lease.renew()
        if self._pid and not self.termination.advance(self._pid, self.is_in_case, now):
            self._tell(("gone", {"status": -signal.SIGKILL}))  # its parent keeps the lease

    def _leaks(self) -> Leaks:
        return Leaks.decode(self._leaks_file.read_text() if self._leaks_file.exists() else "")

    def begin_ending_helpers(self, status: int | None) -> bool:
        """After a crash, end the servers of the case's fixtures, and say whether there are any.

        If so, "gone" is told again once they have ended.
        """
        is_crash, self._pid = self._pid and self.is_in_case and not self.ending, 0
        if not (is_crash and (helpers := self.family.helpers_among(self._leaks().left))):
            return False

        def end() -> None:
            end_after_grace(lambda: processes.descendants(of=helpers))
            self._tell(("gone", {"status": status}))

        self.deadline = float("inf")
        threading.Thread(target=end, daemon=True).start()
        return True

    def release(self, has_failed: bool, peak: int) -> None:
        del self._nodes.live[self.worker]
        self.close()
        self.termination.signal_case(signal.SIGKILL)
        self.post_mortem.close()
        if self.ports:
            self.ports.close()
        leaks = self._leaks()
        self._nodes.strays.entries.update(leaks.left)
        if lease := self.lease:
            has_failed = has_failed or any(outcome.has_failed for outcome in self.outcomes)
            outcome = Outcome.of_exit(int(has_failed), leaks.ended).replace(
                peak=peak, is_measured=True
            )
            history.release(lease, outcome)
            history.append(lease.own.state, past_cases(lease.within[-1], self.outcomes))

    @property
    def wants_a_core(self) -> bool:
        return not self._pid or ") R " in sysfs.read(f"/proc/{self._pid}/stat")


class _Controller(WorkerController):  # type: ignore[misc]
    def process_from_remote(self, message: Any) -> None:
        if type(message) is tuple and message[0] == EVENT:
            self.putevent((message[1].pop("event"), message[1]))
            return
        super().process_from_remote(message)
        if type(message) is not tuple:
            self.putevent(("closed", {}))
