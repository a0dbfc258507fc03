"""In a worker: what it can tell of its own state after a case, for the main process to judge."""

from __future__ import annotations

import os
from collections.abc import Callable, Generator
from contextlib import suppress
from os import environ
from typing import Any

import pytest

from accelshard.devices.masks import mask_variables
from accelshard.pytest_plugin.suite.context import fault_of_contexts, sticky_error_in
from accelshard.wrapper.launch import original_environment

Masks = dict[str, str | None]


def words_of(report: pytest.TestReport) -> str:
    """Its exceptions and its output. The source code in a traceback may only mention a message."""
    chain = getattr(report.longrepr, "chain", None) or ()
    messages = [crash.message for _, crash, _ in chain if crash] or [report.longreprtext]
    return "\n".join([*messages, *(text for _, text in report.sections)])


class SelfCheck:
    def __init__(self, tell: Callable[..., None]) -> None:
        self._tell = tell
        leased = original_environment()
        self._masks: Masks = {name: leased[name] for name in mask_variables() if name in leased}
        self._changed: Masks = {}
        self._has_fixture_changed_masks = self._has_failed = False
        self._sticky_error = ""

    def changed_masks(self) -> Masks:
        return {n: now for n, then in self._masks.items() if (now := environ.get(n)) != then}

    def adopt_masks(self) -> Masks:
        """Give what conftests and imports have changed, for which no case is to blame."""
        changed = self.changed_masks()
        self._masks |= changed
        return changed

    @pytest.hookimpl(hookwrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Generator[None, Any, None]:
        if fixturedef.scope == "function":
            yield
            return
        pids, masks = _all_pids(), self.changed_masks()
        yield
        self._has_fixture_changed_masks |= self.changed_masks() != masks
        if pids and (started := _all_pids() - pids):
            self._tell("fixture_started", pids=sorted(started))

    def note(self, report: pytest.TestReport) -> None:
        self._changed = self.changed_masks() or self._changed
        if not report.passed:
            self._has_failed |= not report.skipped or hasattr(report, "wasxfail")
            self._sticky_error = self._sticky_error or sticky_error_in(words_of(report))

    def findings(self) -> dict[str, Any]:
        """After a case. If there are any, the worker waits to hear whether it may go on."""
        found: dict[str, Any] = {}
        if self._has_failed or self._sticky_error:
            with suppress(Exception):  # the suite may have mocked anything
                self._sticky_error = self._sticky_error or fault_of_contexts()
            found["spoilt"] = self._sticky_error
        if self._changed:
            is_left = bool(self.changed_masks()) and not self._has_fixture_changed_masks
            found |= {"masks": self._changed, "has_left_masks": is_left}
        self._changed, self._has_failed, self._sticky_error = {}, False, ""
        return found


def _all_pids() -> set[int]:
    with suppress(Exception):  # the suite may have mocked anything
        return set(map(int, filter(str.isdecimal, os.listdir("/proc"))))
    return set()
