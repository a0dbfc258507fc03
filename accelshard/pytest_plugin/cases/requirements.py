"""What a case's markers and the project's rules say of its devices. This is their only reading."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import pytest

from accelshard.base.errors import Error
from accelshard.needs import ALL, UNSTATED, Need, resolve
from accelshard.needs.spelling import TEST_SETTINGS, parse_need
from accelshard.pytest_plugin.cases.names import Names
from accelshard.rules import CaseNeed

OUR_MARKER, JAX_MARKER = "accelerator", "multiaccelerator"
_KEYS = [setting.replace("-", "_") for setting in TEST_SETTINGS]
_MULTIACCELERATOR = Need(gpus=ALL, exclusive=True)

Globs = tuple[str, ...]


class Requirements(NamedTuple):
    """All that bears on a case's need, in a form that a worker can send to the main process."""

    marker: str | None = None  # encoded
    mistake: str = ""  # in the marker
    is_multi: bool = False  # it has JAX's marker
    needs: tuple[int, ...] = ()  # the numbers of the [[need]]s that name it
    exclusions: tuple[int, ...] = ()  # likewise

    @property
    def has_stated_need(self) -> bool:
        return self.marker is not None or bool(self.needs)

    @property
    def says_anything(self) -> bool:
        return self.has_stated_need or self.is_multi

    def stated_need(self, rules: Sequence[CaseNeed]) -> Need:
        """Give what our marker states, and for the rest, what the last [[need]] does."""
        layers = [Need.decode(self.marker or ""), *(rules[n].need for n in reversed(self.needs))]
        return reduce(Need.over, layers, UNSTATED)

    def need(self, rules: Sequence[CaseNeed], runs_need: Need) -> tuple[Need, int]:
        """Give the case's whole need, and the fewest devices that `all` may come to."""
        if not self.says_anything:
            return runs_need, 1
        need = resolve(
            marker=self.stated_need(rules),
            tag=_MULTIACCELERATOR if self.is_multi else UNSTATED,
            # A case that says anything of devices does not fall back to the CPU.
            default=runs_need.replace(gpus=runs_need.count or 1),
        )
        return need, 2 if self.is_multi and need.gpus == ALL else 1


def requirements_of(
    items: list[pytest.Item], needs: Sequence[tuple[Globs, Globs]], exclusions: Sequence[Globs]
) -> dict[pytest.Item, Requirements]:
    """Read each case's requirements.

    `needs` has each [[need]]'s cases and markers, and `exclusions` each exclusion's cases.
    """
    names = Names(items)
    named_by = _matches(names, [cases for cases, _ in needs])
    excluded_by = _matches(names, exclusions)
    with_marker: dict[str, list[int]] = defaultdict(list)  # the needs that name no case
    for number, (cases, markers) in enumerate(needs):
        for marker in () if cases else markers:
            with_marker[marker].append(number)
    by_markers: dict[object, tuple[Requirements, set[str]]] = {}
    found = {}
    for item in items:
        # The cases of one function mostly share their markers, and there may be thousands.
        if (key := (id(item.parent), *map(id, item.own_markers))) not in by_markers:
            marked = {mark.name for mark in item.iter_markers()}
            numbers = {number for name in marked for number in with_marker.get(name, ())}
            by_markers[key] = read_markers(item)._replace(needs=tuple(sorted(numbers))), marked
        found[item], marked = by_markers[key]
        if item in named_by or item in excluded_by:
            numbers = {n for n in named_by[item] if not needs[n][1] or marked & {*needs[n][1]}}
            found[item] = found[item]._replace(
                needs=tuple(sorted(numbers.union(found[item].needs))),
                exclusions=tuple(excluded_by[item]),
            )
    return found


def _matches(names: Names, rules: Sequence[Globs]) -> dict[pytest.Item, list[int]]:
    """Give the numbers of the rules whose globs match each case."""
    numbers = defaultdict(list)
    for number, globs in enumerate(rules):
        for item in {item for glob in globs for item in names.matching(glob)}:
            numbers[item].append(number)
    return numbers


def read_markers(item: pytest.Item) -> Requirements:
    """Give what the case's markers say, without the project's rules."""
    marks = list(item.iter_markers())
    found = Requirements(is_multi=any(mark.name == JAX_MARKER for mark in marks))
    if any(mark.name == OUR_MARKER for mark in marks):
        try:
            need = reduce(Need.over, map(_need_in, _ours_nearest_first(item)), UNSTATED)
        except Error as error:
            return found._replace(marker="", mistake=str(error))
        return found._replace(marker=need.encode())
    return found


def _ours_nearest_first(item: pytest.Item) -> list[pytest.Mark]:
    """pytest's own order has a parameter after its function, and a class after its bases."""
    marks = list(getattr(getattr(item, "callspec", None), "marks", ()))
    for node in reversed(item.listchain()):
        for cls in node.obj.__mro__ if isinstance(node, pytest.Class) else ():
            declared = vars(cls).get("pytestmark", [])
            listed = declared if isinstance(declared, list) else [declared]
            marks += [getattr(mark, "mark", mark) for mark in listed]
        marks += node.own_markers
    return [mark for mark in marks if getattr(mark, "name", "") == OUR_MARKER]


def _need_in(mark: pytest.Mark) -> Need:
    if mark.args or mark.kwargs.keys() - _KEYS:
        keys = ", ".join(f"{key}=" for key in _KEYS)
        raise Error(f"the accelerator marker takes only {keys}", "remove the rest")
    settings = {k.replace("_", "-"): v for k, v in mark.kwargs.items() if v is not None}
    return parse_need(settings, lambda key: f"the accelerator marker's {key.replace('-', '_')}")
