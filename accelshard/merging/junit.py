"""JUnit files: reading damaged ones, making up for missing ones, and writing one for all."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from accelshard.base import files
from accelshard.results.outcome import ERROR, FAILED, PASSED, SKIPPED, Outcome

_RESULTS = {"failure": FAILED, "error": ERROR, "skipped": SKIPPED}  # by tag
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
    text = _FORBIDDEN_REFERENCE.sub(" ", legal(content.decode(errors="replace")))
    try:
        return list(ElementTree.fromstring(text).iter("testsuite")), ""
    except ElementTree.ParseError as error:
        cases = _whole_cases(text)
        recovered = [suite_element("recovered", cases)] if cases else []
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


def legal(text: str) -> str:
    return _FORBIDDEN.sub("\ufffd", text)


def outcomes_in(suites: list[Element]) -> Iterator[Outcome]:
    for element in (each for found in suites for each in found.findall("testcase")):
        owner = element.get("classname", "").removeprefix("__main__.")  # as absltest prints it
        test = ".".join(filter(None, [owner, element.get("name", "")]))
        seconds = 0.0
        with suppress(ValueError):
            seconds = float(element.get("time", ""))
        is_run = element.get("status") != "notrun"  # googletest's word for a disabled case
        outcome = Outcome(
            test=test, owner=owner, seconds=seconds, result=PASSED if is_run else SKIPPED
        )
        for tag, result in reversed(_RESULTS.items()):
            if (child := element.find(tag)) is not None:
                texts = {"message": child.get("message", ""), "details": child.text or ""}
                outcome = outcome.replace(result=result, **texts)
        is_shared = re.match(r"$|(setUp|tearDown)(Class|Module)\b", element.get("name", ""))
        yield outcome.replace(is_case=not is_shared)


def suite_of(name: str, results: dict[str, Outcome]) -> Element:
    """Build a suite from `results`, which are keyed by node id or by Class.method."""
    return suite_element(
        name, [case_element(case_name, outcome) for case_name, outcome in results.items()]
    )


def case_element(name: str, outcome: Outcome) -> Element:
    owner, function = outcome.owner, name.removeprefix(f"{outcome.owner}.")
    owner, function = map(legal, (owner, function) if owner else _address(name))
    element = Element("testcase", classname=owner, name=function, time=f"{outcome.seconds:.3f}")
    if outcome.properties:  # as pytest writes those of `record_property`
        element.append(properties(each.partition("=")[::2] for each in outcome.properties))
    if outcome.has_failed or outcome.result == SKIPPED:
        tag = outcome.result if outcome.result in (ERROR, SKIPPED) else "failure"
        message = legal(outcome.message or outcome.result)
        SubElement(element, tag, message=message).text = legal(outcome.details)
    if outcome.output:
        SubElement(element, "system-out").text = legal(outcome.output)
    return element


def flaky_failure(outcome: Outcome, place: str) -> Element:
    """Describe an earlier attempt of a case that then passed, as Maven's Surefire does."""
    element = Element("flakyFailure", type=outcome.result, message=legal(outcome.message))
    SubElement(element, "stackTrace").text = legal(f"{place}\n{outcome.details}")
    return element


def properties(pairs: Iterable[tuple[str, ...]]) -> Element:
    element = Element("properties")
    for name, value in pairs:
        SubElement(element, "property", name=legal(name), value=legal(value))
    return element


def _address(case: str) -> tuple[str, str]:
    """Split a case's id into the class and name that its framework would have written."""
    if case.startswith(("//", "@")):
        return case.rpartition(":")[0], case
    if "::" in case.partition(" ")[0] or case.partition("::")[0].endswith(".py"):
        path, bracket, parameters = case.partition("[")
        file, *names = path.split("::")
        module = file.removesuffix(".py").replace("/", ".")
        *owners, function = module, *names
        return ".".join(owners), function + bracket + parameters
    owner, dot, function = case.partition(".")
    return (owner, function) if dot else ("accelshard", case)


def suite_element(name: str, cases: list[Element]) -> Element:
    tags = Counter(tag for each in cases for tag in {child.tag for child in each})
    counts = {count: str(tags[tag]) for count, tag in _COUNTS.items()}
    element = Element("testsuite", counts, name=legal(name), tests=str(len(cases)))
    with suppress(ValueError):  # a recovered case may say anything
        element.set("time", f"{sum(float(each.get('time', '0')) for each in cases):.3f}")
    element.extend(cases)
    return element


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
    for count in ("tests", "failures", "errors"):  # the schema allows no `skipped` here
        texts = [suite.get(count, "") for suite in suites]
        root.set(count, str(sum(int(text) for text in texts if text.isdecimal())))
    files.rewrite(path, lambda: ElementTree.tostring(root, "utf-8", xml_declaration=True))
