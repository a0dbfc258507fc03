"""Recording how long cases take."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from accelshard.base import children
from accelshard.merging.requests import DurationsFile
from accelshard.pytest_plugin.journaling import Journaling, now
from accelshard.pytest_plugin.reporting import reported
from accelshard.pytest_plugin.runner import Runner
from accelshard.results import durations


def recorded_durations(config: pytest.Config) -> dict[str, float]:
    _, source = _durations_files(config)
    return durations.read(source) if source else {}


def _durations_files(config: pytest.Config) -> tuple[Path, Path | None]:
    """Give the durations file to record in, and the one to balance by."""
    here = config.invocation_params.dir
    if named := config.option.accelshard_durations:
        is_new = config.option.accelshard_store_durations and not (here / named).exists()
        return here / named, None if is_new else here / named
    folders = config.rootpath, here
    for folder in folders:
        if (ours := folder / durations.FILE_NAME).exists():
            return ours, ours
    pytest_splits = [folder / durations.PYTEST_SPLIT_FILE_NAME for folder in folders]
    return config.rootpath / durations.FILE_NAME, next(filter(Path.exists, pytest_splits), None)


class Stopwatch:
    """Times each phase by a clock that freezegun and time-machine leave alone."""

    def __init__(self) -> None:
        self._seconds: float | None = None

    def _time(self) -> Generator[None, None, None]:
        began = now()
        yield
        self._seconds = now() - began

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_setup(self) -> Generator[None, None, None]:
        yield from self._time()

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        yield from self._time()

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_teardown(self) -> Generator[None, None, None]:
        yield from self._time()

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, Any, None]:
        report = (yield).get_result()
        if self._seconds is not None:  # otherwise this is a subtest's
            report.duration, self._seconds = self._seconds, None


class Recording:
    def __init__(self, config: pytest.Config, runner: Runner, journal: Journaling | None) -> None:
        self._runner, self._journal = runner, journal
        self._file, source = _durations_files(config)
        known = durations.read(source) if source else {}
        self._inherited = {} if source == self._file else known  # from pytest-split's file
        self._phases: dict[str, dict[str, float]] = defaultdict(dict)
        self._ran: set[str] = set()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        # A call's report comes after those of its subtests, and includes their time.
        self._phases[report.nodeid][report.when] = report.duration
        if report.when == "call" and report.skipped and not hasattr(report, "wasxfail"):
            self._ran.discard(report.nodeid)
        elif report.when == "call":
            self._ran.add(report.nodeid)

    def _figure(self, case: str) -> float:
        if case not in self._ran:
            return self._inherited.get(case, durations.UNMEASURED)
        return max(round(sum(self._phases[case].values()), 4), durations.LEAST_SECONDS)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        runner = self._runner
        recorded = {
            case: self._figure(case)
            for case, phases in self._phases.items()
            if "teardown" in phases
        }
        path = Path(runner.outputs_folder, self._file.name) if runner.outputs_folder else self._file
        whole = path
        if runner.outputs_folder or runner.total_shards > 1:
            path = durations.part_of(path, runner.shard_index, runner.total_shards)
            if not self._journal or self._journal.is_first:
                path.unlink(missing_ok=True)
        with reported():
            children.call(durations.record, str(path), recorded)
        if self._journal and path != whole:
            self._journal.add(DurationsFile(path=str(whole)))
