"""In a shard: stores pytest's reports, from which `replay` makes one HTML or JSON file for all."""

from __future__ import annotations

import json
import sys
import warnings
from collections.abc import Generator

import pytest

from accelshard.merging.requests import REPORT_HOOKS, Reports, own_python
from accelshard.pytest_plugin.ini import ini_value
from accelshard.pytest_plugin.journaling import Journaling

_METADATA = "pytest_metadata.plugin"
_PLUGINS = (_METADATA, "pytest_html.plugin", "pytest_jsonreport.plugin")
_OPTIONS = ("css", "self_contained_html", "tbstyle", "json_report_")  # how their names begin
_SETTINGS = ("initial_sort", "max_asset_filename_length", "render_collapsed")  # pytest-html's
_encode = json.JSONEncoder(default=str, skipkeys=True).encode  # a suite may mock json.dumps


class ReportLog:
    def __init__(self, config: pytest.Config, journal: Journaling, shard_folder: str) -> None:
        self._config, self._journal = config, journal
        self._path = journal.file_beside(shard_folder, "reports")
        self._file = self._path.open("w", buffering=1)
        config.add_cleanup(self._file.close)
        self._note_setup()  # so that even a crash before collection replaces an earlier report

    def _write(self, **event: object) -> None:
        if not self._file.closed:
            self._file.write(f"{_encode(event)}\n")

    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_collection(self) -> Generator[None, None, None]:
        self._note_setup()  # conftests have added their metadata by now
        yield

    def _note_setup(self) -> None:
        config, plugins = self._config, self._config.pluginmanager.get_plugins()
        loaded = [name for name in _PLUGINS if name in sys.modules and sys.modules[name] in plugins]
        metadata = getattr(sys.modules.get(_METADATA), "metadata_key", None)
        callers = [
            hook for name, hook in vars(config.hook).items() if name.startswith(REPORT_HOOKS)
        ]
        hooked = (each.plugin for caller in callers for each in caller.get_hookimpls())
        setup = {
            "root": str(config.rootpath),
            "plugins": loaded,
            "options": {
                k: v
                for k, v in vars(config.option).items()
                if k.startswith(_OPTIONS) and k != "json_report_file"
            },
            "settings": {
                k: value for k in _SETTINGS if (value := ini_value(config, k)) is not None
            },
            "metadata": config.stash.get(metadata, {}) if metadata else {},
            "hooks": {each.__file__: each.__name__ for each in hooked if hasattr(each, "__file__")},
        }
        self._journal.add(Reports(path=str(self._path), setup=_encode(setup), **own_python()))

    def _write_report(
        self, report: pytest.TestReport | pytest.CollectReport, **more: object
    ) -> None:
        fields = self._config.hook.pytest_report_to_serializable(config=self._config, report=report)
        self._write(report={name: each for name, each in fields.items() if name != "node"}, **more)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> Generator[None, None, None]:
        # pytest-html changes a case's reports as it sees the last. pytest fails a call for its
        # subtests only as it logs it.
        if report.when == "teardown":
            self._write_report(report)
        yield
        if report.when != "teardown":
            self._write_report(report)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        nodes = report.result if self._config.getoption("json_report", False) else ()
        listed = [[type(n).__name__, n.nodeid, getattr(n, "location", None)] for n in nodes or ()]
        self._write_report(report, nodes=listed)

    def pytest_deselected(self, items: list[pytest.Item]) -> None:
        self._write(deselected=len(items))

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        each = warning_message
        self._write(
            warning=[when, each.message, each.category.__name__, each.filename, each.lineno]
        )
