"""The XML report of a planned test that wrote none. Bazel's own would count its wait too."""

from __future__ import annotations

import os
import re

from accelshard.results.outcome import ERROR, TIMEOUT, Outcome
from accelshard.wrapper.bazel_shard import TEST_LOG, log_length
from accelshard.wrapper.settings import Settings

_FORBIDDEN = "[\0-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]"  # in XML, even as references
_ESCAPES = {"&": "&amp;", "<": "&lt;", ">": "&gt;", '"': "&quot;"}
_CHUNK = 1 << 20


def has_report(settings: Settings) -> bool:
    return os.path.isfile(settings.xml_file) and bool(os.path.getsize(settings.xml_file))


def write_report(settings: Settings, outcome: Outcome, limit: int) -> None:
    """Write it with the names that Bazel would use, so that a dashboard keeps its history."""
    name = settings.test_binary.removeprefix("./").removeprefix("../")
    if settings.total_shards:
        name += f"_shard_{int(settings.shard_index) + 1}/{settings.total_shards}"
    code = outcome.status if outcome.status >= 0 else 128 - outcome.status  # as a shell has it
    error = f"exited with error code {code}" if code else ""
    if outcome.result == TIMEOUT:
        error = f"timed out after {limit} s"
    if has_report(settings):
        _complete(settings.xml_file, name, outcome, error)
        return
    timed = f'name="{_escaped(name)}" time="{outcome.seconds:.3f}"'
    draft = f"{settings.xml_file}.draft"
    with open(draft, "w", encoding="utf-8", errors="replace") as file:
        file.write(
            '<?xml version="1.0" encoding="UTF-8"?>\n<testsuites>\n'
            f'<testsuite {timed} tests="1" failures="0" errors="{int(bool(error))}">\n'
            f'<testcase {timed} status="run" duration="{round(outcome.seconds)}">'
            + (f'<error message="{error}"/>' if error else "")
            + "</testcase>\n<system-out>"
        )
        if log_length():
            with open(TEST_LOG, encoding="utf-8", errors="replace") as log:
                while text := log.read(_CHUNK):
                    file.write(_escaped(text))
        file.write("</system-out>\n</testsuite>\n</testsuites>\n")
    os.replace(draft, settings.xml_file)


def _escaped(text: str) -> str:
    for character, reference in _ESCAPES.items():
        text = text.replace(character, reference)
    return re.sub(_FORBIDDEN, "?", text)


def _complete(xml_file: str, name: str, outcome: Outcome, error: str) -> None:
    """Add the time, and any timeout, to the report that was made from a shard's log or journal."""
    from pathlib import Path

    from accelshard.merging import junit

    suites, _ = junit.read(Path(xml_file))
    if outcome.result == TIMEOUT:
        suites.append(junit.suite_of(name, {"timeout": Outcome(result=ERROR, message=error)}))
    if suites and not any(suite.get("time") for suite in suites):
        suites[0].set("time", f"{outcome.seconds:.3f}")
    junit.write(Path(xml_file), suites)
