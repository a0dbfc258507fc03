"""Skips the cases that the project excludes here, or that this process's lease cannot serve."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

import pytest

from accelshard.base.errors import Error, counted
from accelshard.devices import Device
from accelshard.needs import ALL, Need, percentage
from accelshard.pool.fit import CHOICE, HARDWARE, Misfit, fit
from accelshard.pool.placement import Ticket
from accelshard.pytest_plugin.cases.names import Names
from accelshard.pytest_plugin.cases.requirements import (
    Requirements,
    read_markers,
    requirements_of,
    selectors_of,
)
from accelshard.pytest_plugin.journaling import LEFT_OUT, SHORTFALL
from accelshard.results.bazel_warnings import Shortfall
from accelshard.rules import CaseNeed, Exclusion
from accelshard.wrapper.inherited import InheritedLease

# Keywords, since those reach xdist's main process.
_ONE_DEVICE, _UNCHECKED = "accelshard_only_one_device", "accelshard_memory_unchecked"
_EXCLUDED = pytest.StashKey[str]()
_MISFIT, _SHORTFALL = pytest.StashKey[Misfit](), pytest.StashKey[str]()


def leave_out(item: pytest.Item, misfit: Misfit, require_all: bool = False) -> None:
    """Skip or fail a case that is being set up, in a way that every plugin sees."""
    item.stash[_MISFIT] = misfit
    _note_shortfall(item, misfit.shortfall)
    if refusal := objection_to(misfit, require_all):
        raise _failure(refusal)
    item.add_marker(pytest.mark.skip(reason=f"accelshard: {misfit.reason}"))


def _note_shortfall(item: pytest.Item, shortfall: str) -> None:
    if shortfall and not item.get_closest_marker("skip"):  # with which no lease would run it
        item.stash[_SHORTFALL] = shortfall


def is_left_out(item: pytest.Item) -> bool:
    return _MISFIT in item.stash


def objection_to(misfit: Misfit, require_all: bool) -> str:
    """Say why a case that is left out is an error, or give "" if it is only skipped."""
    if misfit.cause == HARDWARE:
        return f"{misfit.reason}, and --require-all is set" if require_all else ""
    return "" if misfit.cause == CHOICE else misfit.reason


def _failure(reason: str) -> BaseException:
    return pytest.fail.Exception(f"accelshard: {reason}", pytrace=False)


class Reasons:
    """Adds to a case's report why it was left out, for the journal in the main process."""

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, None]:
        result = yield
        if is_left_out(item) and (report := result.get_result()).when == "setup":
            setattr(report, LEFT_OUT, (item.stash[_MISFIT].cause, item.stash[_MISFIT].reason))
        if _SHORTFALL in item.stash and (report := result.get_result()).when == "setup":
            setattr(report, SHORTFALL, item.stash[_SHORTFALL])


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
            leave_out(item, Misfit(cause=CHOICE, reason=f"excluded: {item.stash[_EXCLUDED]}"))


class LeaseCheck:
    """Leaves out, or warns of, the cases that need more than the one lease of their pytest."""

    def __init__(self, inherited: InheritedLease, rules: tuple[CaseNeed, ...]) -> None:
        self._rules, self._lease = rules, inherited
        self._devices = inherited.leased_devices()
        self._leased = inherited.need()
        self._requirements: dict[pytest.Item, Requirements] = {}
        self._cases: dict[str, set[str]] = {_ONE_DEVICE: set(), _UNCHECKED: set()}
        self._skipped: set[str] = set()

    @pytest.hookimpl(trylast=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        if needs := selectors_of(self._rules):
            self._requirements = requirements_of(session.items, needs, ())

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        # The markers are read now, since a hook may have added one after collection.
        by_rules = self._requirements.get(item, Requirements())
        required = read_markers(item)._replace(
            needs=by_rules.needs, is_sized_by_rule=by_rules.is_sized_by_rule
        )
        if required.mistake:
            raise _failure(required.mistake)
        if _EXCLUDED in item.stash or not required.says_anything:
            return
        stated = required.stated_need(self._rules)
        need = stated.replace(gpus=stated.count if required.has_stated_need else 0)
        wants_all = need.gpus == ALL or (required.is_multi and stated.gpus is None)
        wanted = stated.replace(gpus=ALL) if wants_all else need
        shortfall = Shortfall(need=wanted.encode(), fewest=2 if required.is_multi else 1)
        if wants_all and self._lease.require_all:  # then a part of the host will not do
            need = need.replace(gpus=max(self._lease.widest, 2 if required.is_multi else 1))
        if isinstance(misfit := fit(need, self._devices, self._ticket), Misfit):
            misfit = misfit.replace(shortfall=shortfall.encode())
            leave_out(item, misfit, bool(self._lease.require_all))
            return
        if len(self._devices) == 1 and wants_all:
            _note_shortfall(
                item, shortfall.replace(fewest=2, is_optional=not required.is_multi).encode()
            )
        if len(self._devices) == 1 and (required.is_multi or wants_all):
            item.keywords[_ONE_DEVICE] = True
        if self._lease.strict_memory and self._is_held_to_more_than(need):
            item.keywords[_UNCHECKED] = True

    def _is_held_to_more_than(self, need: Need) -> bool:
        """Say whether --strict-memory, which judges the whole lease, allows more than `need`."""
        if not (need.states_memory and need.count):
            return False
        limit = self._leased.stated_bytes(self._devices)
        return not 0 < limit <= need.stated_bytes(self._devices)

    def _ticket(self, need: Need, devices: list[Device]) -> Ticket:
        """Raise Error unless each of the lease's devices suits a case, since it sees them all."""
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
        if report.skipped and getattr(report, LEFT_OUT, [CHOICE])[0] == HARDWARE:
            self._skipped.add(report.nodeid)
        for keyword, cases in self._cases.items():
            if keyword in report.keywords:
                cases.add(report.nodeid)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        parts = []
        if skipped := self._skipped:
            parts.append(f"{counted(len(skipped), 'case')} skipped for lack of devices")
        if on_one_device := self._cases[_ONE_DEVICE]:
            parts.append(f"{counted(len(on_one_device), 'multi-device case')} had only one device")
        if parts:
            terminalreporter.write_line(
                f"accelshard: warning: {', and '.join(parts)}; "
                "`accelshard pytest` gives each case the devices that it asks for",
                yellow=True,
            )
        if unchecked := self._cases[_UNCHECKED]:
            terminalreporter.write_line(
                f"accelshard: warning: --strict-memory cannot check the memory that "
                f"{counted(len(unchecked), 'case')} stated, since here all cases share one lease; "
                "`accelshard pytest --strict-memory` checks each case",
                yellow=True,
            )
