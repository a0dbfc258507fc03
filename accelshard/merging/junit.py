"""JUnit files: reading damaged ones, making up for missing ones, and writing one for all."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from accelshard.base import files
from accelshard.results.outcome import Outcome

_TAGS = {"failed": "failure", "error": "error", "skipped": "skipped"}
_COUNTS = {"failures": "failure", "errors": "error", "skipped": "skipped"}
_COLLECTION_COUNTS = {"collection failure": "errors", "collection skipped": "skipped"}
_FORBIDDEN = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_FORBIDDEN_REFERENCE = re.compile(r"&#(x0*1?[0-9a-f]|0*[12]?[0-9]|0*3[01]);", re.IGNORECASE)


def read(path: Path) -> tuple[list[Element], str]:
    """Give a JUnit file's suites, and why any part of the file is lost."""
    content = path.read_bytes()
    with suppress(ElementTree.ParseError, ValueError, LookupError):
        return list(ElementTree.fromstring(content).iter("testsuite")), ""
    # googletest copies a message's bytes, whatever they are.
    text = _FORBIDDEN_REFERENCE.sub(" ", _legal(content.decode(errors="replace")))
    try:
        return list(ElementTree.fromstring(text).iter("testsuite")), ""
    except ElementTree.ParseError as error:
        cases = _whole_cases(text)
        recovered = [_suite("recovered", cases)] if cases else []
        return recovered, str(error)


def _whole_cases(text: str) -> list[Element]:
    """Parse each test case by itself, so that one which is damaged or cut off costs no other."""
    cases = []
    for fragment in re.split(r"(?=<testcase[\s>])", text)[1:]:
        parser: Any = ElementTree.XMLPullParser(["end"])
        with suppress(ElementTree.ParseError):
            parser.feed(fragment)
            for _, element in parser.read_events():
                if element.tag == "testcase":
                    cases.append(element)
    return cases


def _legal(text: str) -> str:
    return _FORBIDDEN.sub("\ufffd", text)


def suite_of(name: str, results: dict[str, Outcome]) -> Element:
    """Build a suite from `results`, which are keyed by node id or by Class.method."""
    cases = []
    for case_name, outcome in results.items():
        owner, function = _address(_legal(case_name))
        case = Element("testcase", classname=owner, name=function, time=f"{outcome.seconds:.3f}")
        if tag := _TAGS.get(outcome.result):
            SubElement(case, tag, message=_legal(outcome.message)).text = _legal(outcome.details)
        cases.append(case)
    return _suite(name, cases)


def _address(case: str) -> tuple[str, str]:
    """Split a case's id into the class and name that its framework would have written."""
    if "::" in case.partition(" ")[0] or case.partition("::")[0].endswith(".py"):
        path, bracket, parameters = case.partition("[")
        file, *names = path.split("::")
        module = file.removesuffix(".py").replace("/", ".")
        *owners, function = module, *names
        return ".".join(owners), function + bracket + parameters
    owner, dot, function = case.partition(".")
    return (owner, function) if dot else ("accelshard", case)


def _suite(name: str, cases: list[Element]) -> Element:
    tags = Counter(tag for case in cases for tag in {child.tag for child in case})
    counts = {count: str(tags[tag]) for count, tag in _COUNTS.items()}
    suite = Element("testsuite", counts, name=name, tests=str(len(cases)))
    suite.extend(cases)
    return suite


def shows_failure(suites: Iterable[Element]) -> bool:
    return any(node.tag in ("failure", "error") for suite in suites for node in suite.iter())


def _drop_repeats(suites: list[Element]) -> None:
    """Drop repeats of a file that fails or skips at collection, which every shard reports."""
    seen = set()
    for suite in suites:
        for case in suite.findall("testcase"):
            count = _COLLECTION_COUNTS.get(case[0].get("message", "")) if len(case) else None
            identity = case.get("classname"), case.get("name"), count
            if count and identity in seen:
                suite.remove(case)
                for name in ("tests", count):
                    if (number := suite.get(name, "")).isdecimal():
                        suite.set(name, str(int(number) - 1))
            seen.add(identity)


def write(path: Path, suites: list[Element]) -> None:
    _drop_repeats(suites)
    root = Element("testsuites")
    root.extend(suites)
    for count in ("tests", *_COUNTS):
        texts = [suite.get(count, "") for suite in suites]
        root.set(count, str(sum(int(text) for text in texts if text.isdecimal())))
    files.rewrite(path, lambda: ElementTree.tostring(root, "utf-8", xml_declaration=True))
