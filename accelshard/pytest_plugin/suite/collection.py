"""What the collector says the suite is, and the copy of it that is kept for the next run."""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import pytest

import accelshard
from accelshard.base import files
from accelshard.needs import ALL, Need
from accelshard.pytest_plugin.cases.requirements import Requirements
from accelshard.results.origin import digest
from accelshard.rules import Exclusion
from accelshard.shards.split import Case, split
from accelshard.wrapper.settings import Settings

# Every host of a matrix must reach one split, so these stand for what its devices would say.
_TYPICAL_SLOTS, _TYPICAL_DEVICES = 8, 4
XFAIL = "xfail"


class CollectedCase(NamedTuple):
    case: Case
    requirements: Requirements
    path: str
    repeat: int  # among the cases of one path and node id, as with --keep-duplicates
    fingerprint: str | None  # tells it from another case of the same name; None if nothing can
    skips: tuple[str, ...]  # the reasons of the skip marks that hold here, and XFAIL for an xfail
    is_dropped: bool  # by a hook, perhaps for want of the devices that it states


class Collection(NamedTuple):
    cases: list[CollectedCase]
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


def repeats(keys: Iterable[object]) -> Iterator[int]:
    """Count, for each key, how often it has come before."""
    seen: Counter[object] = Counter()
    for key in keys:
        yield seen[key]
        seen[key] += 1


def node_id_of(name: str) -> str:
    """Give a case's node id. Two cases may share one, so a name may have a number after it."""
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
        given = config.invocation_params  # any option may be a plugin's that selects cases
        options = given.args, os.environ.get("PYTEST_ADDOPTS"), config.getini("addopts")
        # An install from git may change the layout, and not the version.
        layout = [kind._fields for kind in (Collection, CollectedCase, Case, Requirements)]
        self._key = ascii([accelshard.__version__, layout, str(given.dir), options, settings.rules])

    def load(self) -> tuple[Collection, float] | None:
        """Give it and its collector's start in seconds, if it was by the same command."""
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
