"""One file from the parts that pytest-json-report, pytest-html or a log wrote in each shard.

Each merger also takes the results that a shard had no time to write. It raises ValueError or
KeyError for a part that it cannot read.
"""

from __future__ import annotations

import html
import json
import re
from collections import Counter
from collections.abc import Callable
from typing import Any

from accelshard.base.errors import counted
from accelshard.results.outcome import Outcome

_DATA = re.compile(r'(?<=data-jsonblob=")[^"]*')
_RESULT_COUNT = re.compile(r'data-test-result="(\w+)" *(?:disabled)?/?>\s*<span class="\1">(\d+)')
_RUN_COUNT = re.compile(r'(?<=<p class="run-count">)[^<]*')
_ALWAYS_COUNTED = ("total", "collected")
_SHARD_IN_TITLE = re.compile(r"\.shard-\d+(?=[^<>]*</(title|h1)>)")


def _json(parts: list[bytes], unwritten: dict[str, Outcome], has_passed: bool) -> bytes:
    reports = list(map(json.loads, parts))
    whole = dict(reports[0]) if reports else {"tests": []}
    summary: Counter[str] = Counter()
    for report in reports:
        summary.update(report["summary"])
    tests = [test for report in reports for test in report.get("tests", [])]
    for test in tests:
        # The plugin shows a case that was interrupted as passed.
        if test["outcome"] == "passed" and test["nodeid"] in unwritten:
            test["outcome"] = unwritten[test["nodeid"]].result
            summary.update({"passed": -1})
            summary.update([test["outcome"]])
    for name in sorted(unwritten.keys() - {test["nodeid"] for test in tests}):
        outcome = unwritten[name]
        call = {"duration": outcome.seconds, "outcome": outcome.result}
        if outcome.message:
            call["longrepr"] = outcome.details or outcome.message
        tests.append({"nodeid": name, "outcome": outcome.result, "call": call})
        summary.update([outcome.result, "total"])
    # Every shard collects all the cases, and deselects the others'.
    selected = max(summary["collected"] - summary["deselected"], summary["total"])
    summary["collected"] = max([selected, *(report["summary"]["collected"] for report in reports)])
    summary["deselected"] = summary["collected"] - selected
    whole["summary"] = {name: n for name, n in summary.items() if n or name in _ALWAYS_COUNTED}
    whole["duration"] = max((report["duration"] for report in reports), default=0)
    statuses = [report["exitcode"] for report in reports if report["exitcode"]]
    whole["exitcode"] = 0 if has_passed else min(statuses, default=1)
    if "tests" in whole:
        whole["tests"] = tests
    if warnings := [warning for report in reports for warning in report.get("warnings", [])]:
        whole["warnings"] = warnings
    return json.dumps(whole).encode()


def _html(parts: list[bytes], unwritten: dict[str, Outcome], has_passed: bool) -> bytes:
    pages = [part.decode() for part in parts]
    if not pages:
        return b"<!DOCTYPE html><title>No report</title><p>Every shard ended before its report."
    found = list(filter(None, map(_DATA.search, pages)))
    if len(found) < len(pages) or not all(map(_RESULT_COUNT.search, pages)):
        raise ValueError("it is not from pytest-html 4")
    blobs = [json.loads(html.unescape(match[0])) for match in found]
    counts: Counter[str] = Counter()
    for page in pages:
        counts.update({outcome: int(number) for outcome, number in _RESULT_COUNT.findall(page)})
    tests: dict[str, list[Any]] = {}
    for name, rows in (pair for blob in blobs for pair in blob["tests"].items()):
        outcomes = [row["result"].lower() for row in rows]
        if outcomes == [row["result"].lower() for row in tests.get(name, ())]:
            counts.subtract(outcomes)  # a file that fails or skips as it is collected
        else:
            tests.setdefault(name, []).extend(rows)
    for name, outcome in unwritten.items():
        if not tests.get(name):
            tests[name] = [_row(name, outcome)]
            counts[outcome.result] += 1

    def recounted(match: re.Match[str]) -> str:
        outcome, number = match[1], counts[match[1]]
        state = "" if number else "disabled"
        return f'data-test-result="{outcome}" {state}><span class="{outcome}">{number}'

    ran = sum(counts[outcome] for outcome in ("passed", "failed", "xpassed", "xfailed"))
    page = _RUN_COUNT.sub(
        f"{counted(ran, 'test')} ran in shards.", _RESULT_COUNT.sub(recounted, pages[0])
    )
    page = _SHARD_IN_TITLE.sub("", _DATA.sub("", page))
    return _DATA.sub(lambda _: html.escape(json.dumps(blobs[0] | {"tests": tests})), page).encode()


def _row(name: str, outcome: Outcome) -> dict[str, object]:
    cells = {
        "result": outcome.result.capitalize(),
        "testId": html.escape(name),
        "duration": f"{round(outcome.seconds * 1000)} ms",
        "links": "",
    }
    row = [f'<td class="col-{column}">{text}</td>' for column, text in cells.items()]
    log = html.escape(outcome.details or outcome.message)
    return {**cells, "resultsTableRow": row, "log": log, "extras": []}


def _lines(parts: list[bytes], unwritten: dict[str, Outcome], has_passed: bool) -> bytes:
    return b"".join(parts)


MERGERS: dict[str, Callable[[list[bytes], dict[str, Outcome], bool], bytes]] = {
    "json": _json,
    "html": _html,
    "lines": _lines,
}
