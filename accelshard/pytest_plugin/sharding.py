"""Keeping one shard's cases, and recording how long cases take."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from pathlib import Path
from typing import Any

import pytest

from accelshard import own_python
from accelshard.pytest_plugin.protocol import deselect
from accelshard.pytest_plugin.reporting import reported
from accelshard.pytest_plugin.runner import Runner
from accelshard.run import durations
from accelshard.run.shards import Receipt


def _durations_file(config: pytest.Config) -> tuple[Path, Path | None]:
    """The file to record in, and the one to balance by."""
    here = config.invocation_params.dir
    if named := config.option.accelshard_durations:
        is_new = config.option.accelshard_store_durations and not (here / named).exists()
        return here / named, None if is_new else here / named
    names = (durations.FILE_NAME, durations.PYTEST_SPLIT_FILE_NAME)
    paths = [folder / name for name in names for folder in (config.rootpath, here)]
    found = next(filter(Path.exists, paths), None)
    return (found if found in paths[:2] else None) or paths[0], found


class Sharding:
    def __init__(self, config: pytest.Config, runner: Runner, splitting: bool) -> None:
        self._config = config
        self._is_worker = hasattr(config, "workerinput")
        self._index, self._total = runner.shard_index, runner.total_shards
        self._splitting = splitting and self._total > 1
        self._storing = config.option.accelshard_store_durations and not self._is_worker
        self._file, source = _durations_file(config)
        self._known = (
            durations.read(source) if source and (self._splitting or self._storing) else {}
        )
        self._recorded: dict[str, dict[str, float]] = defaultdict(dict)
        self._split = ""  # stays empty if nothing was collected
        self._outputs = runner.outputs_folder
        self._status_file = runner.status_file if splitting and not self._is_worker else None
        if self._status_file:
            Path(self._status_file).write_text(Receipt(split="").encode())

    @pytest.hookimpl(trylast=True)  # after every filter, so that what is left is balanced
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        if self._splitting and items:
            shards = durations.split((item.nodeid for item in items), self._known, self._total)
            self._split = hashlib.sha256(ascii(sorted(shards.items())).encode()).hexdigest()
            deselect(self._config, items, [shards[item.nodeid] == self._index for item in items])
            if hasattr(self._config, "workeroutput"):
                self._config.workeroutput["accelshard_split"] = self._split

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._split = getattr(node, "workeroutput", {}).get("accelshard_split", self._split)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        # A call's report comes after those of its subtests, and includes their time.
        self._recorded[report.nodeid][report.when] = report.duration

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._split and session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
            session.exitstatus = pytest.ExitCode.OK  # there are cases, all in other shards
        receipt = Receipt(split=self._split)
        if self._storing:
            recorded = {
                case: round(sum(phases.values()), 4) for case, phases in self._recorded.items()
            }
            path = Path(self._outputs, self._file.name) if self._outputs else self._file
            if self._outputs or self._total > 1:
                receipt = receipt.replace(durations_file=str(path))
                path = durations.part_of(path, self._index, self._total)
                path.unlink(missing_ok=True)
            with reported():
                own_python.call(durations.record, str(path), recorded)
        if self._status_file:
            Path(self._status_file).write_text(receipt.encode())
