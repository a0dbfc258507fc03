"""Leases that pytest takes itself: its own under --accelshard, and one for each xdist worker."""

from __future__ import annotations

import os
import threading
from contextlib import suppress
from typing import Any

import pytest

from accelshard.devices.inventory import sysroot
from accelshard.errors import counted
from accelshard.pool.jobs import job_count
from accelshard.pool.placement import Demand
from accelshard.pool.pool import Lease, Pool
from accelshard.pool.queue import RENEW_INTERVAL
from accelshard.pool.request import Request
from accelshard.pytest_plugin import reported
from accelshard.rules.rules import project_rules, rules_for_test, under_bazel
from accelshard.run import settings, wrapper
from accelshard.run.environment import Grant, lease_variables
from accelshard.statedir import StateDir


def set_environment(config: pytest.Config, variables: dict[str, str]) -> None:
    patch = pytest.MonkeyPatch()
    config.add_cleanup(patch.undo)
    for name, value in variables.items():
        patch.setenv(name, value)


class _Keeper:
    """Keeps leases published until pytest ends."""

    def __init__(self, config: pytest.Config, leases: list[Lease]) -> None:
        self._statuses = dict.fromkeys(leases, 0)
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._renew, name="accelshard", daemon=True)
        self._thread.start()
        config.add_cleanup(self._release)

    def _renew(self) -> None:
        while not self._done.wait(RENEW_INTERVAL):
            for lease in self._statuses:
                lease.renew()

    def blame(self, lease: Lease) -> None:
        self._statuses[lease] = 1

    def _release(self) -> None:
        self._done.set()
        self._thread.join()
        for lease, status in self._statuses.items():
            lease.release(status)


class _SessionLease:
    def __init__(self, config: pytest.Config, lease: Lease) -> None:
        self._lease = lease
        self._keeper = _Keeper(config, [lease])

    def pytest_sessionfinish(self, exitstatus: int) -> None:
        if exitstatus:
            self._keeper.blame(self._lease)


def lease_for_session(config: pytest.Config) -> None:
    environ = dict(os.environ)
    request = settings.resolve({}, environ, rules_for_test(environ))
    lease = wrapper.take_lease(request, wrapper.label_for(["pytest"], environ), environ)
    if lease:
        config.pluginmanager.register(_SessionLease(config, lease))
    set_environment(config, lease_variables(request, lease, environ))


def hold(config: pytest.Config, grant: Grant) -> None:
    """A worker keeps its lease alive too, in case the controller is killed."""
    with suppress(OSError):
        state = StateDir(dict(os.environ))
        config.add_cleanup(lambda: os.close(state.fd))
        fifo = state.open(grant.root, os.O_RDWR)
        config.add_cleanup(lambda: os.close(fifo))


def _pool_of(grant: Grant) -> tuple[Pool, dict[str, str]]:
    """The pool that granted this process its lease, and the environment before it did."""
    environ = grant.undo(dict(os.environ))
    # All of one vendor: a worker's environment can gain variables but not lose them.
    first = grant.leased_devices()[0]
    request = Request.decode(grant.request).replace(vendor=first.vendor)
    return wrapper.open_pool(request, environ), environ


def worker_count() -> int:
    environ, seats = dict(os.environ), None
    if (grant := Grant.inherited(environ)) and grant.root:
        pool, _ = _pool_of(grant)
        seats = Demand(pool.request, pool.devices()).seats()
    return job_count(seats, 0 if under_bazel(environ) else project_rules().jobs, sysroot(environ))


class WorkerLeases:
    """The first worker uses the controller's lease; the others get those that are free now."""

    def __init__(self, config: pytest.Config, grant: Grant) -> None:
        self._config = config
        self._grant = grant
        self._leases: dict[int, Lease] = {}  # by the worker's spec, which a replacement inherits
        self._keeper: _Keeper | None = None

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_xdist_setupnodes(self, specs: list[Any]) -> None:
        if not all(spec.popen and not spec.via for spec in specs):
            return  # workers on other machines have no use for this host's devices
        with reported():
            pool, environ = _pool_of(self._grant)
            devices = pool.devices()
            label = wrapper.label_for(["pytest"], environ)
            for spec in specs[1:]:
                # One worker that waited would stall the whole run.
                if not (lease := pool.lease_if_free(f"{label} {spec.id}", devices)):
                    break
                self._leases[id(spec)] = lease
                spec.env.update(lease_variables(pool.request, lease, environ))
        self._keeper = _Keeper(self._config, list(self._leases.values()))
        if (granted := len(self._leases) + 1) < len(specs):
            if terminal := self._config.pluginmanager.get_plugin("terminalreporter"):
                free = counted(granted, "lease")
                terminal.write_line(
                    f"accelshard: -n {len(specs)} lowered to {granted}: {free} free"
                )
            del specs[granted:]
            self._config.option.tx = [str(spec) for spec in specs]
            self._config.option.numprocesses = granted

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        node = getattr(report, "node", None)
        lease = self._leases.get(id(node.gateway.spec)) if node else None
        if report.failed and lease and self._keeper:
            self._keeper.blame(lease)
