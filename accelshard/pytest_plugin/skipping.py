"""Skipping the cases that the lease cannot serve, or that the project excludes here."""

from __future__ import annotations

from typing import Any

import pytest

from accelshard.base.errors import Error, counted
from accelshard.devices.device import Device
from accelshard.needs.need import ALL, UNSTATED, Need, percentage
from accelshard.pytest_plugin.cases import markers
from accelshard.pytest_plugin.cases.names import Names
from accelshard.rules.rules import CaseNeed, Exclusion
from accelshard.wrapper.inherited import InheritedLease

# Keywords, since those reach xdist's controller.
_SKIPPED, _CRAMPED = "accelshard_short_of_devices", "accelshard_only_one_device"
_EXCLUDED = pytest.StashKey[str]()
_FILES_NEED = pytest.StashKey[Need]()


def _skip(item: pytest.Item, reason: str) -> None:
    item.add_marker(pytest.mark.skip(reason=f"accelshard: {reason}"))


def _wants_several(item: pytest.Item, needs: list[Need]) -> bool:
    return bool(item.get_closest_marker(markers.JAX)) or any(need.gpus == ALL for need in needs)


class Excluding:
    def __init__(self, exclusions: list[Exclusion]) -> None:
        self._exclusions = exclusions

    @pytest.hookimpl(trylast=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        names = Names(session.items)
        for exclusion in self._exclusions:
            for glob in exclusion.cases:
                for item in names.matching(glob):
                    item.stash.setdefault(_EXCLUDED, exclusion.reason)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if _EXCLUDED in item.stash:
            _skip(item, f"excluded: {item.stash[_EXCLUDED]}")


class Shortfalls:
    """For a pytest that has one lease for all its cases."""

    def __init__(self, inherited: InheritedLease, rules: tuple[CaseNeed, ...]) -> None:
        self._rules = rules
        self._devices = inherited.leased_devices()
        self._leased = inherited.need()
        self._cases: dict[str, set[str]] = {_SKIPPED: set(), _CRAMPED: set()}

    @pytest.hookimpl(trylast=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        names = Names(session.items)
        for rule in self._rules:
            for item in names.covered_by(rule.cases, rule.markers):
                item.stash[_FILES_NEED] = rule.need.over(item.stash.get(_FILES_NEED, UNSTATED))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        try:
            needs = list(map(markers.need_of, item.iter_markers(markers.OURS)))
            if _FILES_NEED in item.stash:
                marked = markers.joint_need(markers.ours_nearest_first(item))
                needs.append(marked.over(item.stash[_FILES_NEED]))
        except Error as error:
            raise pytest.fail.Exception(f"accelshard: {error}", pytrace=False) from None
        if _EXCLUDED in item.stash:
            return
        if reason := self._shortfall_of(needs, self._devices):
            mended = [device.mended(0) for device in self._devices]
            if not self._shortfall_of(needs, mended):
                faults = "; ".join(f"{d.title}: {d.trouble}" for d in self._devices if d.trouble)
                raise pytest.fail.Exception(f"accelshard: {faults}", pytrace=False)
            item.keywords[_SKIPPED] = True
            _skip(item, reason)
        elif len(self._devices) == 1 and _wants_several(item, needs):
            item.keywords[_CRAMPED] = True

    def _shortfall_of(self, needs: list[Need], devices: list[Device]) -> str:
        return next(filter(None, (self._shortfall(need, devices) for need in needs)), "")

    def _shortfall(self, need: Need, devices: list[Device]) -> str:
        needed = 1 if need.gpus == ALL else need.count
        if len(devices) < needed:
            return f"needs {counted(needed, 'device')}, and the lease has {len(devices)}"
        for device in devices:
            if objection := need.objection(device):
                return f"{device.name} is {objection}"
            if need.states_size and need.share(device) > self._leased.share(device):
                wanted = percentage(need.share(device))
                held = percentage(self._leased.share(device))
                return f"needs {wanted} of a device, and the lease has {held}"
        return ""

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        for keyword, cases in self._cases.items():
            if keyword in report.keywords:
                cases.add(report.nodeid)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        parts = []
        if skipped := self._cases[_SKIPPED]:
            parts.append(f"{counted(len(skipped), 'case')} skipped for lack of devices")
        if cramped := self._cases[_CRAMPED]:
            parts.append(f"{counted(len(cramped), 'multi-device case')} had only one device")
        if parts:
            terminalreporter.write_line(
                f"accelshard: warning: {', and '.join(parts)}; "
                "`accelshard pytest` gives each case the devices that it asks for",
                yellow=True,
            )
