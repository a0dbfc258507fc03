"""--collect-only: the suite as the collector would see it, collected in the main process."""

from __future__ import annotations

import pytest

from accelshard.pytest_plugin.protocol import deselect
from accelshard.pytest_plugin.recording import recorded_durations
from accelshard.pytest_plugin.reporting import reported
from accelshard.pytest_plugin.runner import Runner
from accelshard.pytest_plugin.suite.collecting import Collector, WorkerInput
from accelshard.pytest_plugin.suite.collection import shards_of
from accelshard.wrapper.settings import Settings


class Preview:
    def __init__(self, settings: Settings, runner: Runner) -> None:
        self._settings, self._runner = settings, runner

    def pytest_configure(self, config: pytest.Config) -> None:
        self._collector = Collector(config, WorkerInput.of(config, self._settings))
        config.pluginmanager.register(self._collector)

    @pytest.hookimpl(tryfirst=True)  # before pytest prints them
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        config, runner = session.config, self._runner
        collection = self._collector.describe(session.items, with_dropped=False)
        unit = config.option.accelshard_shard_by
        if runner.total_shards > 1 and not collection.is_retry:
            with reported():
                known = recorded_durations(config)
            shards = shards_of(collection, known, self._settings, runner.total_shards, unit)
            keep = [shards[each.case.name] == runner.shard_index for each in collection.cases]
            deselect(config, session.items, keep)
