"""Putting the controller in charge of pytest's main process."""

from __future__ import annotations

import dataclasses
import importlib.util
import os
from collections.abc import Generator
from typing import Any

import pytest

from accelshard.base.errors import Error, say
from accelshard.pool import Pool
from accelshard.pytest_driver.suite_settings import SUITE_VARIABLE, SuiteSettings
from accelshard.pytest_plugin import leases, session
from accelshard.pytest_plugin.journaling import ONLY_COLLECTS
from accelshard.pytest_plugin.own_lease import lease_for_session
from accelshard.pytest_plugin.reporting import reported
from accelshard.pytest_plugin.suite.preview import Preview
from accelshard.wrapper.inherited import InheritedLease
from accelshard.wrapper.leasing import announce_cpu
from accelshard.wrapper.settings import Settings

_EXEC = "use `accelshard exec -- pytest` for that"


def take_over(config: pytest.Config) -> None:
    """Before any conftest is imported. Errors here have accelshard's exit statuses."""
    order = SuiteSettings.decode(os.environ.pop(SUITE_VARIABLE))
    own = InheritedLease.of(dict(os.environ)) or InheritedLease()
    leases.borrow_python(own)
    environ = own.undo(dict(os.environ))
    options = vars(config.known_args_namespace)
    try:
        settings = order.settings(environ)
        if any(map(options.get, ONLY_COLLECTS)):  # in this process, so it needs a worker's devices
            for name in own.added:
                os.environ.pop(name, None)
            os.environ.update(own.replaced)
            lease_for_session(config, settings)
            config.pluginmanager.register(Preview(settings, session.begin(config)[0]))
        _, journaling = session.begin(config)  # which hides a runner's variables
        journaling.in_suite = True
        if not journaling.runs_cases:
            return
        journaling.is_early = True  # until the controller has accounted for every case
        _load_xdist(config)
        config.pluginmanager.register(_Takeover(order, settings, _pool_for(settings)))
    except Error as error:
        say(str(error))
        raise SystemExit(error.status) from None
    options["numprocesses"] = 1  # pytest-cov looks now whether there will be workers


def _load_xdist(config: pytest.Config) -> None:
    if hasattr(config.known_args_namespace, "numprocesses"):
        return
    if not importlib.util.find_spec("xdist"):
        raise Error("`accelshard pytest` needs pytest-xdist", "`pip install pytest-xdist`")
    if config.pluginmanager.is_blocked("xdist"):
        raise Error("`accelshard pytest` needs pytest-xdist", "remove `-p no:xdist`")
    config.pluginmanager.consider_pluginarg("xdist")  # autoloading is off
    _give_workers(config, "-p", "xdist")


def _give_workers(config: pytest.Config, *arguments: str) -> None:
    """They are started with this process's arguments."""
    given = config.invocation_params
    config.invocation_params = dataclasses.replace(given, args=(*arguments, *given.args))


def _pool_for(settings: Settings) -> Pool:
    """Raises Error if it can never serve the run's own need."""
    pool, need = Pool(settings.pool), settings.need()
    devices = pool.devices_for_test() if need.count or settings.pool.min_devices else []
    if not need.runs_on_cpu(devices):
        pool.ticket(need, devices)
    elif need.count and not settings.require_all:  # which fails each case that wants a device
        announce_cpu(devices, settings)
    return pool


class _Takeover:
    def __init__(self, order: SuiteSettings, settings: Settings, pool: Pool) -> None:
        self._order, self._settings, self._pool = order, settings, pool
        self._before_conftests = dict(os.environ)

    @pytest.hookimpl(hookwrapper=True)  # before xdist reads its options
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, None]:
        from accelshard.pytest_plugin.suite.brief import Brief
        from accelshard.pytest_plugin.suite.controller import Controller

        with reported():
            _check_options(config.option)
            brief = Brief(config, self._order, self._settings, self._pool, self._before_conftests)
            brief.crews.serving(self._settings.need())
            config.option.numprocesses = max(crew.seats for crew in brief.crews.all)
            _give_workers(config, "-n", str(config.option.numprocesses))
            if config.getoption("cov_source", None):
                # Or pytest-cov in a new worker would erase what earlier ones have measured.
                _give_workers(config, "--cov-append")
            config.pluginmanager.register(Controller(config, brief))
        yield


def _check_options(option: Any) -> None:
    is_serial = isinstance(option.numprocesses, int) and option.numprocesses < 1
    refused = {
        f"-n {option.numprocesses}": is_serial,
        "--pdb": getattr(option, "usepdb", False),
        "--trace": getattr(option, "trace", False),
        "--tx": option.tx,
        "--dist each": option.dist == "each",
        "--looponfail": getattr(option, "looponfail", False),
    }
    for name, is_given in refused.items():
        if is_given:
            raise Error(f"`accelshard pytest` starts its own workers, so it takes no {name}", _EXEC)
