"""Passes on workers' warnings. One that each gives as it starts counts once, as in one process."""

from __future__ import annotations

from collections import Counter
from typing import Any
from warnings import WarningMessage

import pytest


def _identity(warning: WarningMessage) -> tuple[object, ...]:
    return str(warning.message), warning.filename, warning.lineno


class WarningRelay:
    def __init__(self, config: pytest.Config) -> None:
        self._hook = config.hook.pytest_warning_recorded
        self._recorded: Counter[object] = Counter()
        self._by_worker: Counter[object] = Counter()

    def pytest_warning_recorded(self, warning_message: WarningMessage, when: str) -> None:
        if when != "runtest":
            self._recorded[_identity(warning_message)] += 1

    def pass_on(self, worker: str, details: dict[str, Any]) -> None:
        if details["when"] != "runtest":
            identity = _identity(details["warning_message"])
            self._by_worker[worker, identity] += 1
            if self._by_worker[worker, identity] <= self._recorded[identity]:
                return
        self._hook.call_historic(kwargs=details)
