"""Finding what a pattern covers among many names or labels, without trying each of them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

from accelshard.rules import labels
from accelshard.rules.globs import glob_matches

Item = TypeVar("Item")


class NameIndex(Generic[Item]):
    def __init__(self) -> None:
        self.items: dict[str, list[Item]] = {}
        self._names = ""

    def add(self, name: str, item: Item) -> None:
        self.items.setdefault(name, []).append(item)

    def named(self, glob: str) -> Iterator[str]:
        """The names that match. Only those that hold the glob's longest plain part are tried."""
        piece = max(re.split(r"[*?]", glob), key=len)
        if piece == glob:
            if glob in self.items:
                yield glob
            return
        text = self._names = self._names or "\n".join(self.items) + "\n"
        found = text.find(piece)
        while 0 <= found < len(text):
            start, end = text.rfind("\n", 0, found) + 1, text.index("\n", found)
            if glob_matches(glob, text[start:end]):
                yield text[start:end]
            found = text.find(piece, end + 1)


class LabelIndex:
    def __init__(self, known: Iterable[str]) -> None:
        self._modules: dict[str, dict[str, NameIndex[str]]] = {}
        for label in known:
            module, package, name = labels.parts(label)
            packages = self._modules.setdefault(module, {})
            if package not in packages:
                packages[package] = NameIndex()
            packages[package].add(name, label)  # two repositories may have one module name

    def matching(self, pattern: str) -> list[str]:
        """The labels for which `labels.matches` holds."""
        module, path, glob = labels.parts(pattern)
        packages = self._modules.get(module, {})
        if labels.is_recursive(pattern):
            prefix = path.removesuffix("...")
            chosen = [each for name, each in packages.items() if f"{name}/".startswith(prefix)]
        else:
            chosen = [packages[path]] if path in packages else []
        return [
            label
            for package in chosen
            for name in (package.items if labels.is_wildcard(pattern) else package.named(glob))
            for label in package.items[name]
        ]
