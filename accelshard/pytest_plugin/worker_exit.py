"""How a worker ended after its last report. xdist does not look, where plain pytest would fail."""

from __future__ import annotations

import signal
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

import pytest

from accelshard.base.errors import outcome
from accelshard.base.record import Record
from accelshard.pytest_plugin import EXIT_FILE


class _Exit(Record):
    status_from_hook: int = 0  # a failing one that the worker had not reported
    traceback: str = ""


def note(exit_file: str, result: Any, reported_status: int | None) -> None:
    """In the worker, store what its whole pytest gave or raised."""
    try:
        status = int(result.get_result() or 0)
        ending = _Exit(status_from_hook=0 if status == reported_status else status)
    except KeyboardInterrupt:
        return
    except BaseException:
        ending = _Exit(traceback=traceback.format_exc())
    with suppress(Exception):  # the suite may have mocked anything
        Path(exit_file).write_text(ending.encode())


def fault_in(exit_file: str, status: int | None, has_run: bool) -> str:
    """Say how the worker failed, or give "". `status` is its process's, or None if we killed it."""
    file = Path(exit_file)
    if not file.exists():  # it crashed as it cleaned up, or was interrupted
        return outcome(status) if status and status not in (1, -signal.SIGINT) else ""
    ending = _Exit.decode(file.read_text())
    if ending.status_from_hook and has_run:
        advice = "if it judges the whole run, have it skip workers, which have `config.workerinput`"
        return f"a hook set its exit status to {ending.status_from_hook}; {advice}"
    return ending.traceback or (outcome(status) if status else "")


class WorkerExits:
    """Fails a session in which one of the workers that xdist started failed outside any case."""

    def __init__(self, journal_path: str) -> None:
        self._prefix = journal_path
        self._nodes: list[Any] = []
        self._errors: dict[Any, str] = {}  # by node, unless a case was blamed
        self._have_run: set[Any] = set()

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        if (spec := node.gateway.spec).popen and not spec.via:  # a process of this host
            node.workerinput[EXIT_FILE] = f"{self._prefix}.{node.gateway.id}"
            self._nodes.append(node)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any, error: object) -> None:
        if error:
            self._errors[node] = str(error)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._have_run.add(node := getattr(report, "node", None))
        if report.when not in ("setup", "call", "teardown") and node in self._nodes:
            self._nodes.remove(node)  # it crashed in this case, which fails or is run again

    @pytest.hookimpl(tryfirst=True)  # before the reports are written
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        has_passed = session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)
        if not (self._nodes and has_passed):
            return
        xdist: Any = session.config.pluginmanager.get_plugin("dsession")
        for node in self._nodes:  # xdist would interrupt a clean-up after 5 s
            node.shutdown()
            with suppress(EOFError, node.channel.RemoteError):
                node.channel.waitclose()
        kills_at = time.monotonic() + xdist.nodemanager.EXIT_TIMEOUT
        xdist.nodemanager.teardown_nodes()
        may_have_killed = time.monotonic() >= kills_at
        for node in self._nodes:
            status = node.gateway._io.popen.poll()
            status = None if may_have_killed and status == -signal.SIGKILL else status
            fault = fault_in(node.workerinput[EXIT_FILE], status, node in self._have_run)
            if fault := fault or (self._errors.get(node, "") if status else ""):
                text = f"accelshard: a worker failed outside any case: {fault}"
                report = pytest.CollectReport(node.gateway.id, "failed", text, [])
                session.config.hook.pytest_collectreport(report=report)
                session.exitstatus = pytest.ExitCode.TESTS_FAILED
