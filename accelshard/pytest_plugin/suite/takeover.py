"""Putting the controller in charge of pytest's main process.

It starts and feeds the workers itself, so another scheduler for xdist, or --ramp, has no effect.
"""

from __future__ import annotations

import dataclasses
import importlib.util
import os
import sys
from collections.abc import Generator
from typing import Any

import pytest

from accelshard.base.errors import Error, say
from accelshard.base.statedir import host_time
from accelshard.pool import Pool
from accelshard.pytest_driver.first_lease import (
    collection_need,
    end_first_lease,
    narrowed_to_room,
    ticket_up_to,
)
from accelshard.pytest_driver.suite_settings import SUITE_VARIABLE, SuiteSettings
from accelshard.pytest_plugin import leases, session
from accelshard.pytest_plugin.journaling import ONLY_COLLECTS
from accelshard.pytest_plugin.own_lease import lease_for_session
from accelshard.pytest_plugin.reporting import reported
from accelshard.pytest_plugin.suite.environment import Environment
from accelshard.pytest_plugin.suite.groups import Group
from accelshard.pytest_plugin.suite.preview import Preview
from accelshard.pytest_plugin.suite.run import Run
from accelshard.pytest_plugin.suite.terminal import Streams, save_streams, streams_to_lend
from accelshard.wrapper.environment import rival_of_torch_cap
from accelshard.wrapper.inherited import InheritedLease
from accelshard.wrapper.leasing import announce_cpu
from accelshard.wrapper.settings import SETTING_VARIABLES, Settings, variable_for

_EXEC = "use `accelshard exec -- pytest` for that"


def take_over(config: pytest.Config) -> None:
    """Take charge of pytest, before any conftest is imported. Errors have our exit statuses."""
    environment = Environment()
    suite = SuiteSettings.decode(os.environ.pop(SUITE_VARIABLE))
    own = InheritedLease.of(dict(os.environ)) or InheritedLease()
    leases.borrow_python(own)
    options = vars(config.known_args_namespace)
    config.pluginmanager.register(_OptionCheck(suite))
    try:
        settings = suite.settings(own.undo(dict(os.environ)), str(config.rootpath))
        if any(map(options.get, ONLY_COLLECTS)):
            _collect_here(config, suite, settings, own)
        _, journaling = session.begin(config)  # which hides a runner's variables
        journaling.in_suite = True
        if not journaling.runs_cases:
            return
        journaling.is_early = True  # until the controller has accounted for every case
        _load_xdist(config)
        environment.before_conftests()
        takeover = _Takeover(suite, settings, _pool_for(settings), environment, save_streams())
        config.pluginmanager.register(takeover)
    except Error as error:
        say(str(error))
        raise SystemExit(error.status) from None
    options["numprocesses"] = 1  # pytest-cov looks now whether there will be workers


def _collect_here(
    config: pytest.Config, suite: SuiteSettings, settings: Settings, own: InheritedLease
) -> None:
    """Give this process the devices that the collector would have."""
    for name in own.added:
        os.environ.pop(name, None)
    os.environ.update(own.replaced)
    pool = _pool_for(settings)
    end_first_lease(suite.folder, suite.first_lease, pool)
    devices = pool.devices() if settings.need().count else []
    need = collection_need(settings, pool, devices)
    need = need if settings.total_shards else narrowed_to_room(need, pool, devices)
    lease_for_session(config, settings.replace(option=need.replace(exclusive=False)))
    runner, journaling = session.begin(config)
    if suite.only_plans:
        from accelshard.pytest_plugin.suite.forecasts import Forecasting

        journaling.in_suite = True
        _load_xdist(config)
        config.pluginmanager.register(Forecasting(config, suite, settings, pool, need))
    else:
        config.pluginmanager.register(Preview(settings, runner))


def _load_xdist(config: pytest.Config) -> None:
    if hasattr(config.known_args_namespace, "numprocesses"):
        return
    if not importlib.util.find_spec("xdist"):
        raise Error(
            f"`accelshard pytest` needs pytest-xdist, which pytest's Python {sys.executable} lacks",
            "`pip install pytest-xdist` there, or activate the environment that has it",
        )
    if config.pluginmanager.is_blocked("xdist"):
        raise Error("`accelshard pytest` needs pytest-xdist", "remove `-p no:xdist`")
    config.pluginmanager.consider_pluginarg("xdist")  # autoloading is off
    _give_workers(config, "-p", "xdist")


def _give_workers(config: pytest.Config, *arguments: str) -> None:
    """Add arguments for workers, which are started with those of this process."""
    given = config.invocation_params
    config.invocation_params = dataclasses.replace(given, args=(*arguments, *given.args))


def _pool_for(settings: Settings) -> Pool:
    """Give the pool, or raise Error if it can never serve the run's own need."""
    pool, need = Pool(settings.pool), settings.need()
    devices = pool.devices_for_test() if need.count or settings.pool.min_devices else []
    if not need.runs_on_cpu(devices):
        ticket_up_to(settings.max_gpus, pool, need, devices)
    elif need.count and not settings.require_all:  # which fails each case that wants a device
        announce_cpu(devices, settings)
    return pool


class _OptionCheck:
    """Refuses an option that accelshard took from the line, if the suite has one of its name."""

    def __init__(self, suite: SuiteSettings) -> None:
        self._names = [] if suite.has_separator else list(suite.options)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, None]:
        for name in self._names:
            if config.getoption(f"--{name}", self) is not self:
                variable = variable_for(name)
                also = f", or set {variable}" * (variable in SETTING_VARIABLES)
                raise pytest.UsageError(
                    f"accelshard: both accelshard and this suite have an option --{name}; for the "
                    f"suite's, put it after `--`, and for accelshard's, put it before a `--`{also}"
                )
        yield


@dataclasses.dataclass(eq=False)
class _Takeover:
    suite: SuiteSettings
    settings: Settings
    pool: Pool
    environment: Environment
    streams: Streams
    began: float = dataclasses.field(default_factory=host_time)

    @pytest.hookimpl(hookwrapper=True)  # before xdist reads its options
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, None]:
        import_seconds = host_time() - self.began
        from accelshard.pytest_plugin.suite.controller import Controller

        self.environment.before_hooks()
        with reported():
            _check_options(config.option)
            run = Run(config, self.suite, self.settings, self.pool)
            run.start_seconds, run.import_seconds = self.began - self.suite.began, import_seconds
            default = run.groups.default
            config.option.numprocesses = run.seats(default) if isinstance(default, Group) else 1
            _give_workers(config, "-n", str(config.option.numprocesses))
            if config.getoption("cov_source", None):
                # Or pytest-cov in a new worker would erase what earlier ones have measured.
                _give_workers(config, "--cov-append")
            streams = streams_to_lend(self.streams, config.option, run.takes_turns)
            config.option.usepdb = config.option.trace = False  # these are for the workers
            config.pluginmanager.register(Controller(run, self.environment, streams))
        if self.settings.strict_memory and (warning := rival_of_torch_cap(dict(os.environ))):
            say(f"warning: {warning}")
        yield


def _check_options(option: Any) -> None:
    refused = {
        f"-n {option.numprocesses}": isinstance(option.numprocesses, int)
        and option.numprocesses < 0,
        "--tx": option.tx,
        "--dist each": option.dist == "each",
        "--looponfail": getattr(option, "looponfail", False),
    }
    for name, is_given in refused.items():
        if is_given:
            raise Error(f"`accelshard pytest` starts its own workers, so it takes no {name}", _EXEC)
