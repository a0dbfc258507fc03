"""What the user's arguments select, found by loading packages. Nothing is analysed or built."""

from __future__ import annotations

import json
import os
import posixpath
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from accelshard.bazel import repositories
from accelshard.bazel.driver.client import Answer, Client, RefusedError, show_errors
from accelshard.bazel.driver.events import Events, from_bazel, label_from_bazel
from accelshard.devices.masks import mask_variables
from accelshard.needs.spelling import NEED_READERS
from accelshard.rules import labels
from accelshard.wrapper.settings import variable_for

_ATTRIBUTES = [
    "--output=streamed_jsonproto",
    "--proto:output_rule_attrs=tags,size,timeout,env",
    "--noproto:flatten_selects",
    "--noproto:rule_inputs_and_outputs",
    "--noproto:locations",
    "--proto:default_values",
]
_VARIABLES = {*mask_variables(), *map(variable_for, NEED_READERS)}
_NOT_A_TEST = "^(?!.*_test rule$|test_suite rule$).* rule$|^generated file$"


@dataclass(frozen=True)
class Target:
    label: str
    tags: tuple[str, ...] = ()
    size: str = "medium"
    timeout: str = "moderate"
    env: tuple[tuple[str, str], ...] = ()  # the variables that bear on its need


@dataclass(frozen=True)
class Targets:
    tests: list[Target]
    others: list[Target]  # what `bazel test` builds besides
    named: frozenset[str] = frozenset()  # those that a pattern names outright


def select_targets(client: Client, request: Events) -> Targets:
    expression = set_of(request.targets)
    if not request.is_on("build_tests_only"):
        expression += f' + kind("{_NOT_A_TEST}", {_expression_for(request.patterns)})'
    answer = client.query(request, expression, _ATTRIBUTES)
    rows = _rows(answer)
    rules = [row["rule"] for row in rows if "rule" in row]
    found = {target.label: target for target in map(_target, rules)}
    tests = [found[label] for label in request.targets if label in found]
    if len(tests) < len(request.targets):
        show_errors(answer)  # the rest will count as not run
    others = [_target(rule) for rule in rules if not rule["ruleClass"].endswith("_test")]
    for file in (row["generatedFile"] for row in rows if "generatedFile" in row):
        label, maker = (label_from_bazel(file[field]) for field in ("name", "generatingRule"))
        # Under a wildcard, a file is built if its rule is. A test's files are not in `found`.
        if maker in found or _named(request, [label]):
            others.append(Target(label, found[maker].tags if maker in found else ()))
    named = _named(request, [target.label for target in tests + others])
    if not request.is_on("build_manual_tests"):
        others = [t for t in others if "manual" not in t.tags or t.label in named]
    return Targets(tests, others, named)


def every_test(client: Client, request: Events) -> tuple[list[Target], bool]:
    """List the tests that //... selects, and say whether every package could be loaded."""
    answer = client.query(request, 'kind("_test rule$", //...)', _ATTRIBUTES)
    tests = [_target(row["rule"]) for row in _rows(answer)]
    return [test for test in tests if "manual" not in test.tags], not answer.returncode


def kinds_of(client: Client, request: Events, expression: str) -> dict[str, str]:
    """Run a query, and give each target's kind by its label."""
    answer = client.query(request, expression, ["--output=label_kind"])
    rows = [line.partition(" @") for line in answer.stdout.decode(errors="replace").splitlines()]
    return {label_from_bazel(label): kind.removesuffix(" rule") for kind, _, label in rows}


def _rows(answer: Answer) -> list[dict[str, Any]]:
    return [json.loads(line) for line in answer.stdout.splitlines() if line.startswith(b'{"')]


def require_loaded(client: Client, request: Events) -> None:
    """Raise Error for a bad pattern or package. In a run, Bazel says so itself."""
    answer = client.query(request, _expression_for(request.patterns), ["--output=package"])
    if answer.returncode:
        raise RefusedError(answer, "all that its arguments select")


def set_of(patterns: list[str]) -> str:
    """Write patterns as a query's set. It has no escapes, so both quotes in a name mean `:all`."""
    words = []
    for pattern in patterns:
        quoted = _quoted(pattern) or _quoted(pattern.partition(":")[0] + ":all")
        words.append(quoted)
    return f"set({' '.join(dict.fromkeys(words))})"


def _quoted(word: str) -> str:
    return next((f"{quote}{word}{quote}" for quote in "\"'" if quote not in word), "")


def _expression_for(patterns: list[str]) -> str:
    """Write patterns as a query. Runs of one sign share a set: long chains overflow the parser."""
    terms = ["set()"]
    for is_negative, run in groupby(patterns, lambda pattern: pattern.startswith("-")):
        terms += ["-" if is_negative else "+", set_of([p.removeprefix("-") for p in run])]
    return " ".join(terms)


def _target(rule: dict[str, Any]) -> Target:
    attributes = {attribute["name"]: attribute for attribute in rule.get("attribute", [])}
    entries = attributes.get("env", {}).get("stringDictValue", ())
    variables = [(entry["key"], from_bazel(entry.get("value", ""))) for entry in entries]
    return Target(
        label=label_from_bazel(rule["name"]),
        tags=tuple(map(from_bazel, attributes.get("tags", {}).get("stringListValue", ()))),
        size=attributes.get("size", {}).get("stringValue", Target.size),
        timeout=attributes.get("timeout", {}).get("stringValue", Target.timeout),
        # One that a select() or a $(variable) decides is known only to the wrapper.
        env=tuple((n, v) for n, v in variables if n in _VARIABLES and "$" not in v),
    )


def _named(request: Events, candidates: list[str]) -> frozenset[str]:
    """Give the labels that a pattern names outright. They compare as paths: a colon is optional."""
    here = os.path.relpath(request.working_directory, request.workspace)
    aliases = repositories.read_aliases(request.workspace)
    paths = set()
    for pattern in request.patterns:
        if pattern.startswith("-") or labels.is_wildcard(pattern):
            continue
        if "//" not in pattern:
            is_repository = pattern.startswith("@")
            pattern = f"{pattern}//:{pattern[1:]}" if is_repository else f"//{here}/{pattern}"
        for spelling in repositories.spellings(pattern, aliases):
            module, package, name = labels.parts(spelling)
            paths.add((module, _path(package, name)))
            if ":" not in spelling:
                paths.add((module, _path(package, "")))

    def is_named(label: str) -> bool:
        module, package, name = labels.parts(label)
        return (module, _path(package, name)) in paths

    return frozenset(filter(is_named, candidates))


def _path(package: str, name: str) -> str:
    return posixpath.normpath(f"./{package}/{name}")
