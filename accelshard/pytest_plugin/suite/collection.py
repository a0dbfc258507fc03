"""What the collector says the suite is, and the copy of it that is kept for the next run."""

from __future__ import annotations

import json
import os
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import pytest

import accelshard
from accelshard.base import files
from accelshard.needs import ALL, Need
from accelshard.pytest_plugin.cases.digest import digest
from accelshard.pytest_plugin.cases.requirements import Requirements
from accelshard.rules import Exclusion
from accelshard.shards.split import Case, split
from accelshard.wrapper.settings import Settings

# Every host of a matrix must reach one split, so these stand for what its devices would say.
_TYPICAL_SLOTS, _TYPICAL_DEVICES = 8, 4
_SELECTING_OPTIONS = ("keyword", "markexpr", "deselect", "ignore", "ignore_glob")


class CollectedCase(NamedTuple):
    case: Case
    requirements: Requirements
    fingerprint: str | None  # tells it from another case of the same name; None if nothing can
    skips: tuple[str, ...]  # the reasons of the skip marks that hold here
    is_dropped: bool  # by a hook, perhaps for want of the devices that it states


class Collection(NamedTuple):
    cases: list[CollectedCase]
    paths: dict[str, str]  # by the file's name in node ids
    seconds: dict[str, float]  # by path, of every file that was collected
    skipped_with_needs: list[str]  # modules that skipped themselves, and seem to state needs
    needs_in_use: list[int]
    is_retry: bool  # --lf has chosen the cases

    def encode(self) -> str:
        return json.dumps(self)

    @staticmethod
    def decode(text: str) -> Collection:
        listed, *rest = json.loads(text)
        cases = [
            CollectedCase(Case(*_tuples(case)), Requirements(*_tuples(stated)), *_tuples(more))
            for case, stated, *more in listed
        ]
        return Collection(cases, *rest)


def _tuples(fields: list[Any]) -> list[Any]:
    return [tuple(field) if type(field) is list else field for field in fields]


def case_exclusions(settings: Settings) -> list[Exclusion]:
    """List the exclusions that name cases, whatever the devices."""
    rules = settings.rules
    return [each for each in rules.exclusions if each.cases and each.covers(settings.target)]


def unique_names(node_ids: list[str]) -> list[str]:
    """pytest lets two cases have one node id, as with --keep-duplicates."""
    seen: Counter[str] = Counter()
    names = []
    for node_id in node_ids:
        names.append(f"{node_id}\0{seen[node_id]}" if seen[node_id] else node_id)
        seen[node_id] += 1
    return names


def node_id_of(name: str) -> str:
    return name.partition("\0")[0]


def shards_of(
    collection: Collection, known: dict[str, float], settings: Settings, total: int, unit: str
) -> dict[str, int]:
    """Split by device time. `known` are recorded durations; estimates differ between hosts."""
    kept = [each for each in collection.cases if not each.is_dropped]
    rules, own = settings.rules.case_needs, settings.need()
    weights = {each: _weight(each.need(rules, own)[0]) for each in {k.requirements for k in kept}}
    if len(set(weights.values())) > 1:
        mean = sum(known.values()) / len(known) if known else 1.0
        known = {k.case.name: known.get(k.case.name, mean) * weights[k.requirements] for k in kept}
    return split([each.case for each in kept], known, total, unit)


def _weight(need: Need) -> int:
    count = _TYPICAL_DEVICES if need.gpus == ALL else max(need.count, 1)
    return count * _TYPICAL_SLOTS if need.exclusive else count


class LastCollection:
    """The last slow collection, kept beside the estimates. Losing it costs only time."""

    def __init__(self, config: pytest.Config, settings: Settings, estimates: Path) -> None:
        self._file = None if files.is_stream(estimates) else Path(f"{estimates}.collection")
        selection = [config.args, *(config.getoption(name, None) for name in _SELECTING_OPTIONS)]
        place = str(config.invocation_params.dir)
        self._key = ascii([accelshard.__version__, place, selection, settings.rules])

    def load(self) -> tuple[Collection, float] | None:
        """Give it and its collector's start in seconds, if it was of the same selection."""
        with suppress(OSError, ValueError):
            check, seconds, text = (self._file.read_text() if self._file else "").split(" ", 2)
            if check == digest([self._key, seconds, text]):
                return Collection.decode(text), float(seconds)
        return None

    def store(self, text: str, seconds: float) -> None:
        if self._file:
            check = digest([self._key, str(seconds), text])
            with suppress(OSError):  # a case's parameters may be secrets, hence the mode
                descriptor = os.open(self._file, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
                with open(descriptor, "w") as file:
                    file.write(f"{check} {seconds} {text}")
