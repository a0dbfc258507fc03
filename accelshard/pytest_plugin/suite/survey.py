"""What a worker tells the main process of the cases that it collected."""

from __future__ import annotations

import fcntl
import json
from collections import Counter
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from accelshard.base.errors import Error
from accelshard.pytest_plugin.cases.description import xdist_mode
from accelshard.pytest_plugin.cases.digest import digest
from accelshard.pytest_plugin.cases.requirements import Requirements
from accelshard.rules import Exclusion
from accelshard.shards.split import Case
from accelshard.wrapper.settings import Settings

# In a worker's output: digests of the parameters of each function that it ran only part of.
PARAMETERS = "accelshard_parameters"


class Questions(NamedTuple):
    file: str  # for the answer
    xdist_mode: str
    needs: list[tuple[tuple[str, ...], tuple[str, ...]]]  # each [[need]]'s cases and markers
    exclusions: list[tuple[str, ...]]  # each one's cases
    ignores_last_failed: bool = False
    may_retry: bool = False  # so that only the main process knows which failures count
    samples: str = ""  # the sampler's folder
    asks_a_second: float = 0.0


def case_exclusions(settings: Settings) -> list[Exclusion]:
    """Those that name cases, whatever the devices."""
    rules = settings.rules
    return [each for each in rules.exclusions if each.cases and each.covers(settings.target)]


def questions_for(config: pytest.Config, settings: Settings) -> Questions:
    return Questions(
        file="",
        xdist_mode=xdist_mode(config),
        needs=[(rule.cases, rule.markers) for rule in settings.rules.case_needs],
        exclusions=[exclusion.cases for exclusion in case_exclusions(settings)],
    )


class Survey(NamedTuple):
    cases: list[Case]
    traits: list[Requirements]  # of each case
    hidden: list[tuple[Case, Requirements]]  # those with a need that a conftest took away here
    skipped_with_needs: list[str]  # modules that skipped themselves, and seem to state needs
    may_hide_more: bool  # a module that speaks of devices skipped itself here
    needs_in_use: list[int]
    is_retry: bool
    rewritten_masks: list[str]  # the lease's variables that the suite has changed
    places: dict[str, int]  # by name, in the worker's list


def write(survey: Survey, path: Path, describe: Callable[[], list[Case]]) -> None:
    """The cases go in a file of their own, which only the first worker to have them writes."""
    listing = path.with_name(digest(["\n".join(survey.places)]))
    with listing.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        if not listing.stat().st_size:
            file.write(json.dumps(describe()))
    numbers = {traits: number for number, traits in enumerate(dict.fromkeys(survey.traits))}
    fields = survey._asdict() | {"traits": [numbers[traits] for traits in survey.traits]}
    del fields["cases"], fields["places"]
    path.write_text(json.dumps([str(listing), fields, list(numbers)]))


def read(path: Path, node_ids: list[str]) -> Survey:
    """`node_ids` are the cases as xdist numbers them."""
    survey = _parse(path.read_text()) if path.exists() else None
    if not (survey and list(survey.places) == unique_names(list(node_ids))):
        raise Error(
            "a worker's cases changed after they were collected",
            "change them in pytest_collection_modifyitems, not in pytest_collection_finish",
        )
    return survey


@lru_cache(maxsize=2)  # most workers send the same
def _parse(text: str) -> Survey:
    listing, fields, kinds = json.loads(text)
    kinds = [Requirements(*_tuples(kind)) for kind in kinds]
    fields["traits"] = [kinds[number] for number in fields["traits"]]
    fields["hidden"] = [(Case(*_tuples(c)), Requirements(*_tuples(t))) for c, t in fields["hidden"]]
    cases = [Case(*_tuples(case)) for case in json.loads(Path(listing).read_text())]
    return Survey(**fields, cases=cases, places={case.name: at for at, case in enumerate(cases)})


def _tuples(fields: list[Any]) -> list[Any]:
    return [tuple(field) if type(field) is list else field for field in fields]


def unique_names(node_ids: list[str]) -> list[str]:
    """pytest lets two cases have one node id, as with --keep-duplicates."""
    if len(set(node_ids)) == len(node_ids):
        return node_ids
    seen: Counter[str] = Counter()
    names = []
    for node_id in node_ids:
        names.append(f"{node_id}\0{seen[node_id]}" if seen[node_id] else node_id)
        seen[node_id] += 1
    return names


def node_id_of(name: str) -> str:
    return name.partition("\0")[0]
