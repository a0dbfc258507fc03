"""Gives each of xdist's workers a lease of its own, like the one that pytest runs under."""

from __future__ import annotations

import os
import threading
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any

import pytest

import accelshard
from accelshard.base import children, processes
from accelshard.base.errors import counted
from accelshard.base.processes import Process
from accelshard.base.statedir import RENEW_INTERVAL, StateDir
from accelshard.needs import ALL, Need
from accelshard.pool import Pool
from accelshard.pool.capacity import job_count, most_at_once
from accelshard.pool.held import HeldLease
from accelshard.pool.ledger import Ledger
from accelshard.pool.placement import ticket_for
from accelshard.pytest_plugin.case_history import record_session
from accelshard.pytest_plugin.reporting import reported, say_in
from accelshard.pytest_plugin.runner import Runner
from accelshard.results import history
from accelshard.results.outcome import Allocation, Outcome, arch_of, placed
from accelshard.rules import Rules, project_rules
from accelshard.wrapper.environment import lease_variables
from accelshard.wrapper.inherited import InheritedLease
from accelshard.wrapper.leasing import label_for
from accelshard.wrapper.settings import Settings, read_surroundings


def set_environment(config: pytest.Config, variables: dict[str, str]) -> None:
    patch = pytest.MonkeyPatch()
    config.add_cleanup(patch.undo)
    for name, value in variables.items():
        patch.setenv(name, value)


def borrow_python(inherited: InheritedLease) -> None:
    """Let our child processes use the wrapper's packages, which this Python may lack."""
    accelshard.library_path = inherited.library_path
    if children.HOME in inherited.library_path:  # otherwise we are another installation
        accelshard.interpreter = inherited.interpreter


class Renewer:
    """Keeps leases published, in a process that has no supervisor to do that."""

    def __init__(self, leases: list[HeldLease]) -> None:
        self._leases = leases
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._renew, name="accelshard", daemon=True)
        self._thread.start()

    def _renew(self) -> None:
        while not self._done.wait(RENEW_INTERVAL):
            for lease in self._leases:
                lease.renew()

    def stop(self) -> None:
        self._done.set()
        self._thread.join()


def hold(config: pytest.Config, state_dir: str, inherited: InheritedLease) -> None:
    """Keep a worker's lease open in the worker too, in case the main process is killed."""
    with suppress(OSError):
        state = StateDir(state_dir)
        config.add_cleanup(lambda: os.close(state.fd))
        for name in reversed(inherited.within):
            config.add_cleanup(partial(os.close, state.open(name, os.O_RDWR)))


def _request_of(inherited: InheritedLease, before: dict[str, str]) -> tuple[Need, Settings]:
    """Give the need and settings behind this process's lease, from the environment `before` it."""
    # All of one vendor: a worker's environment can gain variables but not lose them.
    need = inherited.need().replace(vendor=inherited.leased_devices()[0].vendor)
    settings = read_surroundings(before, Rules())
    return need, settings.replace(
        pool=inherited.pool_settings(settings.pool),
        label=inherited.label,
        strict_memory=bool(inherited.strict_memory),
        require_all=bool(inherited.require_all),
    )


def worker_count() -> int:
    environ, most = dict(os.environ), None
    if inherited := InheritedLease.of(environ):
        borrow_python(inherited)
    if inherited and inherited.root:
        need, settings = _request_of(inherited, inherited.undo(environ))
        devices = Pool(settings.pool).devices()
        most = most_at_once(ticket_for(need, devices), devices)
    here = read_surroundings(environ, Rules())
    jobs = 0 if here.under_bazel else project_rules().jobs
    return job_count(most, jobs, here.pool.sysroot)


class WorkerLeases:
    """The first worker uses the controller's lease; the others get those that are free now."""

    def __init__(self, config: pytest.Config, inherited: InheritedLease, runner: Runner) -> None:
        self._config = config
        self._inherited = inherited
        self._runner = runner
        # By the worker's spec, which a replacement inherits.
        self._leases: dict[int, HeldLease] = {}
        self._outcomes: dict[str, list[Outcome]] = {inherited.root: []}  # by lease
        self._failed: set[HeldLease] = set()
        devices = inherited.leased_devices()
        share, size = inherited.need().share(devices[0]), devices[0].memory_bytes
        self._own_place = {
            "arch": arch_of(devices),
            "devices": tuple(device.title for device in devices),
            "allocation": Allocation(devices=len(devices), share=share, device_bytes=size).encode(),
        }
        self._here = read_surroundings(dict(os.environ), Rules())  # before a case can change it

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_xdist_setupnodes(self, specs: list[Any]) -> None:
        if not all(spec.popen and not spec.via for spec in specs):
            return  # workers on other machines have no use for this host's devices
        with reported():
            environ = self._inherited.undo(dict(os.environ))
            need, settings = _request_of(self._inherited, environ)
            pool = Pool(settings.pool)
            devices = pool.devices()
            if self._runner.status_file:  # a shard, whose variables are hidden by now
                index, total = str(self._runner.shard_index), str(self._runner.total_shards)
                settings = settings.replace(shard_index=index, total_shards=total)
            label = label_for(["pytest"], settings)
            for number, spec in enumerate(specs[1:], 1):
                # One worker that waited would stall the whole run.
                if not (lease := pool.lease_if_free(need, f"{label} {spec.id}", devices)):
                    break
                if need.gpus == ALL:
                    lease.rotate(number)
                self._leases[id(spec)] = lease
                spec.env.update(lease_variables(need, lease, settings, environ))
        self._config.add_cleanup(self._release)
        self._config.add_cleanup(Renewer(list(self._leases.values())).stop)
        if (granted := len(self._leases) + 1) < len(specs):
            free = counted(granted, "lease")
            say_in(self._config, f"-n {len(specs)} lowered to {granted}: {free} free")
            del specs[granted:]
            self._config.option.tx = [str(spec) for spec in specs]
            self._config.option.numprocesses = granted
        if self._leases:  # the wrapper has named only the first worker's
            leased = [lease.devices for lease in self._leases.values()]
            titles = {d.title: d.index for d in chain(self._inherited.leased_devices(), *leased)}
            in_order = sorted(titles, key=lambda title: (titles[title], title))
            say_in(self._config, f"{granted} workers on {', '.join(in_order)}")

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_newgateway(self, gateway: Any) -> None:
        if lease := self._leases.get(id(gateway.spec)):
            lease.assign(gateway._rinfo().pid)

    def note(self, outcome: Outcome, report: pytest.TestReport) -> Outcome:
        gateway = getattr(getattr(report, "node", None), "gateway", None)
        lease = self._leases.get(id(gateway.spec)) if gateway else None
        if lease and outcome.has_failed:
            self._failed.add(lease)
        name = lease.within[-1] if lease else self._inherited.root
        self._outcomes.setdefault(name, []).append(outcome)
        return (placed(outcome, lease) if lease else outcome.replace(**self._own_place)).replace(
            lease=name
        )

    def _left_on_devices(self) -> list[Process]:
        """Find the wrapper's orphans that have a worker's lease. It would end them too late."""
        from accelshard.devices.users import device_users

        leases = list(self._leases.values())
        wrapper = Ledger(leases[0].own.state).read(self._inherited.root)
        left = [
            process
            for process in (processes.descendants(of=[str(wrapper.pid)]) if wrapper else ())
            if any(lease.own.name in processes.environment_of(process.entry) for lease in leases)
        ]
        return device_users(left, self._inherited.leased_devices())

    def _release(self) -> None:
        if self._leases:  # most workers have none of their own, and start sooner without this
            from accelshard.wrapper.supervise import end_leaks

            end_leaks(self._left_on_devices)
        for lease in self._leases.values():
            history.release(lease, Outcome.of_exit(int(lease in self._failed)))

    def pytest_sessionfinish(self) -> None:
        with suppress(Exception):  # the suite may have mocked anything
            state = StateDir(self._here.pool.state_dir)
            # Under Bazel, the target is the test.
            record_session(state, self._outcomes, with_names=not self._here.under_bazel)
            os.close(state.fd)
