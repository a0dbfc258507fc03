"""Switching the plugin's parts on for one pytest process."""

from __future__ import annotations

import dataclasses
import os
from pathlib import Path
from typing import Any

import pytest

from accelshard.pytest_plugin import leases, outputs, protocol
from accelshard.pytest_plugin.journaling import Journaling
from accelshard.pytest_plugin.last_failed import LastFailed
from accelshard.pytest_plugin.recording import Recording, Stopwatch
from accelshard.pytest_plugin.runner import Runner
from accelshard.pytest_plugin.sharding import Sharding
from accelshard.pytest_plugin.skipping import Excluding, Shortfalls
from accelshard.results.journal import Journal
from accelshard.wrapper.environment import PYTEST_VARIABLE
from accelshard.wrapper.inherited import LEASE_VARIABLE, InheritedLease
from accelshard.wrapper.settings import read_surroundings

_BEGUN = pytest.StashKey[tuple[Runner, "Journal | None"]]()


class _Workers:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["accelshard"] = dataclasses.asdict(self._runner)


def begin(config: pytest.Config) -> tuple[Runner, Journal | None]:
    """What comes before any conftest, which may copy the environment or end the process."""
    if _BEGUN not in config.stash:
        runner, journal = Runner.of(dict(os.environ)), None
        if LEASE_VARIABLE in os.environ:
            runner.hide_from_children(config)
            if runner.journal_folder:
                journal = Journal(Path(runner.journal_folder))
                config.add_cleanup(journal.close)
            if runner.total_shards > 1:
                outputs.divert_coverage(config, runner, journal)
        config.stash[_BEGUN] = runner, journal
    return config.stash[_BEGUN]


def _another_is_sharding(config: pytest.Config, runner: Runner) -> bool:
    # pytest-bazel shards through pytest-shard's options; `splits` is pytest-split's.
    by_option = config.getoption("num_shards", 1) > 1 or config.getoption("splits", None)
    return runner.is_taken or bool(by_option)


def activate(config: pytest.Config, in_suite: bool) -> None:
    """`in_suite`: under `accelshard pytest`, which serves needs and splits cases itself."""
    given = getattr(config, "workerinput", {}).get("accelshard")
    is_worker = bool(given)
    runner, journal = (Runner(**given), None) if given else begin(config)
    if is_worker and runner.total_shards > 1:
        runner.show_index_to_cases(config)
    environ = dict(os.environ)
    inherited = InheritedLease.of(environ)
    parts: list[object] = []
    recording = None
    if config.option.accelshard_store_durations:
        recording = None if is_worker else Recording(config, runner, journal)
        parts += [Stopwatch(), recording]
    if inherited:
        leases.borrow_python(inherited)
        settings = read_surroundings(environ)
        devices = inherited.leased_devices()
        if exclusions := list(settings.rules.exclusions_for(settings.target, devices)):
            parts.append(Excluding(exclusions))
        if not in_suite:
            parts.append(Shortfalls(inherited, settings.with_case_needs().rules.case_needs))
        if inherited.root and is_worker and not in_suite:
            leases.hold(config, settings.pool.state_dir, inherited)
    if inherited and not _another_is_sharding(config, runner):
        users_xml = protocol.users_xml(config, runner)
        parts += protocol.follow(config, runner, journal)
        parts.append(Sharding(config, runner, journal, recording, in_suite))
        if runner.total_shards > 1:
            outputs.keep_apart(config, runner, journal, users_xml)
        if runner.journal_folder and config.pluginmanager.has_plugin("cacheprovider"):
            parts.append(LastFailed(config, runner, journal))
    if journal:
        parts.append(Journaling(journal))
    if not is_worker:
        leases.set_environment(config, {PYTEST_VARIABLE: "1"})
        parts.append(_Workers(runner))
        if inherited and inherited.root and not in_suite:
            parts.append(leases.WorkerLeases(config, inherited, runner))
    for part in filter(None, parts):
        config.pluginmanager.register(part)
