"""pytest's record of failures in a shard, which reads it but leaves the writing to the wrapper."""

from __future__ import annotations

import fcntl
import os
import shutil
from pathlib import Path
from typing import Any

import pytest

from accelshard.merging import cache
from accelshard.merging.requests import CacheFolder, CollectsAgain
from accelshard.pytest_plugin.journaling import Journaling
from accelshard.pytest_plugin.runner import Runner
from accelshard.results.journal import read_journals

_WORKER_KEY = "accelshard_failures"


class LastFailed:
    def __init__(self, config: pytest.Config, runner: Runner, journal: Journaling | None) -> None:
        """Take over pytest's record of failures. With no journal, this is an xdist worker."""
        self._config, self._runner, self._journal = config, runner, journal
        self._failures: list[str] | None = getattr(config, "workerinput", {}).get(_WORKER_KEY)
        self._suspects: set[str] = set()
        self._mended: list[str] = []
        named = os.path.expandvars(os.path.expanduser(config.getini("cache_dir")))
        self._folder = config.rootpath / named
        if config.option.cacheclear and runner.has_siblings:
            config.option.cacheclear = False
            self._clear_once()
        self._intercept()

    def _clear_once(self) -> None:
        """Clear the cache once for all shards, so that a late one removes nothing in use."""
        with Path(self._runner.shard_folder).with_name("cache-cleared").open("a+b") as mark:
            fcntl.flock(mark, fcntl.LOCK_EX)
            if not mark.seek(0, os.SEEK_END):
                for part in ("d", "v"):
                    shutil.rmtree(self._folder / part, ignore_errors=True)
                mark.write(b"1")

    def _intercept(self) -> None:
        # On the class, since pytest reads the record in the very hook that makes the cache.
        original_get, original_set = pytest.Cache.get, pytest.Cache.set

        def is_ours(store: pytest.Cache) -> bool:  # a case may run another pytest in this process
            return store is getattr(self._config, "cache", None)

        def get(store: pytest.Cache, key: str, default: Any) -> Any:
            if not (is_ours(store) and key == cache.FAILED_KEY):
                return original_get(store, key, default)
            if self._failures is None:
                earlier = read_journals(self._runner.shard_folder)
                self._failures = cache.failures_after(earlier, original_get(store, key, {}))
            return dict.fromkeys(self._failures, True)

        def set_(store: pytest.Cache, key: str, value: object) -> None:
            if not (is_ours(store) and key in (cache.FAILED_KEY, cache.SEEN_KEY)):
                original_set(store, key, value)

        patch = pytest.MonkeyPatch()
        self._config.add_cleanup(patch.undo)
        patch.setattr(pytest.Cache, "get", get)
        patch.setattr(pytest.Cache, "set", set_)

    def pytest_sessionstart(self) -> None:
        if self._journal:
            self._journal.add(CacheFolder(path=str(self._folder)))
            if not self._folder.exists():  # pytest then makes it, with its .gitignore
                self._config.cache.set("accelshard/sharded", True)
        self._suspects = set(self._config.cache.get(cache.FAILED_KEY, {}))

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput[_WORKER_KEY] = list(self._config.cache.get(cache.FAILED_KEY, {}))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if self._journal and not report.failed and report.nodeid in self._suspects:
            self._mended.append(report.nodeid)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        # Until its cases have run, a file that collects again must stay in the record.
        is_whole = not (session.shouldfail or session.shouldstop or self._config.option.collectonly)
        if self._journal and self._mended and is_whole:
            self._journal.add(CollectsAgain(collectors=tuple(self._mended)))
