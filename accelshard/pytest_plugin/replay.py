"""The plugin of a pytest that has no cases, and shows its other plugins the shards' reports.

So each writes its own file, as it would have for the whole suite. `merging.replay` starts it.
"""

from __future__ import annotations

import importlib.util
import json
import sys
import time
import warnings
from collections.abc import Generator, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pytest

from accelshard.merging.requests import REPORT_HOOKS
from accelshard.results.outcome import ERROR, SKIPPED

_PLAN: dict[str, Any] = json.load(sys.stdin)


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> None:
    vars(config.option).update(_PLAN["options"])


@pytest.hookimpl(hookwrapper=True)
def pytest_sessionstart(session: pytest.Session) -> Generator[None, None, None]:
    config = session.config
    if metadata := getattr(sys.modules.get("pytest_metadata.plugin"), "metadata_key", None):
        config.stash[metadata] = _PLAN["metadata"]
    for file, name in _PLAN["hooks"].items():
        config.pluginmanager.register(_report_hooks_in(file, name))
    began = time.time() - _PLAN["seconds"]
    with pytest.MonkeyPatch.context() as patch:  # plugins note the time now
        patch.setattr(time, "time", lambda: began)
        yield


def _report_hooks_in(file: str, name: str) -> object:
    """Take only the hooks that shape a report. A conftest's others have had their turn."""
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec
    assert spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    hooks = {
        key: staticmethod(hook)
        for key, hook in vars(module).items()
        if key.startswith(REPORT_HOOKS)
    }
    return type("ReportHooks", (), hooks)()


def pytest_collection() -> bool:
    return True


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session: pytest.Session) -> bool:
    hook, seen = session.config.hook, set()
    session.testscollected = _PLAN["collected"]
    for number, (file, own_cases) in enumerate(_PLAN["logs"].items()):
        deselected = 0
        for event in map(json.loads, Path(file).read_text().split("\n")[:-1]):
            deselected += event.get("deselected", 0)
            if fields := event.get("report"):
                report = _report_of(session.config, fields)
                if isinstance(report, pytest.TestReport):
                    if report.nodeid not in _PLAN["unwritten"]:
                        hook.pytest_runtest_logreport(report=report)
                elif report.nodeid not in seen:  # every shard collects every file
                    seen.add(report.nodeid)
                    report.result = [_node(*fields) for fields in event["nodes"]]
                    hook.pytest_collectreport(report=report)
            elif (warning := event.get("warning")) and (warning[0] == "runtest" or not number):
                _warn(session.config, *warning)
        if not number:  # it has deselected the other shards' cases too
            by_filters = deselected + own_cases - session.testscollected
            hook.pytest_deselected(items=[SimpleNamespace()] * max(by_filters, 0))
    for name, fields in _PLAN["unwritten"].items():
        for report in _made_up(name, *fields):
            hook.pytest_runtest_logreport(report=report)
    return True


def _report_of(config: pytest.Config, fields: dict[str, Any]) -> Any:
    if isinstance(fields["longrepr"], list):  # a skip's, which was a tuple
        fields["longrepr"] = tuple(fields["longrepr"])
    return config.hook.pytest_report_from_serializable(config=config, data=fields)


def _node(kind: str, node_id: str, location: list[object] | None) -> object:
    return type(kind, (), {"nodeid": node_id} | ({"location": location} if location else {}))()


def _warn(config: pytest.Config, when: str, text: str, kind: str, file: str, line: int) -> None:
    message = warnings.WarningMessage(text, type(kind, (Warning,), {}), file, line)
    details = {"warning_message": message, "when": when, "nodeid": "", "location": None}
    config.hook.pytest_warning_recorded.call_historic(kwargs=details)


def _made_up(name: str, result: Any, text: str, seconds: float) -> Iterator[pytest.TestReport]:
    """Give reports for a case whose shard ended before it did."""
    location = name.partition("::")[0], 0, name
    why = (location[0], 0, text) if result == SKIPPED else text
    if result == ERROR:
        yield pytest.TestReport(name, location, {}, "failed", why, "setup", duration=seconds)
    else:
        yield pytest.TestReport(name, location, {}, result, why, "call", duration=seconds)
    yield pytest.TestReport(name, location, {}, "passed", None, "teardown")


@pytest.hookimpl(hookwrapper=True)
def pytest_sessionfinish(session: pytest.Session) -> Generator[None, None, None]:
    is_sound = session.exitstatus != pytest.ExitCode.INTERNAL_ERROR
    session.exitstatus = _PLAN["status"]
    yield
    session.exitstatus = pytest.ExitCode.OK if is_sound else pytest.ExitCode.INTERNAL_ERROR
