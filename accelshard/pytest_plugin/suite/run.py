"""What is settled before the first worker starts, and how the run speaks."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import pytest

from accelshard.base import values
from accelshard.devices import Device
from accelshard.merging.cache import FAILED_KEY
from accelshard.pool import Pool
from accelshard.pool.capacity import host_limit, workers_at_once
from accelshard.pytest_driver.suite_settings import SuiteSettings
from accelshard.pytest_plugin import session
from accelshard.pytest_plugin.reporting import say_in
from accelshard.pytest_plugin.suite.groups import Group, Groups
from accelshard.pytest_plugin.suite.terminal import reason_for_turns
from accelshard.wrapper.settings import Settings

if TYPE_CHECKING:
    from accelshard.pytest_plugin.provenance import Provenance

_XDISTS_VARIABLE = "PYTEST_XDIST_AUTO_NUM_WORKERS"


class Cap(NamedTuple):
    """The most workers at once."""

    number: int
    source: str


def _cap(config: pytest.Config, settings: Settings) -> Cap:
    option = config.option
    if isinstance(option.numprocesses, int):
        cap = Cap(option.numprocesses, "-n")
    elif typed := os.environ.get(_XDISTS_VARIABLE, "").strip():
        cap = Cap(values.parse(values.count, typed, _XDISTS_VARIABLE), _XDISTS_VARIABLE)
    elif settings.rules.jobs:
        cap = Cap(settings.rules.jobs, f"`jobs` in {os.path.basename(settings.rules.path)}")
    else:
        number, what = host_limit(settings.pool.sysroot)
        cap = Cap(number, f"this host's {what}")
    if 0 < (option.maxprocesses or 0) < cap.number:
        return Cap(option.maxprocesses, "--maxprocesses")
    return cap


class Run:
    def __init__(
        self, config: pytest.Config, suite: SuiteSettings, settings: Settings, pool: Pool
    ) -> None:
        self.config, self.settings, self.pool = config, settings, pool
        self.first_lease = suite.first_lease
        self.start_seconds = self.import_seconds = 0.0  # of pytest, and of the first conftests
        self.folder, self.estimates = Path(suite.folder), Path(suite.estimates)
        self.runner, self.journaling = session.begin(config)
        self.is_shard = self.runner.total_shards > 1 and not self.runner.is_taken
        self.provenance: Provenance | None = config.pluginmanager.get_plugin(session.PROVENANCE)
        if self.provenance:
            self.provenance.note_settings(settings.need(), settings.strict_memory)
        self.resumes = bool(self.provenance) and "resume" in suite.options
        self.is_part = self.is_shard or self.resumes  # of the suite, which it must first see whole
        reason = reason_for_turns(config.option)
        self.takes_turns = bool(reason)
        self.cap = Cap(1, reason) if reason else _cap(config, settings)
        self.groups = Groups(pool, settings)
        self.failed_first: set[str] = set()
        self._said: set[str] = set()

    def read_failures(self) -> bool:
        """Say whether the last run's failures choose or order this one's cases."""
        cache = getattr(self.config, "cache", None)
        failed = set(cache.get(FAILED_KEY, {})) if cache else set()
        is_rerun = self.config.getoption("lf", False)
        if self.config.getoption("failedfirst", False) and not is_rerun:
            self.failed_first = failed
        return bool(self.failed_first or (is_rerun and failed))

    def seats(self, group: Group) -> int:
        cap = self.cap.number
        return workers_at_once(group.ticket, group.candidates, cap) if group.ticket else cap

    @staticmethod
    def describe(devices: list[Device]) -> str:
        """Name devices so that they can be found when the host's history is gone."""
        names = (d.title if d.title == d.id else f"{d.title} ({d.id})" for d in devices)
        return f"{', '.join(names) or 'the CPU'} of {os.uname().nodename}"

    def say(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            say_in(self.config, text)

    def fail(self, subject: str, text: str) -> None:
        """Report an error that belongs to no case."""
        report = pytest.CollectReport(subject, "failed", f"accelshard: {text}", [])
        self.config.hook.pytest_collectreport(report=report)
        # No later run could pass it, so it would stay in the --lf cache for ever.
        if last_failed := self.config.pluginmanager.get_plugin("lfplugin"):
            last_failed.pytest_collectreport(pytest.CollectReport(subject, "passed", None, []))
