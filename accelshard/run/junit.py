"""One JUnit file from those of many shards."""

from __future__ import annotations

from pathlib import Path
from xml.etree import ElementTree

from accelshard import files


def suites_of(path: Path, shard: str, problem: str) -> list[ElementTree.Element]:
    """A shard's suites. A failure that its file does not show becomes a case of its own."""
    try:
        suites = list(ElementTree.parse(path).iter("testsuite"))
    except (OSError, ElementTree.ParseError):
        suites = []
    shown = any(node.tag in ("failure", "error") for suite in suites for node in suite.iter())
    if not suites or (problem and not shown):
        suite = ElementTree.Element(
            "testsuite", name=shard, tests="1", errors=str(int(bool(problem)))
        )
        case = ElementTree.SubElement(suite, "testcase", classname="accelshard", name=shard)
        if problem:
            ElementTree.SubElement(case, "error", message=problem)
        suites.append(suite)
    return suites


def write(path: Path, suites: list[ElementTree.Element]) -> None:
    root = ElementTree.Element("testsuites")
    root.extend(suites)
    for count in ("tests", "failures", "errors", "skipped"):
        texts = [suite.get(count, "") for suite in suites]
        root.set(count, str(sum(int(text) for text in texts if text.isdecimal())))
    files.rewrite(path, lambda: ElementTree.tostring(root, "utf-8", xml_declaration=True))
