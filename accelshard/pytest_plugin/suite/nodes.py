"""A worker's process. All that reaches into xdist and execnet is in this file."""

from __future__ import annotations

import os
import shlex
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple

import execnet
import pytest
from xdist.workermanage import WorkerController

from accelshard.base import children
from accelshard.devices import sysfs
from accelshard.pytest_driver.worker_parent import (
    PYTHONS_ARGUMENTS,
    WorkerSettings,
    supervise_worker,
)
from accelshard.pytest_plugin import EXIT_FILE

_SECONDS_TO_EXIT = 20  # execnet interrupts a worker after 5, and tries to end it after 15


class Event(NamedTuple):
    node: Node
    name: str  # xdist's, or else "started" or "gone"
    details: dict[str, Any]


class Nodes:
    def __init__(self, config: pytest.Config, folder: Path) -> None:
        self.config, self.folder = config, folder
        self.events: SimpleQueue[Event] = SimpleQueue()
        self.specs: list[Any] = []
        self._started = 0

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

    @property
    def next_name(self) -> str:
        return f"gw{self._started}"

    def survey_file(self, name: str) -> Path:
        return self.folder / f"{name}.survey"

    def start(self, charge: WorkerSettings, worker_input: dict[str, Any]) -> Node:
        model = self.specs[self._started % len(self.specs)]
        node = Node(self, self.next_name, worker_input)
        self._started += 1
        charge = charge.replace(
            python=sys.executable,
            variables=model.env | charge.variables,
            leaks_file=str(node.leaks_file),
        )
        settings_file = self.folder / f"{node.name}.charge"  # since any user can read arguments
        settings_file.write_text(charge.encode())
        spec: Any = execnet.XSpec(str(model))
        spec.id = node.name
        spec.python = shlex.join(
            [*children.command(supervise_worker, str(settings_file)), PYTHONS_ARGUMENTS]
        )
        threading.Thread(target=node.live, args=[spec], name=node.name, daemon=True).start()
        return node


class Node:
    def __init__(self, nodes: Nodes, name: str, worker_input: dict[str, Any]) -> None:
        self.name = name
        self.leaks_file = nodes.folder / f"{name}.leaks"
        self.exit_file = str(nodes.folder / f"{name}.exit")
        self.survey_file = nodes.survey_file(name)
        self.was_killed = False  # by us
        self.xdists: Any = None  # the node that xdist's hooks know
        self._nodes, self._input = nodes, worker_input
        self._gateway: Any = None
        self._pid = 0  # the worker's, whose parent is the keeper
        self._must_shut_down = False
        self._kill_at = float("inf")

    def live(self, spec: Any) -> None:
        """In a thread, for as long as the keeper runs."""
        try:
            self._gateway = self._nodes.manager.group.makegateway(spec)
            self._pid = self._gateway._rinfo().pid
            self._tell(("started", {}))
        except Exception as error:  # whatever it was, the main thread must hear of the end
            self._tell(("errordown", {"error": error}))
        status = None
        if self._gateway:
            status = self._gateway._io.wait()
            self._gateway.join()  # so that "gone" comes after all that the worker sent
        self._tell(("gone", {"status": status}))

    def _tell(self, event: tuple[str, dict[str, Any]]) -> None:
        name, details = event
        details.pop("node", None)
        self._nodes.events.put(Event(self, name, details))

    def set_up(self) -> None:
        config = self._nodes.config
        config.hook.pytest_xdist_newgateway(gateway=self._gateway)
        self.xdists = WorkerController(self._nodes.manager, self._gateway, config, self._tell)
        self.xdists.workerinput.update(self._input | {EXIT_FILE: self.exit_file})
        with suppress(OSError):  # here and below: it has died, and "gone" will say so
            self.xdists.setup()
            if self._must_shut_down:
                self.xdists.shutdown()

    def introduce(self, worker_info: dict[str, Any]) -> None:
        self.xdists.workerinfo = worker_info | {"id": self.name, "spec": self._gateway.spec}
        self._nodes.config.hook.pytest_testnodeready(node=self.xdists)

    def run(self, places: list[int]) -> None:
        with suppress(OSError):
            self.xdists.send_runtest_some(places)

    def shut_down(self) -> None:
        """Once it has run all that it was sent."""
        self._must_shut_down = True
        if hasattr(self.xdists, "channel"):
            self.xdists.shutdown()

    def close(self) -> None:
        if self._gateway:
            self._kill_at = min(self._kill_at, time.monotonic() + _SECONDS_TO_EXIT)
            self._gateway.exit()

    def kill_if_overdue(self) -> None:
        if self._pid and time.monotonic() > self._kill_at:
            self._kill_at, self.was_killed = float("inf"), True
            with suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)

    @property
    def parents_pid(self) -> int:
        return int(self._gateway._io.popen.pid)

    @property
    def wants_a_core(self) -> bool:
        return not self._pid or ") R " in sysfs.read(f"/proc/{self._pid}/stat")

    @property
    def leaks(self) -> int:
        return int(self.leaks_file.read_text()) if self.leaks_file.exists() else 0
