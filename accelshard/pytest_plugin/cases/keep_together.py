"""The cases that belong together: by xdist, pytest-dependency, pytest-order or their parameters."""

from __future__ import annotations

import re
import sys
from collections.abc import Generator, Iterator
from typing import Any

import pytest

from accelshard.pytest_plugin.cases.parameters import function_of, unordered_functions

AWAITED = "accelshard_awaited"
_SCOPES: dict[str, Any] = {
    "session": pytest.Session,
    "package": pytest.Package,
    "module": pytest.Module,
    "class": pytest.Class,
}


def keep_together_keys(items: list[pytest.Item], xdist_mode: str) -> list[tuple[str, ...]]:
    """Give each case's keep-together keys. If one refers to another, both get that one's name."""
    declared = [{*_groups(item, xdist_mode), *_references(item)} for item in items]
    if unordered := unordered_functions(items):
        for function, keys in zip(map(function_of, items), declared, strict=True):
            if function in unordered:
                keys.add(f"within {function}")
    referred = {key for keys in declared for key in keys if key.startswith("named ")}
    if referred:
        for item, keys in zip(items, declared, strict=True):
            keys.update(referred.intersection(_names(item)))
    return [tuple(sorted(keys)) for keys in declared]


def is_only_for_xdist(key: str) -> bool:
    """Say whether a key only places cases, and no case's result decides what another does."""
    return key.startswith(("within xdist's ", "group "))


def is_declared_dependency(key: str) -> bool:
    """Say whether a key is from a marker of pytest-dependency, which knows only its own process."""
    return key.startswith(tuple(f"named {scope} " for scope in _SCOPES))


def may_be_dependency(key: str) -> bool:
    is_for_file = key.startswith("within ") and "::" not in key and not is_only_for_xdist(key)
    return is_for_file or is_declared_dependency(key)


def _groups(item: pytest.Item, xdist_mode: str) -> Iterator[str]:
    file = item.nodeid.partition("::")[0]
    if _may_call_depends(item):
        yield f"within {file}"
    elif xdist_mode == "loadfile":
        yield f"within xdist's {file}"
    elif xdist_mode == "loadscope" and item.parent:
        yield f"within xdist's {item.parent.nodeid}"
    prefix = getattr(item.config.option, "order_marker_prefix", None)
    for mark in item.iter_markers():
        if mark.name == "xdist_group":
            yield f"group {mark.args[0] if mark.args else mark.kwargs.get('name', 'default')}"
        is_numbered = mark.name == "order" and (mark.args or "index" in mark.kwargs)
        if is_numbered or (prefix and re.match(rf"{re.escape(prefix)}\d", mark.name)):
            yield f"numbered {_numbering_scope(item)}"


def _may_call_depends(item: pytest.Item) -> bool:
    """Say whether a case's file imports `depends`, which declares a dependency only at run time."""
    if not (plugin := sys.modules.get("pytest_dependency")):
        return False
    names = getattr(getattr(item, "module", None), "__dict__", {})
    return names.get("depends") is plugin.depends or "pytest_dependency" in names


def _numbering_scope(item: pytest.Item) -> str:
    """Give the scope within which pytest-order sorts a numbered case against the others."""
    scope = getattr(item.config.option, "order_scope", None)
    if scope in ("module", "class"):
        return _scope_id(item, scope) or _scope_id(item, "module")
    folders = item.nodeid.partition("::")[0].split("/")[:-1]
    depth = getattr(item.config.option, "order_scope_level", None) or 0
    return "/".join(folders[:depth])


def _references(item: pytest.Item) -> Iterator[str]:
    for mark in item.iter_markers():
        if mark.name == "dependency":
            scope = mark.kwargs.get("scope", "module")
            for name in mark.kwargs.get("depends") or ():
                yield f"named {scope} {_scope_id(item, scope)} {name}"
        elif mark.name == "order":
            labels = [*_listed(mark.kwargs.get("before")), *_listed(mark.kwargs.get("after"))]
            # A label is the end of a node id that begins as this case's does.
            starts = [0, *(step.end() for step in re.finditer("/|::", item.nodeid))]
            yield from (f"named {item.nodeid[:at]}{label}" for label in labels for at in starts)


def _names(item: pytest.Item) -> Iterator[str]:
    for node_id in (item.nodeid, item.nodeid.partition("[")[0], _scope_id(item, "class")):
        yield f"named {node_id}"
    for scope, name in _dependency_names(item).items():
        yield f"named {scope} {_scope_id(item, scope)} {name}"


def _dependency_names(item: pytest.Item) -> dict[str, str]:
    """Give the name by which pytest-dependency knows a case in each scope."""
    mark = item.get_closest_marker("dependency")
    if mark and mark.kwargs.get("name"):
        return dict.fromkeys(_SCOPES, mark.kwargs["name"])
    return {
        "session": item.nodeid,
        "package": item.nodeid,
        "module": item.nodeid.split("::", 1)[-1],
        "class": item.nodeid.split("::", 2)[-1],
    }


def _scope_id(item: pytest.Item, scope: str) -> str:
    node = item.getparent(_SCOPES.get(scope, pytest.Session))
    return node.nodeid if node else ""


def _listed(labels: Any) -> list[Any]:
    if isinstance(labels, (list, tuple)):
        return list(labels)
    return [labels] if labels else []


def _dependency_missed(item: pytest.Item, call: pytest.CallInfo[None], report: Any) -> str:
    """Give the dependency that a case was skipped for, which only the skip's message tells."""
    message = str(call.excinfo.value) if report.skipped and call.excinfo else ""
    return message.partition(f"{item.name} depends on ")[2]


def _is_dependency(other: pytest.Item, name: str, item: pytest.Item) -> bool:
    return any(
        known == name and _scope_id(other, scope) == _scope_id(item, scope)
        for scope, known in _dependency_names(other).items()
        if scope != "class" or _scope_id(item, scope)
    )


class PartedDependencies:
    """Fails a case that was skipped for an undeclared dependency that is in another shard."""

    def __init__(self, elsewhere: list[pytest.Item]) -> None:
        self._elsewhere = elsewhere

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, Any, None]:
        report = (yield).get_result()
        if (name := _dependency_missed(item, call, report)) and self._is_elsewhere(item, name):
            report.outcome = "failed"
            report.longrepr = (
                f"accelshard: {item.name} depends on {name}, which is in another shard; declare "
                "that in a `dependency` marker, or give both one `xdist_group`"
            )

    def _is_elsewhere(self, item: pytest.Item, name: str) -> bool:
        is_here = any(_is_dependency(other, name, item) for other in item.session.items)
        return not is_here and any(_is_dependency(other, name, item) for other in self._elsewhere)


class AwaitedCases:
    """Adds to a skip's report the earlier case that it needed, if this worker did not run it."""

    def __init__(self) -> None:
        self._ran: set[pytest.Item] = set()

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, Any, None]:
        report = (yield).get_result()
        self._ran.add(item)
        if name := _dependency_missed(item, call, report):
            earlier = item.session.items[: item.session.items.index(item)]
            matches = [other for other in earlier if _is_dependency(other, name, item)]
            if matches and self._ran.isdisjoint(matches):
                setattr(report, AWAITED, matches[0].nodeid)
