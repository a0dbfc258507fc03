"""Bazel's test protocol, apart from sharding: the filter, the XML file and fail-fast."""

from __future__ import annotations

import os
import re
from pathlib import Path

import pytest

from accelshard import files, own_python
from accelshard.pytest_plugin.names import is_named
from accelshard.pytest_plugin.reporting import reported
from accelshard.pytest_plugin.runner import Runner


def follow(config: pytest.Config, runner: Runner, is_worker: bool) -> list[object]:
    """Set pytest's options from Bazel's variables. Gives the plugins that do the rest."""
    parts: list[object] = []
    if runner.fails_fast:
        config.option.maxfail = 1
    if test_filter := runner.test_filter:
        keyword = config.option.keyword
        if keyword in (test_filter, test_filter.replace(".", "::")):
            keyword = ""  # pytest-bazel's reading of the same filter
        if all("." in word for word in test_filter.split()) and not _is_node_id(test_filter):
            test_filter = re.sub(r"\s+(?![^\[]*\])", ":", test_filter)  # absltest's list of names
        if _is_node_id(test_filter) or re.fullmatch(r"-\S+|[^\s(]*[.*:]\S*", test_filter):
            parts.append(_Filter(test_filter))
            config.option.keyword = keyword
        else:
            config.option.keyword = f"({keyword}) and ({test_filter})" if keyword else test_filter
    if is_worker:
        return parts
    if (xml := runner.xml_file) and hasattr(config.option, "xmlpath"):
        users = os.path.expanduser(os.path.expandvars(config.option.xmlpath or ""))
        config.option.xmlpath = xml
        if users and os.path.abspath(users) != os.path.abspath(xml):
            config.add_cleanup(lambda: _copy(Path(xml), config.invocation_params.dir / users))
    if flag := runner.premature_exit_file:
        # Bazel fails the test if this is left, as it is when a case calls os._exit(0).
        Path(flag).touch()
        config.add_cleanup(lambda: Path(flag).unlink(missing_ok=True))
    return parts


def _copy(source: Path, destination: Path) -> None:
    if source.exists():
        with reported():
            own_python.call(files.copy, str(source), str(destination))


def _is_node_id(text: str) -> bool:
    return bool(re.match(r"[^\s(]*(::|\.py$)", text))


def deselect(config: pytest.Config, items: list[pytest.Item], keep: list[bool]) -> None:
    config.hook.pytest_deselected(
        items=[i for i, kept in zip(items, keep, strict=True) if not kept]
    )
    items[:] = [item for item, kept in zip(items, keep, strict=True) if kept]


class _Filter:
    """A --test_filter that is a node id, or globs on Class.method in googletest's syntax."""

    def __init__(self, text: str) -> None:
        self._text = text

    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> None:
        deselect(config, items, [self._selects(item) for item in items])

    def _selects(self, item: pytest.Item) -> bool:
        if _is_node_id(self._text):
            return bool(re.search(rf"(^|/|::){re.escape(self._text)}($|::|\[)", item.nodeid))
        # A dash or colon inside [parameters] is no operator.
        wanted, *unwanted = re.split(r"-(?![^\[]*\])", self._text, maxsplit=1)
        positive, negative = (
            re.split(r":(?![^\[]*\])", t) for t in (wanted or "*", "".join(unwanted))
        )
        return is_named(item, positive) and not is_named(item, negative)
