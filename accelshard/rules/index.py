"""Finding what a pattern covers among many labels, without trying each of them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from accelshard.rules import labels
from accelshard.rules.globs import glob_matches


class _Package:
    def __init__(self) -> None:
        self.labels: dict[str, list[str]] = {}  # by name; two repositories may have one module name
        self._names = ""

    def named(self, glob: str) -> Iterator[str]:
        """The names that match. Only those that hold the glob's longest plain part are tried."""
        piece = max(re.split(r"[*?]", glob), key=len)
        if piece == glob:
            yield from {glob} & self.labels.keys()
            return
        text = self._names = self._names or "\n".join(self.labels) + "\n"
        found = text.find(piece)
        while 0 <= found < len(text):
            start, end = text.rfind("\n", 0, found) + 1, text.index("\n", found)
            if glob_matches(glob, text[start:end]):
                yield text[start:end]
            found = text.find(piece, end + 1)


class LabelIndex:
    def __init__(self, known: Iterable[str]) -> None:
        self._modules: dict[str, dict[str, _Package]] = {}
        for label in known:
            module, package, name = labels.parts(label)
            packages = self._modules.setdefault(module, {})
            if package not in packages:
                packages[package] = _Package()
            packages[package].labels.setdefault(name, []).append(label)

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
            for name in (package.labels if labels.is_wildcard(pattern) else package.named(glob))
            for label in package.labels[name]
        ]
