"""In a shard: stores pytest's reports, from which `replay` makes one HTML or JSON file for all."""

from __future__ import annotations

import json
import os
import sys
import warnings
from collections.abc import Generator
from typing import Any

import pytest

from accelshard.merging.requests import Reports
from accelshard.pytest_plugin.journaling import Journaling

_METADATA = "pytest_metadata.plugin"
_PLUGINS = (_METADATA, "pytest_html.plugin", "pytest_jsonreport.plugin")
_OPTIONS = ("css", "self_contained_html", "tbstyle", "json_report_")  # how their names begin
_SETTINGS = ("initial_sort", "max_asset_filename_length", "render_collapsed")  # pytest-html's
_HOOKS = ("pytest_html_", "pytest_json_")
_encode = json.JSONEncoder(default=str, skipkeys=True).encode  # a suite may mock json.dumps


def own_python() -> dict[str, Any]:
    """Give the fields of a request by which the top process starts a pytest like this one."""
    variables = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    variables |= {name: value for name, value in os.environ.items() if name == "COVERAGE_RCFILE"}
    return {"python": sys.executable, "folder": os.getcwd(), "variables": variables}


def setting(config: pytest.Config, name: str) -> Any:
    try:
        return config.getini(name)
    except ValueError:  # its plugin is not there, or is too old to have it
        return None


class ReportLog:
    def __init__(self, config: pytest.Config, journal: Journaling, shard_folder: str) -> None:
        self._config, self._journal = config, journal
        self._path = journal.file_beside(shard_folder, "reports")
        self._file = self._path.open("w", buffering=1)
        config.add_cleanup(self._file.close)

    def _write(self, **event: object) -> None:
        if not self._file.closed:
            self._file.write(f"{_encode(event)}\n")

    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_collection(self) -> Generator[None, None, None]:
        config, plugins = self._config, self._config.pluginmanager.get_plugins()
        loaded = [name for name in _PLUGINS if sys.modules.get(name, self) in plugins - {self}]
        metadata = getattr(sys.modules.get(_METADATA), "metadata_key", None)
        callers = [hook for name, hook in vars(config.hook).items() if name.startswith(_HOOKS)]
        hooked = (each.plugin for caller in callers for each in caller.get_hookimpls())
        setup = {
            "root": str(config.rootpath),
            "plugins": loaded,
            "options": {
                k: v
                for k, v in vars(config.option).items()
                if k.startswith(_OPTIONS) and k != "json_report_file"
            },
            "settings": {k: value for k in _SETTINGS if (value := setting(config, k)) is not None},
            "metadata": config.stash.get(metadata, {}) if metadata else {},
            "hooks": {each.__file__: each.__name__ for each in hooked if hasattr(each, "__file__")},
        }
        self._journal.add(Reports(path=str(self._path), setup=_encode(setup), **own_python()))
        yield

    @pytest.hookimpl(tryfirst=True)  # pytest-html changes them
    def pytest_runtest_logreport(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        fields = self._config.hook.pytest_report_to_serializable(config=self._config, report=report)
        self._write(report={name: value for name, value in fields.items() if name != "node"})

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self.pytest_runtest_logreport(report)

    def pytest_deselected(self, items: list[pytest.Item]) -> None:
        self._write(deselected=len(items))

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        each = warning_message
        self._write(
            warning=[when, each.message, each.category.__name__, each.filename, each.lineno]
        )
