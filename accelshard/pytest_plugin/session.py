"""Switching the plugin's parts on for one pytest process."""

from __future__ import annotations

import os
from typing import Any

import pytest

from accelshard.pytest_plugin import leases, protocol
from accelshard.pytest_plugin.runner import Runner
from accelshard.pytest_plugin.sharding import Sharding
from accelshard.pytest_plugin.skipping import Skipping
from accelshard.run.environment import PYTEST_VARIABLE
from accelshard.run.inherited import InheritedLease
from accelshard.run.settings import read_surroundings


class _Workers:
    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["accelshard"] = True


def _another_is_sharding(config: pytest.Config, status_file: str) -> bool:
    # pytest-bazel shards through pytest-shard's options; `splits` is pytest-split's.
    if config.getoption("num_shards", 1) > 1 or config.getoption("splits", None):
        return True
    # We never leave the file empty, so another framework's test has started this pytest.
    return os.path.isfile(status_file) and not os.path.getsize(status_file)


def activate(config: pytest.Config) -> None:
    environ = dict(os.environ)
    inherited, runner = InheritedLease.of(environ), Runner.of(environ)
    is_worker = hasattr(config, "workerinput")
    in_charge = bool(inherited) and not _another_is_sharding(config, runner.status_file)
    parts: list[object] = [Sharding(config, runner, splitting=in_charge)]
    if inherited:
        leases.borrow_python(inherited)
        settings = read_surroundings(environ)
        parts.append(Skipping(inherited.leased_devices(), settings))
        if inherited.root and is_worker:
            leases.hold(config, settings.pool.state_dir, inherited)
    if in_charge:
        parts += protocol.follow(config, runner, is_worker)
    if not is_worker:
        leases.set_environment(config, {PYTEST_VARIABLE: "1"})
        parts.append(_Workers())
        if inherited and inherited.root:
            parts.append(leases.WorkerLeases(config, inherited))
    for part in parts:
        config.pluginmanager.register(part)
