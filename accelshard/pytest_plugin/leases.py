"""Leases that pytest takes itself: its own under --accelshard, and one for each xdist worker."""

from __future__ import annotations

import os
import sys
import threading
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

import accelshard
from accelshard.base import children
from accelshard.base.errors import counted, say
from accelshard.base.statedir import StateDir
from accelshard.needs.need import ALL, Need
from accelshard.pool.capacity import job_count, most_at_once
from accelshard.pool.held import HeldLease
from accelshard.pool.placement import ticket_for
from accelshard.pool.pool import Pool, TooFewDevicesError
from accelshard.pool.queue import RENEW_INTERVAL
from accelshard.pytest_plugin.case_history import CaseHistories
from accelshard.pytest_plugin.reporting import reported, say_in
from accelshard.pytest_plugin.runner import Runner
from accelshard.results import history
from accelshard.results.outcome import Outcome
from accelshard.rules.rules import Rules
from accelshard.rules.search import project_rules
from accelshard.wrapper import launch
from accelshard.wrapper.environment import lease_variables
from accelshard.wrapper.inherited import InheritedLease
from accelshard.wrapper.leasing import label_for, take_lease
from accelshard.wrapper.settings import Settings, read_surroundings
from accelshard.wrapper.supervise import Supervisor

if TYPE_CHECKING:
    from accelshard.wrapper.memory_watch import MemoryWatch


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


class _StrictSession:
    def __init__(self, watch: MemoryWatch) -> None:
        self._watch = watch

    @pytest.hookimpl(tryfirst=True)  # before the lease's status is taken
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        session.exitstatus = self._watch.finish(session.exitstatus, None).status


class _LeaseRenewer:
    """Keeps leases published until pytest ends."""

    def __init__(self, config: pytest.Config, leases: list[HeldLease]) -> None:
        self._statuses = dict.fromkeys(leases, 0)
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._renew, name="accelshard", daemon=True)
        self._thread.start()
        config.add_cleanup(self._release)

    def _renew(self) -> None:
        while not self._done.wait(RENEW_INTERVAL):
            for lease in self._statuses:
                lease.renew()

    def blame(self, lease: HeldLease) -> None:
        self._statuses[lease] = 1

    def _release(self) -> None:
        self._done.set()
        self._thread.join()
        for lease, status in self._statuses.items():
            history.release(lease, Outcome.of_exit(status))


class _SessionLease:
    def __init__(self, config: pytest.Config, lease: HeldLease) -> None:
        self._lease = lease
        self._renewer = _LeaseRenewer(config, [lease])

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if session.exitstatus:
            self._renewer.blame(self._lease)


def lease_for_session(config: pytest.Config, settings: Settings) -> None:
    environ = dict(os.environ)
    need = settings.need()
    try:
        lease = take_lease(["pytest"], settings)
    except TooFewDevicesError as error:  # a CI job is promised 125, where pytest would give 4
        say(str(error))
        raise SystemExit(error.status) from None
    if _may_fork():
        _fork_under_supervisor(lease)
    elif lease:
        config.pluginmanager.register(_SessionLease(config, lease))
    if lease and settings.is_strict_with(need):
        from accelshard.wrapper.memory_watch import MemoryWatch

        watch = MemoryWatch(lease, need, settings, environ)
        config.add_cleanup(watch.close)
        config.pluginmanager.register(_StrictSession(watch))
    set_environment(config, lease_variables(need, lease, settings, environ))


def _may_fork() -> bool:
    """Not in a program that calls pytest.main, which would go on in another process."""
    program = Path(sys.argv[0])
    name = program.parent.name if program.name == "__main__.py" else program.name
    return name in ("pytest", "py.test") and threading.active_count() == 1


def _fork_under_supervisor(lease: HeldLease | None) -> None:
    """Returns in the child. The parent ends what it leaks, even if it crashes."""
    supervisor = Supervisor()
    if supervisor.fork():
        status, leaks = supervisor.wait(lease)
        if lease:
            history.release(lease, Outcome.of_exit(status, leaks))
        launch.exit_like(status)


def hold(config: pytest.Config, state_dir: str, inherited: InheritedLease) -> None:
    """A worker keeps its lease alive too, in case the controller is killed."""
    with suppress(OSError):
        state = StateDir(state_dir)
        config.add_cleanup(lambda: os.close(state.fd))
        for name in reversed(inherited.within):
            config.add_cleanup(partial(os.close, state.open(name, os.O_RDWR)))


def _request_of(inherited: InheritedLease, before: dict[str, str]) -> tuple[Need, Settings]:
    """How this process got its lease, from the environment `before` it did."""
    # All of one vendor: a worker's environment can gain variables but not lose them.
    need = inherited.need().replace(vendor=inherited.leased_devices()[0].vendor)
    settings = read_surroundings(before, Rules())
    return need, settings.replace(
        pool=inherited.pool_settings(settings.pool),
        label=inherited.label,
        strict_memory=bool(inherited.strict_memory),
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
    return children.call(job_count, most, jobs, here.pool.sysroot)


class WorkerLeases:
    """The first worker uses the controller's lease; the others get those that are free now."""

    def __init__(self, config: pytest.Config, inherited: InheritedLease, runner: Runner) -> None:
        self._config = config
        self._inherited = inherited
        self._runner = runner
        # By the worker's spec, which a replacement inherits.
        self._leases: dict[int, HeldLease] = {}
        self._renewer: _LeaseRenewer | None = None
        self._histories = CaseHistories(inherited.root)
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
        self._renewer = _LeaseRenewer(self._config, list(self._leases.values()))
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

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        gateway = getattr(getattr(report, "node", None), "gateway", None)
        lease = self._leases.get(id(gateway.spec)) if gateway else None
        if report.failed and lease and self._renewer:
            self._renewer.blame(lease)
        self._histories.note(lease.within[-1] if lease else self._inherited.root, report)

    def pytest_sessionfinish(self) -> None:
        with suppress(Exception):  # the suite may have mocked anything
            state = StateDir(self._here.pool.state_dir)
            # Under Bazel, the target is the test.
            self._histories.write(state, with_names=not self._here.under_bazel)
            os.close(state.fd)
