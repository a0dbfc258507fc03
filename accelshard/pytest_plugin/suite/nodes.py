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

from accelshard.base import children
from accelshard.devices import sysfs
from accelshard.pool.held import HeldLease
from accelshard.pytest_driver.worker_parent import (
    PYTHONS_ARGUMENTS,
    WorkerSettings,
    supervise_worker,
)
from accelshard.pytest_plugin import EXIT_FILE, WORKER_INPUT
from accelshard.pytest_plugin.case_history import past_cases
from accelshard.pytest_plugin.suite.groups import Group
from accelshard.pytest_plugin.suite.policy import Worker
from accelshard.pytest_plugin.suite.worker_loop import EVENT
from accelshard.results import history
from accelshard.results.outcome import Outcome, allocation_of

_SECONDS_TO_EXIT = 300  # for Python, once pytest has cleaned up
_SECONDS_TO_STOP = 20  # execnet interrupts a worker after 5, and tries to end it after 15


class Event(NamedTuple):
    node: Node
    name: str  # xdist's, the worker loop's, or else "started", "closed" or "gone"
    details: dict[str, Any]


class Nodes:
    def __init__(self, config: pytest.Config, folder: Path) -> None:
        self.config, self.folder = config, folder
        self.events: SimpleQueue[Event] = SimpleQueue()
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
        """Suites give jobs to gw0 and its like, so those are workers that are sure to run cases."""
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

    def tend(self) -> None:
        for node in self.live.values():
            node.tend()

    def see_out(self) -> None:
        """After an interrupt or an error. A lease is freed only when its worker has gone."""
        for node in list(self.live.values()):
            node.command("stop")
            node.close(_SECONDS_TO_STOP)
            if not node.began:
                node.release(has_failed=False, peak=0)
        while self.live:
            self.tend()
            with suppress(Empty):
                if (event := self.events.get(timeout=0.25)).name == "gone":
                    event.node.release(has_failed=True, peak=0)
                else:
                    event.node.close(_SECONDS_TO_STOP)


class Node:
    def __init__(self, nodes: Nodes, name: str, worker: Worker, lease: HeldLease | None) -> None:
        self.name, self.worker, self.lease = name, worker, lease
        self.allocation = allocation_of(lease).encode()
        self.exit_file = str(nodes.folder / f"{name}.exit")
        self.xdists: Any = None  # the node that xdist's hooks know
        self.began = self.collecting_since = 0.0
        self.is_partial = False  # it collects only some of the files
        self.is_tentative = False  # it is a collector with only some of the devices
        self.is_in_case = False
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
        self._kill_at = float("inf")

    def start(self, settings: WorkerSettings, worker_input: object) -> None:
        self.began, self._input = time.monotonic(), worker_input
        model = self._nodes.specs[int(self.name[2:]) % len(self._nodes.specs)]
        settings = settings.replace(
            python=sys.executable,
            variables=model.env | settings.variables,
            leaks_file=str(self._leaks_file),
        )
        file = self._nodes.folder / f"{self.name}.settings"  # since any user can read arguments
        file.write_text(settings.encode())
        spec: Any = execnet.XSpec(str(model))
        spec.id = self.name
        spec.python = shlex.join(
            [*children.command(supervise_worker, str(file)), PYTHONS_ARGUMENTS]
        )
        threading.Thread(target=self._live, args=[spec], name=self.name, daemon=True).start()

    def _live(self, spec: Any) -> None:
        """In a thread, for as long as the worker's parent runs."""
        try:
            self._gateway = self._nodes.manager.group.makegateway(spec)
            self._pid = self._gateway._rinfo().pid
            self._tell(("started", {}))
        except Exception as error:  # whatever it was, the main thread must hear of the end
            self._tell(("errordown", {"error": error}))
            self._tell(("closed", {}))
        status = None
        if self._gateway:
            status = self._gateway._io.wait()
            self._gateway.join()  # so that "gone" comes after all that the worker sent
        self._tell(("gone", {"status": status}))

    def _tell(self, event: tuple[str, dict[str, Any]]) -> None:
        name, details = event
        details.pop("node", None)
        self._nodes.events.put(Event(self, name, details))

    def handle(self, event: Event) -> None:
        match event.name:
            case "started":
                self._set_up()
            case "workerready":
                self.collecting_since = time.monotonic()
                known = {"id": self.name, "spec": self._gateway.spec}
                self.xdists.workerinfo = event.details["workerinfo"] | known
                self._nodes.config.hook.pytest_testnodeready(node=self.xdists)
            case "collectreport":
                self.collect_reports.append(event.details["rep"])
            case "closed":  # and no sooner, since execnet interrupts a clean-up after 5 s
                self.close(_SECONDS_TO_EXIT)

    def _set_up(self) -> None:
        if self.lease:
            self.lease.assign(self._gateway._io.popen.pid)
        config = self._nodes.config
        config.hook.pytest_xdist_newgateway(gateway=self._gateway)
        self.xdists = _Controller(self._nodes.manager, self._gateway, config, self._tell)
        self.xdists.workerinput.update({WORKER_INPUT: self._input, EXIT_FILE: self.exit_file})
        with suppress(OSError):  # here and below: it has died, and "gone" will say so
            self.xdists.setup()
            for name in self._early_commands:
                self.command(name)

    def command(self, name: str, **details: Any) -> None:
        if not hasattr(self.xdists, "channel"):
            self._early_commands.append(name)
            return
        with suppress(OSError):
            self.xdists.sendcommand(name, **details)

    def close(self, patience: float) -> None:
        if self._gateway:
            self._kill_at = min(self._kill_at, time.monotonic() + patience)
            self._gateway.exit()

    def tend(self) -> None:
        if self.lease:
            self.lease.renew()
        if self._pid and time.monotonic() > self._kill_at:
            self._kill_at = float("inf")
            self.error = (
                f"it had not exited {_SECONDS_TO_EXIT} s after pytest ended, and was killed"
            )
            with suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)

    def release(self, has_failed: bool, peak: int) -> None:
        del self._nodes.live[self.worker]
        self.close(0)
        if lease := self.lease:
            leaks = int(self._leaks_file.read_text()) if self._leaks_file.exists() else 0
            has_failed = has_failed or any(outcome.has_failed for outcome in self.outcomes)
            outcome = Outcome.of_exit(int(has_failed), leaks).replace(peak=peak, is_measured=True)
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
