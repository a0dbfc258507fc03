"""Skipping the cases that the lease cannot serve, or that the project excludes here."""

from __future__ import annotations

from typing import Any

import pytest

from accelshard.devices.device import Device
from accelshard.errors import Error, counted
from accelshard.pool.request import ALL, Request, parse_setting
from accelshard.pytest_plugin.names import is_named
from accelshard.rules.rules import rules_for_test

_SHORT_OF_DEVICES = "accelshard_short_of_devices"  # a keyword, since those reach xdist's controller


def _request(mark: pytest.Mark) -> Request:
    if mark.args or mark.kwargs.keys() - {"gpus", "vendor", "min_capability"}:
        raise Error(
            "the accelerator marker takes only gpus=, vendor= and min_capability=",
            "remove the rest",
        )
    fields: dict[str, Any] = {}
    for key, value in mark.kwargs.items():
        if value is not None:
            fields |= parse_setting(key.replace("_", "-"), value, f"the accelerator marker's {key}")
    return Request(**fields)


class Requirements:
    def __init__(self, devices: list[Device], environ: dict[str, str]) -> None:
        self._devices = devices
        rules = rules_for_test(environ)
        self._exclusions = list(rules.exclusions_for(environ.get("TEST_TARGET", ""), devices))
        self._short_of_devices: set[str] = set()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        try:
            requests = [_request(mark) for mark in item.iter_markers("accelerator")]
        except Error as error:
            raise pytest.fail.Exception(f"accelshard: {error}", pytrace=False) from None
        wants_several = any(request.gpus > 1 or request.gpus == ALL for request in requests)
        if len(self._devices) == 1 and (
            wants_several or item.get_closest_marker("multiaccelerator")
        ):
            item.keywords[_SHORT_OF_DEVICES] = True
        reasons = [f"excluded: {e.reason}" for e in self._exclusions if is_named(item, e.cases)]
        if reasons := reasons + list(filter(None, map(self._shortfall, requests))):
            item.add_marker(pytest.mark.skip(reason=f"accelshard: {reasons[0]}"))

    def _shortfall(self, request: Request) -> str:
        needed = 1 if request.gpus == ALL else request.gpus
        if len(self._devices) < needed:
            return f"needs {counted(needed, 'device')}, and the lease has {len(self._devices)}"
        for device in self._devices:
            if objection := request.objection(device):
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
