"""Detects parameters that an id only numbers, as in test_it[config3], differing between shards.

Shards that read them in different orders agree on every id, yet run one value twice and another
never.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable
from itertools import islice
from types import FunctionType
from typing import Any

import pytest

from accelshard.results.generated_ids import without_parameters
from accelshard.results.journal import Parameters
from accelshard.results.origin import digest

_DEPTH, _WIDTH, _LONGEST_TEXT = 3, 16, 64


def function_of(item: pytest.Item) -> str:
    return f"{item.parent.nodeid if item.parent else ''}::{item.name.partition('[')[0]}"


def unordered_functions(items: list[pytest.Item]) -> set[str]:
    """Give the functions that are parametrized by a set whose order no hash seed fixes."""
    found = set()
    for function, item in {function_of(item): item for item in items}.items():
        for mark in item.iter_markers("parametrize"):
            values = mark.args[1] if len(mark.args) > 1 else mark.kwargs.get("argvalues")
            if type(values) in (set, frozenset) and not _hashes_alike(values):
                found.add(function)
    return found


def _hashes_alike(value: Any) -> bool:
    """Say whether a value hashes alike in every process. Most objects hash by their addresses."""
    if type(value) in (tuple, set, frozenset):
        return all(map(_hashes_alike, value))
    return type(value) in (str, bytes, int, float, bool)


def entries(text_of: Callable[[str], str], shards: dict[str, int]) -> list[Parameters]:
    """Digest each function that is split over several shards. `text_of` describes a case."""
    functions = defaultdict(list)
    for name in shards:
        functions[without_parameters(name)].append(name)
    found = []
    for function, names in functions.items():
        if len({shards[name] for name in names}) > 1:
            texts = {name: text_of(name) for name in names}
            pairing = digest(name + text for name, text in texts.items())
            found.append(
                Parameters(function=function, values=digest(texts.values()), pairing=pairing)
            )
    return found


def described(item: pytest.Item) -> str:
    """Describe a case's parameters in a way that is the same in every process."""
    return _described(item.callspec.params, _DEPTH + 1) if hasattr(item, "callspec") else ""


def _described(value: Any, depth: int) -> str:
    """Describe a value without its address, and without running the suite's code."""
    kind = type(value)
    if kind in (str, bytes):
        return repr(value[:_LONGEST_TEXT])
    if kind in (bool, float, type(None)):
        return repr(value)
    if kind is int:
        return hex(value)  # repr refuses a very long one
    if issubclass(kind, (type, FunctionType)):
        return str(value.__qualname__)
    parts = _parts(value)[:_WIDTH] if depth else []
    return f"{kind.__qualname__}({','.join(_described(part, depth - 1) for part in parts)})"


def _parts(value: Any) -> list[Any]:
    kind = type(value)
    if kind is list or issubclass(kind, tuple):
        return list(value[:_WIDTH])
    if kind is dict:
        return [part for pair in islice(value.items(), _WIDTH) for part in pair]
    try:
        if dataclasses.is_dataclass(kind):  # which may have slots
            return [getattr(value, field.name) for field in dataclasses.fields(kind)]
        return list(object.__getattribute__(value, "__dict__").values())
    except AttributeError:
        return []
