"""Splits the collected cases, and deselects those of the other shards."""

from __future__ import annotations

import os
import sys
import zlib
from pathlib import Path
from typing import Any

import pytest

from accelshard.base.errors import say
from accelshard.merging.requests import FailureLimit
from accelshard.pytest_plugin.cases import description, parameters
from accelshard.pytest_plugin.cases.keep_together import PartedDependencies
from accelshard.pytest_plugin.journaling import Journaling
from accelshard.pytest_plugin.protocol import deselect
from accelshard.pytest_plugin.recording import recorded_durations
from accelshard.pytest_plugin.runner import Runner
from accelshard.results.journal import Parameters
from accelshard.results.sessions import Collected
from accelshard.shards import slurm
from accelshard.shards.split import split

_WORKER_KEY = "accelshard_sharding"
_STEPWISE_OPTIONS = ("stepwise", "stepwise_skip", "stepwise_reset")


class Sharding:
    def __init__(
        self,
        config: pytest.Config,
        runner: Runner,
        journal: Journaling | None,
        in_suite: bool,
    ) -> None:
        self._config, self._runner = config, runner
        self._journal = journal
        self._is_worker = hasattr(config, "workerinput")
        self._is_splitting = runner.total_shards > 1
        # Under `accelshard pytest`, the main process splits the suite instead.
        self._splits_here = self._is_splitting and not in_suite
        self._known = recorded_durations(config) if self._splits_here else {}
        self._split: list[str] = []  # encoded, so that a worker can send it
        self._noted: list[str] = []
        self._has_cases = False
        # Otherwise each shard has its own failures, from a run that may have had another split.
        shares_failures = runner.has_siblings and bool(journal and journal.is_first)
        self._xdist_mode, self._shares_failures = getattr(config, "workerinput", {}).get(
            _WORKER_KEY, (description.xdist_mode(config), shares_failures)
        )
        if runner.status_file and not self._is_worker:
            # Not empty, so that a script's next pytest can tell that it was not another framework.
            Path(runner.status_file).write_text("accelshard")
        if self._is_splitting or in_suite:
            self._turn_stepwise_off("a shard" if self._is_splitting else "`accelshard pytest`")
        if self._is_splitting:
            self._check_hash_seed()
            self._share_random_seed()
        elif not (self._is_worker or runner.status_file or "TEST_SRCDIR" in os.environ):
            slurm.warn_of_unsharded_tasks(dict(os.environ))

    def _turn_stepwise_off(self, subject: str) -> None:
        """Turn --stepwise into -x: it drops the cases before a failure, which may not have run."""
        if any(self._config.getoption(name, False) for name in _STEPWISE_OPTIONS):
            vars(self._config.option).update(dict.fromkeys(_STEPWISE_OPTIONS, False), maxfail=1)
            self._warn(f"{subject} cannot resume from --stepwise, so it acts as -x; use --lf -x")

    def _check_hash_seed(self) -> None:
        if sys.flags.ignore_environment or not os.environ.get("PYTHONHASHSEED", "").isdecimal():
            self._warn(
                "each shard has its own hash seed, so parameters from a set may be lost; "
                "give Python a PYTHONHASHSEED that is a number"
            )

    def _share_random_seed(self) -> None:
        """Give all shards one pytest-randomly seed, since a module may draw parameters from it."""
        if self._config.getoption("randomly_seed", None) == "default":
            # The run's folder has a random name, and only siblings know it.
            run_folder = os.path.dirname(self._runner.shard_folder)
            seed = zlib.crc32(os.fsencode(run_folder)) if self._runner.has_siblings else 0
            self._config.option.randomly_seed = seed

    def _warn(self, text: str) -> None:
        if not self._is_worker:
            say(f"warning: {text}")

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput[_WORKER_KEY] = self._xdist_mode, self._shares_failures

    @pytest.hookimpl(tryfirst=True)  # every filter has run, so what is left can be balanced
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        items = session.items
        # Failures that no other shard knows of are all run here.
        if self._splits_here and (self._shares_failures or not is_retry(self._config, items)):
            self._keep_own(items)
        self._note_split()
        if hasattr(self._config, "workeroutput"):
            self._config.workeroutput[_WORKER_KEY] = self._has_cases, self._split

    def _keep_own(self, items: list[pytest.Item]) -> None:
        runner, unit = self._runner, self._config.option.accelshard_shard_by
        described = description.cases_of(items, self._xdist_mode)
        shards = split(described, self._known, runner.total_shards, unit)
        self._has_cases = bool(items)
        # A script's retry may run in some shards only, and is not compared.
        is_first = self._shares_failures or not self._config.getoption("lf", False)
        if (runner.has_siblings and is_first) or runner.keeps_results:
            by_name = {item.nodeid: item for item in items}
            parted = parameters.entries(lambda name: parameters.described(by_name[name]), shards)
            self._split = [entry.encode() for entry in (Collected.of(shards), *parted)]
        keep = [shards[item.nodeid] == runner.shard_index for item in items]
        if "pytest_dependency" in sys.modules:
            elsewhere = [item for item, is_kept in zip(items, keep, strict=True) if not is_kept]
            self._config.pluginmanager.register(PartedDependencies(elsewhere))
        deselect(self._config, items, keep)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if told := getattr(node, "workeroutput", {}).get(_WORKER_KEY):
            self._has_cases, self._split = told
            self._note_split()

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._has_cases and session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
            session.exitstatus = pytest.ExitCode.OK  # they are all in other shards
        if self._journal and self._config.option.maxfail:
            self._journal.add(FailureLimit(count=self._config.option.maxfail))

    def _note_split(self) -> None:
        if self._journal and self._split and self._split != self._noted:
            collected, *parted = self._noted = self._split
            self._journal.add(Collected.decode(collected), *map(Parameters.decode, parted))


def is_retry(config: pytest.Config, items: list[pytest.Item]) -> bool:
    """Say whether --lf has chosen the cases. Where it finds no failure, it leaves them all."""
    plugin: Any = config.pluginmanager.get_plugin("lfplugin")
    failures = set(map(str, plugin.lastfailed)) if plugin and config.option.lf else set()
    return any(item.nodeid in failures for item in items)
