"""Under Bazel, tells `accelshard bazel test` of the cases that the target's lease cannot serve."""

from __future__ import annotations

import pytest

from accelshard.pytest_plugin.journaling import LEFT_OUT, SHORTFALL
from accelshard.results import bazel_warnings
from accelshard.results.bazel_warnings import Shortfall


class ShortfallWarnings:
    def __init__(self, warnings_file: str, devices: int) -> None:
        self._file, self._devices = warnings_file, devices
        self._cases: dict[str, list[str]] = {}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if shortfall := getattr(report, SHORTFALL, ""):
            self._cases.setdefault(shortfall, []).append(report.nodeid)
        elif not (hasattr(report, LEFT_OUT) or hasattr(report, "wasxfail")):
            self._note_own_skip(report)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._note_own_skip(report)

    def _note_own_skip(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        """Note a case that skipped itself, perhaps for lack of devices."""
        if report.skipped and self._devices:
            shortfall = Shortfall(skipped_on=self._devices).encode()
            self._cases.setdefault(shortfall, []).append(report.nodeid)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        lines = [
            Shortfall.decode(shortfall).replace(cases=tuple(cases)).line
            for shortfall, cases in self._cases.items()
        ]
        try:
            if lines:
                bazel_warnings.warn(self._file, lines)
        except OSError as error:  # nobody would count those cases
            pytest.exit(f"accelshard: cannot write {self._file}: {error.strerror}", 1)
