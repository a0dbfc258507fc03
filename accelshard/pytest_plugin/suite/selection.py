"""Which of the cases that workers find belong to this run, under --shard and --lf."""

from __future__ import annotations

from collections import defaultdict

import pytest

from accelshard.base.errors import Error
from accelshard.merging.cache import FAILED_KEY
from accelshard.needs import ALL, Need
from accelshard.pytest_plugin.cases.digest import digest
from accelshard.pytest_plugin.runner import Runner
from accelshard.pytest_plugin.suite.crews import Crew
from accelshard.pytest_plugin.suite.survey import Survey, node_id_of
from accelshard.shards.split import Case, split
from accelshard.wrapper.settings import Settings

_FINDERS_KEY = "accelshard/finders"
# Every host of a matrix must reach one split, so these stand for what its devices would say.
_TYPICAL_SLOTS, _TYPICAL_DEVICES = 8, 4


def is_whole_suite(config: pytest.Config) -> bool:
    return not (config.option.file_or_dir or config.getoption("lf", False))


def split_by_device_time(
    config: pytest.Config, survey: Survey, known: dict[str, float], settings: Settings, total: int
) -> dict[str, int]:
    """`known` are recorded durations, and never estimates, which differ from host to host."""
    weights = {
        traits: _weight(traits.need(settings.rules.case_needs, settings.need())[0])
        for traits in set(survey.traits)
    }
    if len(set(weights.values())) > 1:
        mean = sum(known.values()) / len(known) if known else 1.0
        known = {
            case.name: known.get(case.name, mean) * weights[traits]
            for case, traits in zip(survey.cases, survey.traits, strict=True)
        }
    return split(survey.cases, known, total, config.option.accelshard_shard_by)


def _weight(need: Need) -> int:
    count = _TYPICAL_DEVICES if need.gpus == ALL else max(need.count, 1)
    return count * _TYPICAL_SLOTS if need.exclusive else count


class Shard:
    """The first collection is split. A case found later goes to a shard that will find it too."""

    def __init__(self, config: pytest.Config, settings: Settings, runner: Runner) -> None:
        self._config, self._settings = config, settings
        self._index, self._total = runner.shard_index, runner.total_shards
        self._shards: dict[str, int] = {}
        self._shards_with: dict[Crew, set[int]] = defaultdict(set)
        self._left_to_others: set[str] = set()

    def deal(
        self,
        survey: Survey,
        known: dict[str, float],
        crew_of: dict[str, Crew],
        in_every_shard: list[Crew],
    ) -> None:
        self._shards = split_by_device_time(
            self._config, survey, known, self._settings, self._total
        )
        for name, crew in crew_of.items():
            self._shards_with[crew].add(self._shards[name])
        for crew in in_every_shard:
            self._shards_with[crew] = set(range(self._total))

    def check_alike(self, names: set[str]) -> None:
        """Other jobs may have split what this worker collected instead."""
        if unlike := names ^ self._shards.keys():
            raise Error(
                f"only some of the devices collect {node_id_of(min(unlike))}, so the shards may "
                "disagree on the split",
                "choose one kind of device, with a mask or ACCELSHARD_VENDOR",
            )

    def owns(self, case: Case, finder: Crew) -> bool:
        if case.name in self._shards:
            return self._shards[case.name] == self._index
        if not (finders := self._shards_with[finder]):  # no other shard is sure to find it
            return case.name not in self._left_to_others
        owner = max(finders, key=lambda index: digest([f"{case.file} {index}"]))
        if owner != self._index:
            self._left_to_others.add(case.name)
        return owner == self._index


class LastFailed:
    """pytest applies --lf in each worker, and runs everything where it finds no failure."""

    def __init__(self, config: pytest.Config) -> None:
        self._cache = getattr(config, "cache", None)
        self.is_asked = bool(self._cache and config.getoption("lf", False))
        self._failed = set(self._cache.get(FAILED_KEY, {})) if self._cache else set()
        kept = self._cache.get(_FINDERS_KEY, {}) if self._cache else {}
        self._finders = {case: need for case, need in kept.items() if case in self._failed}

    def has_failed(self, case: Case) -> bool:
        return not self._failed.isdisjoint((node_id_of(case.name), case.owner, case.file))

    def finders(self) -> list[Need]:
        """The needs of the workers that found a failed case which the first did not collect."""
        return list(map(Need.decode, set(self._finders.values()))) if self.is_asked else []

    def remember(self, node_id: str, finder: Need) -> None:
        if self._cache:
            self._finders[node_id] = finder.encode()
            self._cache.set(_FINDERS_KEY, self._finders)
