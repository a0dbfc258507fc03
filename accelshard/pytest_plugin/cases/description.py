"""pytest's items as the split sees them.

Nothing here may depend on the order of collection, or shards that differ in it would lose cases.
"""

from __future__ import annotations

import inspect
import unittest
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import pytest

from accelshard.pytest_plugin.cases.fixtures import definitions_of
from accelshard.pytest_plugin.cases.keep_together import keep_together_keys
from accelshard.shards.split import Case

_SHARED_SCOPES = ("module", "class")


def cases_of(items: list[pytest.Item], xdist_mode: str) -> list[Case]:
    # Inspect one case of each function for all of them, since there may be thousands.
    functions = [(id(item.parent), getattr(item, "originalname", item.name)) for item in items]
    samples = dict(zip(functions, items, strict=True))
    line_of = {function: _line(item) for function, item in samples.items()}
    owner_of = {function: _owner(item) for function, item in samples.items()}
    with_snapshots = files_with_snapshots(samples.values())
    lines = [line_of[function] for function in functions]
    owners = [owner_of[function] for function in functions]
    first_lines: dict[str, int] = {}
    for owner, line in zip(owners, lines, strict=True):
        first_lines[owner] = min(line, first_lines.get(owner, line))
    cases = []
    for item, owner, line, keys in zip(
        items, owners, lines, keep_together_keys(items, xdist_mode), strict=True
    ):
        file, variant = item.nodeid.partition("::")[0], _variant(item)
        cls = getattr(item, "cls", None)
        if cls and issubclass(cls, unittest.TestCase):
            line = 0  # its methods run in the order of their names
        function = variant, first_lines[owner], owner, line, getattr(item, "originalname", "")
        fixtures = tuple(
            f"{file if scope == 'module' else owner} {name} {variant}"
            for scope, name in _shared_fixtures(item)
        )
        uses_snapshots = bool(with_snapshots) and item.path in with_snapshots
        cases.append(Case(item.nodeid, file, owner, function, fixtures, keys, uses_snapshots))
    return cases


def files_with_snapshots(items: Iterable[pytest.Item]) -> set[Path]:
    return {item.path for item in items if _uses_snapshots(item)}


def _uses_snapshots(item: pytest.Item) -> bool:
    """Say whether a case has a snapshot plugin's fixture, function or folder."""
    names = getattr(getattr(item, "module", None), "__dict__", {})
    has_fixture = any("snapshot" in name for name in getattr(item, "fixturenames", ()))
    return has_fixture or "snapshot" in names or item.path.stem in _snapshots_in(item.path.parent)


@cache
def _snapshots_in(folder: Path) -> set[str]:
    return {path.stem for path in folder.glob("__snapshots__/*")}


def _owner(item: pytest.Item) -> str:
    """Give the id of a case's outermost class, whose fixtures inner ones use too, or its file."""
    classes = (node.nodeid for node in item.listchain() if isinstance(node, pytest.Class))
    return next(classes, item.nodeid.partition("::")[0])


def _line(item: pytest.Item) -> int:
    function = inspect.unwrap(item.function) if isinstance(item, pytest.Function) else None
    return getattr(getattr(function, "__code__", None), "co_firstlineno", 0)


def _variant(item: pytest.Item) -> str:
    """Give the ids of a case's parameters that outlast it. pytest puts them first."""
    callspec = getattr(item, "callspec", None)
    scopes = getattr(callspec, "_arg2scope", {}).values()
    lasting = sum(getattr(scope, "value", "function") != "function" for scope in scopes)
    return "-".join(callspec.id.split("-")[:lasting]) if callspec and lasting else ""


def _shared_fixtures(item: pytest.Item) -> list[tuple[str, str]]:
    """List the scope and name of a case's module and class fixtures, widest first."""
    definitions = definitions_of(item)
    used = [(each[-1].scope, name) for name, each in definitions.items() if each]
    return sorted(((scope, name) for scope, name in used if scope in _SHARED_SCOPES), reverse=True)


def xdist_mode(config: pytest.Config) -> str:
    """Give xdist's --dist mode as it was declared, even if this run has no workers."""
    mode: str = config.getoption("dist", "no")
    return getattr(config.known_args_namespace, "dist", "no") if mode == "no" else mode
