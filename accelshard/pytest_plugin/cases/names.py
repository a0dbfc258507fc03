"""The names by which filters and exclusions know a pytest case."""

from __future__ import annotations

import os
from functools import cache, cached_property
from pathlib import Path

import pytest

from accelshard.rules import is_node_id
from accelshard.rules.index import NameIndex


def node_id_as_typed(item: pytest.Item) -> str:
    """Give a case's node id without the @GROUP that xdist appends under --dist loadgroup."""
    before, at, _ = item.nodeid.rpartition(f"{item.name}@")
    return before + item.name if at and not item.nodeid.endswith(item.name) else item.nodeid


class Names:
    def __init__(self, items: list[pytest.Item]) -> None:
        self._items = items

    def matching(self, glob: str) -> list[pytest.Item]:
        indexes = [] if is_node_id(glob) else [self._by_name]
        if is_node_id(glob) or glob.endswith(".py"):
            indexes.append(self._by_node_id)
        return [
            item for index in indexes for name in index.named(glob) for item in index.items[name]
        ]

    @cached_property
    def _by_name(self) -> NameIndex[pytest.Item]:
        """An index by Class.method, with or without the module and the parameters."""
        index: NameIndex[pytest.Item] = NameIndex()
        for item in self._items:
            owners = [node.name for node in item.listchain() if isinstance(node, pytest.Class)]
            for function in {item.name, getattr(item, "originalname", item.name)}:
                name = ".".join([*owners, function])
                index.add(name, item)
                index.add(f"{item.path.stem}.{name}", item)
        return index

    @cached_property
    def _by_node_id(self) -> NameIndex[pytest.Item]:
        """An index by the node id of each case, and of its function, classes and file."""
        index: NameIndex[pytest.Item] = NameIndex()
        for item in self._items:
            file, _, rest = node_id_as_typed(item).partition("::")
            steps = rest.partition("[")[0].split("::")
            ends = {"::".join(["", *steps[:depth]]) for depth in range(len(steps) + 1)}
            # From pytest's root, or from where it was started, which under Bazel is the workspace.
            for path in {file, _relative(item.path, item.config.invocation_params.dir)}:
                for end in {*ends, f"::{rest}"}:
                    index.add(path + end, item)
        return index


@cache
def _relative(path: Path, folder: Path) -> str:
    return os.path.relpath(path, folder)
