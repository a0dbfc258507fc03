"""Bazel's test protocol, apart from sharding: the filter, the XML file and fail-fast."""

from __future__ import annotations

import os
import re
import shutil
from pathlib import Path

import pytest

from accelshard.base import children, files
from accelshard.pytest_plugin.cases.names import Names, node_id_as_typed
from accelshard.pytest_plugin.journaling import Journaling
from accelshard.pytest_plugin.reporting import reported
from accelshard.pytest_plugin.runner import Runner

_OUTSIDE_PARAMETERS = r"(?![^\[]*\])"  # a space, dash or colon inside [these] is no operator


def follow(config: pytest.Config, runner: Runner, journal: Journaling | None) -> list[object]:
    """Set pytest's options from Bazel's variables. Gives the plugins that do the rest."""
    parts: list[object] = []
    if runner.fails_fast:
        config.option.maxfail = 1
    if test_filter := runner.test_filter:
        keyword = config.option.keyword
        if keyword in (test_filter, test_filter.replace(".", "::")):
            keyword = ""  # pytest-bazel's reading of the same filter
        if all("." in word for word in test_filter.split()) and not _is_node_id(test_filter):
            # absltest's list of names
            test_filter = re.sub(rf"\s+{_OUTSIDE_PARAMETERS}", ":", test_filter)
        has_globs = re.fullmatch(r"-\S+|[^\s(]*[.*:]\S*", test_filter)
        if has_globs or _is_node_id(test_filter):
            parts.append(_Filter(test_filter))
            config.option.keyword = keyword
        else:
            config.option.keyword = f"({keyword}) and ({test_filter})" if keyword else test_filter
    if not hasattr(config, "workerinput"):
        _direct_xml(config, runner, journal)
    return parts


def users_xml(config: pytest.Config, runner: Runner) -> str:
    """Give the path of --junitxml, unless that only repeats the runner's."""
    path = os.path.expanduser(os.path.expandvars(getattr(config.option, "xmlpath", None) or ""))
    return "" if os.path.abspath(path) == os.path.abspath(runner.xml_file) else path


def _direct_xml(config: pytest.Config, runner: Runner, journal: Journaling | None) -> None:
    """Set where pytest writes its XML. In a shard each has its own, and the wrapper joins them."""
    users = users_xml(config, runner)
    is_wanted = runner.xml_file or (users and runner.has_siblings)
    if not (is_wanted and hasattr(config.option, "xmlpath")):
        return
    xml = str(journal.file_beside(runner.shard_folder, "xml")) if journal else runner.xml_file
    config.option.xmlpath = xml
    if journal and runner.xml_file:
        config.add_cleanup(lambda: _offer_to_script(journal, xml, runner.xml_file))
    is_shared = not (runner.has_to_itself(users) or files.is_stream(Path(users)))
    if users and not (runner.has_siblings and is_shared):  # which the wrapper merges
        config.add_cleanup(lambda: _copy(Path(xml), config.invocation_params.dir / users))


def _offer_to_script(journal: Journaling, own_xml: str, xml_file: str) -> None:
    """Copy our XML to the runner's file, which the script around pytest may then read or edit."""
    if os.path.exists(own_xml) and not journal.running and not os.path.exists(xml_file):
        Path(xml_file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(own_xml, xml_file)


def _copy(source: Path, destination: Path) -> None:
    if source.exists():
        with reported():
            children.call(files.copy, str(source), str(destination))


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
        selected = self._selected(items)
        deselect(config, items, [item.nodeid in selected for item in items])

    def _selected(self, items: list[pytest.Item]) -> set[str]:
        if _is_node_id(self._text):
            pattern = re.compile(rf"(^|/|::){re.escape(self._text)}($|::|\[)")
            return {item.nodeid for item in items if pattern.search(node_id_as_typed(item))}
        names = Names(items)

        def matched(globs: str) -> set[str]:
            each = filter(None, re.split(f":{_OUTSIDE_PARAMETERS}", globs))
            return {item.nodeid for glob in each for item in names.matching(glob)}

        wanted, *unwanted = re.split(f"-{_OUTSIDE_PARAMETERS}", self._text, maxsplit=1)
        return matched(wanted or "*") - matched("".join(unwanted))
