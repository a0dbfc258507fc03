"""What is settled before the first worker starts."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import NamedTuple

import pytest

from accelshard.base import values
from accelshard.base.errors import counted
from accelshard.needs import Need
from accelshard.pool import Pool
from accelshard.pool.capacity import host_limit
from accelshard.pool.held import HeldLease
from accelshard.pytest_driver.suite_settings import SuiteSettings
from accelshard.pytest_driver.worker_parent import WorkerSettings
from accelshard.pytest_plugin import session
from accelshard.pytest_plugin.suite.crews import Crews
from accelshard.pytest_plugin.suite.selection import is_whole_suite
from accelshard.pytest_plugin.suite.survey import questions_for
from accelshard.wrapper.environment import lease_variables
from accelshard.wrapper.inherited import InheritedLease
from accelshard.wrapper.leasing import label_for
from accelshard.wrapper.settings import Settings

_XDISTS_VARIABLE = "PYTEST_XDIST_AUTO_NUM_WORKERS"
_ASKS_A_SECOND = 40  # of the sampler, by all workers together
_TOOLS_PREFIXES = ("PYTEST_", "ACCELSHARD_", "COV_", "COVERAGE_")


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


def _changed(before: dict[str, str], after: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in after.items() if before.get(name) != value}


class Brief:
    def __init__(
        self,
        config: pytest.Config,
        order: SuiteSettings,
        settings: Settings,
        pool: Pool,
        before_conftests: dict[str, str],
    ) -> None:
        """Made when the first conftests have been imported, and before their hooks are called."""
        self.order, self.settings, self.pool = order, settings, pool
        self.runner, self.journaling = session.begin(config)
        self.cap = _cap(config, settings)
        self.crews = Crews(pool, self.cap.number, config.option.accelshard_shard_by)
        self.questions = questions_for(config, settings)._replace(
            may_retry=settings.retry_oom, asks_a_second=_ASKS_A_SECOND / self.cap.number
        )
        self.label = label_for(["pytest"], settings)
        self._config = config
        self._own = InheritedLease.of(before_conftests) or InheritedLease()
        self._before_conftests, self._before_hooks = before_conftests, dict(os.environ)

    def charge(self, need: Need, lease: HeldLease | None) -> WorkerSettings:
        """A worker gets nothing that a conftest set on import, such as a fallback to the CPU.

        It imports the conftests again, with its own devices.
        """
        removed = self._before_hooks.keys() - os.environ.keys()
        kept = {k: v for k, v in self._before_conftests.items() if k not in removed}
        environ = self._own.undo(kept | _changed(self._before_hooks, dict(os.environ)))
        environ |= lease_variables(need, lease, self.settings, environ)
        return WorkerSettings(
            variables=_changed(dict(os.environ), environ),
            unset=tuple(os.environ.keys() - environ.keys()),
            state_dir=self.settings.pool.state_dir,
            lease=lease.own.name if lease else "",
        )

    def variables_set_here(self) -> list[str]:
        """By hooks, which may mean them for the workers."""
        names = _changed(self._before_hooks, dict(os.environ))
        return sorted(name for name in names if not name.startswith(_TOOLS_PREFIXES))

    def plan(self, cases: int) -> Iterator[str]:
        crews = sorted((c for c in self.crews.all if c.size), key=lambda crew: crew.precedence)
        if crews:
            most = max(crew.seats for crew in crews)
            source = self.cap.source if most == self.cap.number else "the room on the devices"
            yield f"{counted(cases, 'case')}; up to {counted(most, 'worker')}, set by {source}"
        if len(crews) > 1:
            yield from (f"  {counted(crew.size, 'case')} on {crew.describe()}" for crew in crews)

    def unused_needs(self, in_use: set[int]) -> Iterator[str]:
        """A misspelt name would leave its cases on too little. A part of the suite proves none."""
        rules = self.settings.rules
        if not is_whole_suite(self._config):
            return
        for number, rule in enumerate(rules.case_needs):
            if number not in in_use:
                names = ", ".join([*rule.cases, *rule.markers])
                yield f"{rules.path}: the [[need]] for {names} matches no case"
