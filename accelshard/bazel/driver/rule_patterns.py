"""What the rules' patterns stand for beyond the selection: test suites, or nothing at all."""

from __future__ import annotations

from accelshard.base.errors import say
from accelshard.bazel import repositories
from accelshard.bazel.driver.client import Client
from accelshard.bazel.driver.events import Events
from accelshard.bazel.driver.targets import Targets, kinds_of, set_of
from accelshard.bazel.host import Host
from accelshard.rules import Exclusion, Rules, labels
from accelshard.rules.index import LabelIndex

_LISTED = 20


class RulePatterns:
    def __init__(self, client: Client, request: Events, host: Host, selection: Targets) -> None:
        self._client = client
        self._request = request
        self._aliases = repositories.read_aliases(request.workspace)
        self._path = host.rules.path
        self._rules = host.rules_for_tests
        exclusions = [rule for rule in host.rules.exclusions if rule.holds_on(host.devices)]
        # As the user spelled them. Any target may be left out, but only a test has needs or cases.
        self._on_tests = [p for rule in host.rules.needs for p in rule.targets]
        self._on_tests += [p for rule in exclusions if rule.cases for p in rule.targets]
        self._on_any = [p for rule in exclusions if not rule.cases for p in rule.targets]
        selected = [target.label for target in selection.tests]
        doubtful = self._unmatched(self._on_tests + self._on_any, selected)
        self._kinds = self._kinds_of([_without_glob(pattern) for pattern in doubtful])
        self._kinds |= dict.fromkeys(selected, "_test")

    def report_unmatched(self) -> None:
        tests = [label for label, kind in self._kinds.items() if kind.endswith("_test")]
        lines = [f"{pattern} matches no test" for pattern in self._unmatched(self._on_tests, tests)]
        lines += [f"{p} matches no target" for p in self._unmatched(self._on_any, [*self._kinds])]
        for line in lines[:_LISTED]:
            say(f"warning: {self._path}: {line}")
        if len(lines) > _LISTED:
            say(f"warning: {self._path}: {len(lines) - _LISTED} more patterns match nothing")

    def rules_with_suites_expanded(self) -> Rules:
        suites = LabelIndex(label for label, kind in self._kinds.items() if kind == "test_suite")

        def expanded(rule: Exclusion) -> Exclusion:
            outright = [pattern for pattern in rule.targets if not labels.is_wildcard(pattern)]
            named = [suite for pattern in outright for suite in suites.matching(pattern)]
            if rule.cases or not named:
                return rule
            return rule.replace(targets=(*rule.targets, *self._ask(f"tests({set_of(named)})")))

        return self._rules.replace(exclusions=tuple(map(expanded, self._rules.exclusions)))

    def _unmatched(self, patterns: list[str], known: list[str]) -> list[str]:
        if not patterns:  # an index of a large workspace takes time
            return []
        index = LabelIndex(known)
        return [
            pattern
            for pattern in dict.fromkeys(patterns)
            if not any(map(index.matching, repositories.spellings(pattern, self._aliases)))
        ]

    def _kinds_of(self, patterns: list[str]) -> dict[str, str]:
        return self._ask(set_of(patterns)) if patterns else {}

    def _ask(self, expression: str) -> dict[str, str]:
        return kinds_of(self._client, self._request, expression)


def _without_glob(pattern: str) -> str:
    package, _, name = pattern.partition(":")
    return f"{package}:all" if "*" in name or "?" in name else pattern
