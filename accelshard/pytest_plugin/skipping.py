"""Skips the cases that the project excludes here, or that this process's lease cannot serve."""

from __future__ import annotations

from typing import Any

import pytest

from accelshard.base.errors import Error, counted
from accelshard.devices.device import Device
from accelshard.needs.need import ALL, Need, percentage
from accelshard.pool.fit import FAULT, Misfit, fit
from accelshard.pool.placement import Ticket
from accelshard.pytest_plugin.cases.names import Names
from accelshard.pytest_plugin.cases.requirements import Requirements, requirements_of
from accelshard.rules.rules import CaseNeed, Exclusion
from accelshard.wrapper.inherited import InheritedLease

# Keywords, since those reach xdist's controller.
_SKIPPED, _CRAMPED = "accelshard_short_of_devices", "accelshard_only_one_device"
_EXCLUDED = pytest.StashKey[str]()


def _skip(item: pytest.Item, reason: str) -> None:
    item.add_marker(pytest.mark.skip(reason=f"accelshard: {reason}"))


def _failure(reason: str) -> BaseException:
    return pytest.fail.Exception(f"accelshard: {reason}", pytrace=False)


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
        self._requirements: dict[pytest.Item, Requirements] = {}
        self._cases: dict[str, set[str]] = {_SKIPPED: set(), _CRAMPED: set()}

    def _read(self, items: list[pytest.Item]) -> None:
        needs = [(rule.cases, rule.markers) for rule in self._rules]
        self._requirements |= requirements_of(items, needs, ())

    @pytest.hookimpl(trylast=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._read(session.items)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if item not in self._requirements:  # a plugin made it after collection
            self._read([item])
        required = self._requirements[item]
        if required.mistake:
            raise _failure(required.mistake)
        if _EXCLUDED in item.stash or not required.says_anything:
            return
        need = required.stated_need(self._rules)
        need = need.replace(gpus=need.count if required.has_stated_need else 0)
        if isinstance(misfit := fit(need, self._devices, self._ticket), Misfit):
            if misfit.cause == FAULT:
                raise _failure(misfit.reason)
            item.keywords[_SKIPPED] = True
            _skip(item, misfit.reason)
        elif len(self._devices) == 1 and (required.is_multi or need.gpus == ALL):
            item.keywords[_CRAMPED] = True

    def _ticket(self, need: Need, devices: list[Device]) -> Ticket:
        """A case is shown all of the lease's devices, so each of them must suit it."""
        fix = "ask for more"
        needed = 1 if need.gpus == ALL else need.count
        if len(devices) < needed:
            cause = f"needs {counted(needed, 'device')}, and the lease has {len(devices)}"
            raise Error(cause, fix)
        for device in devices:
            if objection := need.objection(device):
                raise Error(f"{device.name} is {objection}", fix)
            if need.states_size and need.share(device) > self._leased.share(device):
                wanted, held = (percentage(each.share(device)) for each in (need, self._leased))
                raise Error(f"needs {wanted} of a device, and the lease has {held}", fix)
        return Ticket(count=len(devices), acceptable=need.shares(devices))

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
