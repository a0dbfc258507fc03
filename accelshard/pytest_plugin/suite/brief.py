"""What is settled before the first worker starts."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import NamedTuple

import pytest

from accelshard import own_python, values
from accelshard.errors import counted
from accelshard.needs.need import Need
from accelshard.pool.jobs import host_limit
from accelshard.pool.pool import HeldLease, Pool
from accelshard.pytest_plugin.runner import Runner
from accelshard.pytest_plugin.suite.crews import Crews
from accelshard.pytest_plugin.suite.survey import questions_for
from accelshard.run import wrapper
from accelshard.run.environment import lease_variables
from accelshard.run.inherited import InheritedLease
from accelshard.run.keeper import Charge
from accelshard.run.order import Order
from accelshard.run.settings import Settings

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
        number, what = own_python.call(host_limit, settings.pool.sysroot)
        cap = Cap(number, f"this host's {what}")
    if 0 < (option.maxprocesses or 0) < cap.number:
        return Cap(option.maxprocesses, "--maxprocesses")
    return cap


class Brief:
    def __init__(
        self, config: pytest.Config, order: Order, settings: Settings, pool: Pool, runner: Runner
    ) -> None:
        self.order, self.settings, self.pool, self.runner = order, settings, pool, runner
        self.cap = _cap(config, settings)
        self.crews = Crews(pool, self.cap.number, config.option.accelshard_shard_by)
        self.questions = questions_for(config, settings)
        self.label = wrapper.label_for(["pytest"], settings)
        self._config = config
        self._own = InheritedLease.of(dict(os.environ)) or InheritedLease()

    def charge(self, need: Need, lease: HeldLease | None) -> Charge:
        """A worker inherits this process's environment, whose masks hide every device."""
        environ = self._own.undo(dict(os.environ))
        return Charge(
            variables=self._own.replaced | lease_variables(need, lease, self.settings, environ),
            unset=self._own.added,
            state_dir=self.settings.pool.state_dir,
            lease=lease.own.name if lease else "",
        )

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
        config, rules = self._config, self.settings.rules
        if config.option.file_or_dir or config.getoption("lf", False):
            return
        for number, rule in enumerate(rules.case_needs):
            if number not in in_use:
                names = ", ".join([*rule.cases, *rule.markers])
                yield f"{rules.path}: the [[need]] for {names} matches no case"
