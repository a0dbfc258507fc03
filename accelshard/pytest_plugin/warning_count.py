"""Journals each warning under --max-warnings, which is a limit for the shards together."""

from __future__ import annotations

from contextlib import suppress

import pytest

from accelshard.pytest_plugin.journaling import Journaling
from accelshard.results.journal import Warned, WarningLimit


def warning_limit(config: pytest.Config) -> int | None:
    with suppress(ValueError):  # this pytest is too old to have the option
        limit = config.getoption("max_warnings")
        limit = config.getini("max_warnings") if limit is None else limit
        return None if limit is None else int(limit)
    return None


class WarningCount:
    def __init__(self, journaling: Journaling, limit: int) -> None:
        self._journaling, self._is_counting = journaling, True
        journaling.add(WarningLimit(count=limit))

    def pytest_warning_recorded(self, when: str, nodeid: str) -> None:
        if self._is_counting:
            self._journaling.add(Warned(test=nodeid if when == "runtest" else ""))

    @pytest.hookimpl(trylast=True)
    def pytest_terminal_summary(self) -> None:
        self._is_counting = False  # pytest judges the number now
