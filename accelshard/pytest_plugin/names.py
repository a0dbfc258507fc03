"""The names by which filters and exclusions know a pytest case."""

import pytest

from accelshard.rules.globs import glob_matches


def is_named(item: pytest.Item, globs: list[str] | tuple[str, ...]) -> bool:
    """Whether a glob matches Class.method, with or without its module and its parameters."""
    owners = [node.name for node in item.listchain() if isinstance(node, pytest.Class)]
    functions = {item.name, getattr(item, "originalname", item.name)}
    names = [".".join([*owners, function]) for function in functions]
    names += [f"{item.path.stem}.{name}" for name in names]
    return any(glob_matches(glob, name) for glob in globs for name in names)
