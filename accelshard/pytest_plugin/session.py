"""Switching the plugin's parts on for one pytest process."""

from __future__ import annotations

import dataclasses
import os
import sys
from pathlib import Path
from typing import Any

import pytest

from accelshard.base import processes
from accelshard.base.errors import Error, say
from accelshard.pool import PoolSettings
from accelshard.pytest_plugin import leases, protocol
from accelshard.pytest_plugin.journaling import Journaling, runs_cases
from accelshard.pytest_plugin.recording import Recording, Stopwatch
from accelshard.pytest_plugin.runner import Runner
from accelshard.pytest_plugin.session_failures import SessionFailures, SharedTeardowns
from accelshard.pytest_plugin.sharding import Sharding
from accelshard.pytest_plugin.shortfalls import ShortfallWarnings
from accelshard.pytest_plugin.skipping import Excluding, LeaseCheck, Reasons
from accelshard.pytest_plugin.warning_count import WarningCount, warning_limit
from accelshard.pytest_plugin.worker_exit import WorkerExits
from accelshard.results.journal import PYTEST, Header, JournalWriter
from accelshard.results.origin import digest
from accelshard.wrapper.environment import PYTEST_VARIABLE
from accelshard.wrapper.inherited import InheritedLease
from accelshard.wrapper.settings import read_surroundings

PROVENANCE = "accelshard-provenance"  # the name of that plugin
_BEGUN = pytest.StashKey[tuple[Runner, Journaling]]()


class _Workers:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["accelshard"] = dataclasses.asdict(self._runner)


def begin(config: pytest.Config) -> tuple[Runner, Journaling]:
    """Do what must come before any conftest, which may copy the environment or end the process."""
    if _BEGUN not in config.stash:
        runner, lease = Runner.of(dict(os.environ)), InheritedLease.of(dict(os.environ))
        journaling = Journaling(config, _start_journal(config, runner, lease) if lease else None)
        config.pluginmanager.register(journaling)
        config.add_cleanup(journaling.close)
        if lease and runner.keeps_results and journaling.runs_cases:
            from accelshard.pytest_plugin.provenance import Provenance

            config.pluginmanager.register(SessionFailures(config, journaling))
            config.pluginmanager.register(Provenance(journaling, runner, lease), PROVENANCE)
        if lease:
            runner.hide_from_children(config)
            if runner.total_shards > 1:
                from accelshard.pytest_plugin.outputs import divert_coverage

                divert_coverage(config, runner, journaling if runner.shard_folder else None)
        config.stash[_BEGUN] = runner, journaling
    return config.stash[_BEGUN]


def _start_journal(
    config: pytest.Config, runner: Runner, lease: InheritedLease
) -> JournalWriter | None:
    # Under python -I, xdist's workers find the plugin although their main process does not.
    is_worker = "PYTEST_XDIST_WORKER" in os.environ and sys.argv[:1] == ["-c"]
    if is_worker or not lease.journals:
        return None
    given = config.invocation_params
    header = Header(
        writer=PYTEST,
        run=PoolSettings.decode(lease.request).run,
        shard=f"{runner.shard_index}/{runner.total_shards}" if runner.total_shards > 1 else "",
        require_all=bool(lease.require_all),
        process=processes.identity(),
        directory=str(given.dir),
        command=digest([ascii(given.args), *map(ascii, os.environ.items())]),
        is_last_failed=getattr(config.known_args_namespace, "lf", False),
        only_informs=not runs_cases(config),
        is_merged=bool(runner.shard_folder),
    )
    try:
        return JournalWriter(lease.journals, header, lease.results_file)
    except Error as error:
        if runner.shard_folder or runner.keeps_results:
            raise
        say(f"warning: {error}")  # as for a pytest that a script runs as another user
        return None


def _another_is_sharding(config: pytest.Config, runner: Runner) -> bool:
    # pytest-bazel shards through pytest-shard's options; `splits` is pytest-split's.
    by_option = config.getoption("num_shards", 1) > 1 or config.getoption("splits", None)
    return runner.is_taken or bool(by_option)


def _keep_basetemp_off(config: pytest.Config, journal: Path) -> None:
    """Move --basetemp down a level if the journal lies in it, since pytest empties it."""
    basetemp = config.option.basetemp
    if basetemp and Path(basetemp).resolve() in journal.resolve().parents:
        config.option.basetemp = os.path.join(basetemp, "pytest")


def activate(config: pytest.Config, is_suites_worker: bool) -> None:
    given = getattr(config, "workerinput", {}).get("accelshard")
    is_worker = bool(given)
    runner, journaling = (Runner(**given), None) if given else begin(config)
    # `accelshard pytest` serves needs and splits cases itself.
    in_suite = journaling.in_suite if journaling else is_suites_worker
    journal = journaling if runner.shard_folder else None  # for what a shard's wrapper is told
    if is_worker and runner.total_shards > 1:
        runner.show_index_to_cases(config)
    environ = dict(os.environ)
    inherited = InheritedLease.of(environ)
    parts: list[object] = []
    if config.option.accelshard_store_durations:
        parts += [Stopwatch(), None if is_worker else Recording(config, runner, journal)]
    if inherited:
        leases.borrow_python(inherited)
        settings = read_surroundings(environ).for_pytest(str(config.rootpath))
        devices = inherited.leased_devices()
        if exclusions := list(settings.rules.exclusions_for(settings.target, devices)):
            parts.append(Excluding(exclusions))
        parts += [Reasons(), SharedTeardowns() if runner.keeps_results else None]
        if journaling and settings.under_bazel and settings.warnings_file:
            parts.append(ShortfallWarnings(settings.warnings_file, len(devices)))
        if not in_suite:
            parts.append(LeaseCheck(inherited, settings.rules.case_needs))
        if inherited.root and is_worker and not in_suite:
            leases.hold(config, settings.pool.state_dir, inherited)
    if inherited and not _another_is_sharding(config, runner):
        users_xml = protocol.users_xml(config, runner)
        parts += protocol.follow(config, runner, journal)
        parts.append(Sharding(config, runner, journal, in_suite))
        if runner.total_shards > 1:
            from accelshard.pytest_plugin.outputs import keep_apart

            keep_apart(config, runner, journal, users_xml)
        if runner.shard_folder and config.pluginmanager.has_plugin("cacheprovider"):
            from accelshard.pytest_plugin.last_failed import LastFailed

            parts.append(LastFailed(config, runner, journal))
    if journaling:
        leases.set_environment(config, {PYTEST_VARIABLE: str(os.getpid())})
        parts.append(_Workers(runner))
        is_merged = runner.has_siblings or runner.keeps_results
        if is_merged and (limit := warning_limit(config)) is not None:
            parts.append(WarningCount(journaling, limit))
        if journaling.writer:
            _keep_basetemp_off(config, Path(journaling.writer.path))
        if journaling.writer and not in_suite:
            parts.append(WorkerExits(journaling.writer.path))
        if inherited and inherited.root and not in_suite:
            parts.append(worker_leases := leases.WorkerLeases(config, inherited, runner))
            journaling.place = worker_leases.note
    for part in filter(None, parts):
        config.pluginmanager.register(part)
