"""Switching the plugin's parts on for one pytest process."""

from __future__ import annotations

import os
from typing import Any

import pytest

import accelshard
from accelshard.pytest_plugin import leases, protocol
from accelshard.pytest_plugin.requirements import Requirements
from accelshard.pytest_plugin.sharding import Sharding
from accelshard.run.environment import PYTEST_VARIABLE, Grant


class _Workers:
    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["accelshard"] = True


def _another_is_sharding(config: pytest.Config, environ: dict[str, str]) -> bool:
    # pytest-bazel shards through pytest-shard's options; `splits` is pytest-split's.
    if config.getoption("num_shards", 1) > 1 or config.getoption("splits", None):
        return True
    # We never leave the file empty, so another framework's test has started this pytest.
    status_file = environ.get("TEST_SHARD_STATUS_FILE", "")
    return os.path.isfile(status_file) and not os.path.getsize(status_file)


def activate(config: pytest.Config) -> None:
    environ = dict(os.environ)
    grant = Grant.inherited(environ)
    is_worker = hasattr(config, "workerinput")
    others_shard = _another_is_sharding(config, environ)
    parts: list[object] = [Sharding(config, environ, splitting=bool(grant) and not others_shard)]
    if grant:
        accelshard.library_path = grant.library_path
        parts.append(Requirements(grant.leased_devices(), environ))
    if grant and not others_shard:
        parts += protocol.follow(config, environ, is_worker)
    if grant and grant.root and is_worker:
        leases.hold(config, grant)
    if not is_worker:
        leases.set_environment(config, {PYTEST_VARIABLE: "1"})
        parts.append(_Workers())
        if grant and grant.root:
            parts.append(leases.WorkerLeases(config, grant))
    for part in parts:
        config.pluginmanager.register(part)
