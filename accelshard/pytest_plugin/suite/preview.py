"""--collect-only: the cases that a run would begin with, collected in the main process."""

from __future__ import annotations

import pytest

from accelshard.pytest_plugin.protocol import deselect
from accelshard.pytest_plugin.recording import recorded_durations
from accelshard.pytest_plugin.reporting import reported
from accelshard.pytest_plugin.runner import Runner
from accelshard.pytest_plugin.suite.selection import split_by_device_time
from accelshard.pytest_plugin.suite.survey import questions_for
from accelshard.pytest_plugin.suite.surveyor import Surveyor
from accelshard.wrapper.settings import Settings


class Preview:
    def __init__(self, settings: Settings, runner: Runner) -> None:
        self._settings, self._runner = settings, runner

    def pytest_configure(self, config: pytest.Config) -> None:
        self._surveyor = Surveyor(config, questions_for(config, self._settings))
        config.pluginmanager.register(self._surveyor)

    @pytest.hookimpl(tryfirst=True)  # before pytest prints them
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        survey, runner = self._surveyor.survey(session.items), self._runner
        if runner.total_shards > 1 and not survey.is_retry:
            survey = survey._replace(cases=self._surveyor.describe(session.items))
            with reported():
                known = recorded_durations(session.config)
                shards = split_by_device_time(
                    session.config, survey, known, self._settings, runner.total_shards
                )
            keep = [shards[case.name] == runner.shard_index for case in survey.cases]
            deselect(session.config, session.items, keep)
