"""Skipping the cases that the lease cannot serve, or that the project excludes here."""

from __future__ import annotations

from typing import Any

import pytest

from accelshard.devices.device import Device
from accelshard.errors import Error, counted
from accelshard.needs.need import ALL, Need
from accelshard.needs.resolver import resolve
from accelshard.needs.spelling import parse_need
from accelshard.pytest_plugin.names import Names
from accelshard.run.settings import Settings

_SHORT_OF_DEVICES = "accelshard_short_of_devices"  # a keyword, since those reach xdist's controller


def _need(mark: pytest.Mark) -> Need:
    if mark.args or mark.kwargs.keys() - {"gpus", "vendor", "min_capability"}:
        raise Error(
            "the accelerator marker takes only gpus=, vendor= and min_capability=",
            "remove the rest",
        )
    settings = {k.replace("_", "-"): v for k, v in mark.kwargs.items() if v is not None}
    stated = parse_need(settings, lambda key: f"the accelerator marker's {key.replace('-', '_')}")
    return resolve(marker=stated)


class Skipping:
    def __init__(self, devices: list[Device], settings: Settings) -> None:
        self._devices = devices
        self._exclusions = list(settings.rules.exclusions_for(settings.target, devices))
        self._excluded: dict[str, str] = {}
        self._short_of_devices: set[str] = set()

    @pytest.hookimpl(trylast=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        names = Names(session.items)
        for exclusion in self._exclusions:
            for glob in exclusion.cases:
                for item in names.matching(glob):
                    self._excluded.setdefault(item.nodeid, f"excluded: {exclusion.reason}")

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        try:
            needs = [_need(mark) for mark in item.iter_markers("accelerator")]
        except Error as error:
            raise pytest.fail.Exception(f"accelshard: {error}", pytrace=False) from None
        wants_several = any(need.count > 1 or need.gpus == ALL for need in needs)
        if len(self._devices) == 1 and (
            wants_several or item.get_closest_marker("multiaccelerator")
        ):
            item.keywords[_SHORT_OF_DEVICES] = True
        reasons = [self._excluded.get(item.nodeid), *map(self._shortfall, needs)]
        if reason := next(filter(None, reasons), None):
            item.add_marker(pytest.mark.skip(reason=f"accelshard: {reason}"))

    def _shortfall(self, need: Need) -> str:
        needed = 1 if need.gpus == ALL else need.count
        if len(self._devices) < needed:
            return f"needs {counted(needed, 'device')}, and the lease has {len(self._devices)}"
        for device in self._devices:
            if objection := need.objection(device):
                return f"{device.name} is {objection}"
        return ""

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if _SHORT_OF_DEVICES in report.keywords:
            self._short_of_devices.add(report.nodeid)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._short_of_devices:
            cases = counted(len(self._short_of_devices), "multi-device case")
            terminalreporter.write_line(
                f"accelshard: warning: {cases} ran or skipped with one device; "
                "run them under `accelshard exec --gpus 2` or `--gpus all`",
                yellow=True,
            )
