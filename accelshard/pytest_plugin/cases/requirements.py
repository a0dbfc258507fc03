"""What a case's markers and the project's rules say of its devices. This is their only reading."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import pytest

from accelshard.base import values
from accelshard.base.errors import Error
from accelshard.needs import ALL, UNSTATED, Need, resolve
from accelshard.needs.spelling import TEST_SETTINGS, parse_need
from accelshard.pytest_plugin.cases.names import Names
from accelshard.rules import CaseNeed

OUR_MARKER, JAX_MARKER = "accelerator", "multiaccelerator"
_FRESH = "fresh_process"
_KEYS = [*(setting.replace("-", "_") for setting in TEST_SETTINGS), _FRESH]
_MULTIACCELERATOR = Need(gpus=ALL, exclusive=True)

Globs = tuple[str, ...]
# A [[need]] as a worker is told of it: its cases, its markers, whether it says anything of devices,
# and its fresh_process.
Selector = tuple[Globs, Globs, bool, bool | None]


def selectors_of(rules: Sequence[CaseNeed]) -> list[Selector]:
    return [(r.cases, r.markers, r.need != UNSTATED, r.fresh_process) for r in rules]


class Requirements(NamedTuple):
    """All that bears on a case's need, in a form that a worker can send to the main process."""

    marker: str | None = None  # encoded
    mistake: str = ""  # in the marker
    is_multi: bool = False  # it has JAX's marker
    needs: tuple[int, ...] = ()  # the numbers of the [[need]]s that name it
    exclusions: tuple[int, ...] = ()  # likewise
    is_sized_by_rule: bool = False  # one of those [[need]]s says something of devices
    is_fresh: bool | None = None  # it gets a process of its own

    @property
    def has_stated_need(self) -> bool:
        return self.marker is not None or self.is_sized_by_rule

    def with_rules(self, numbers: set[int], needs: Sequence[Selector]) -> Requirements:
        """Add the [[need]]s that name it to what its markers say."""
        in_order = sorted(numbers)
        fresh = [self.is_fresh, *(needs[number][3] for number in reversed(in_order))]
        return self._replace(
            needs=tuple(in_order),
            is_sized_by_rule=any(needs[number][2] for number in numbers),
            is_fresh=next((each for each in fresh if each is not None), None),
        )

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
    items: list[pytest.Item], needs: Sequence[Selector], exclusions: Sequence[Globs]
) -> dict[pytest.Item, Requirements]:
    """Read each case's requirements. `exclusions` has each exclusion's cases."""
    names = Names(items)
    named_by = _matches(names, [cases for cases, *_ in needs])
    excluded_by = _matches(names, exclusions)
    with_marker: dict[str, list[int]] = defaultdict(list)  # the needs that name no case
    for number, (cases, markers, *_) in enumerate(needs):
        for marker in () if cases else markers:
            with_marker[marker].append(number)
    by_markers: dict[object, tuple[Requirements, Requirements, set[str]]] = {}
    found = {}
    for item in items:
        # The cases of one function mostly share their markers, and there may be thousands.
        if (key := (id(item.parent), *map(id, item.own_markers))) not in by_markers:
            marked, own = {mark.name for mark in item.iter_markers()}, read_markers(item)
            numbers = {number for name in marked for number in with_marker.get(name, ())}
            by_markers[key] = own.with_rules(numbers, needs), own, marked
        found[item], own, marked = by_markers[key]
        if item in named_by or item in excluded_by:
            numbers = {n for n in named_by[item] if not needs[n][1] or marked & {*needs[n][1]}}
            ruled = own.with_rules(numbers.union(found[item].needs), needs)
            found[item] = ruled._replace(exclusions=tuple(excluded_by[item]))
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
        ours, source = _ours_nearest_first(item), f"the accelerator marker's {_FRESH}"
        fresh = [mark.kwargs[_FRESH] for mark in ours if mark.kwargs.get(_FRESH) is not None]
        try:
            need = reduce(Need.over, map(_need_in, ours), UNSTATED)
            is_fresh = values.parse(values.switch, fresh[0], source) if fresh else None
        except Error as error:
            return found._replace(marker="", mistake=str(error))
        is_about_devices = any(mark.kwargs.keys() != {_FRESH} for mark in ours)
        return found._replace(marker=need.encode() if is_about_devices else None, is_fresh=is_fresh)
    return found


def _ours_nearest_first(item: pytest.Item) -> list[pytest.Mark]:
    """List a case's accelerator markers, nearest first.

    pytest's own order has a parameter after its function, and a class after its bases.
    """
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
