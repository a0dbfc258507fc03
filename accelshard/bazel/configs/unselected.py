"""The tests that no generated config runs on a host, and those that would get too few devices."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache, partial

from accelshard.base.errors import some
from accelshard.bazel import filters
from accelshard.bazel.configs.querier import Querier
from accelshard.bazel.driver.fit import Requirements
from accelshard.bazel.driver.plan import make_plan
from accelshard.bazel.driver.targets import Target, Targets, set_of
from accelshard.bazel.host import Host
from accelshard.needs import ALL, Need
from accelshard.needs.tags import implied_need, macro_need
from accelshard.pool.fit import HARDWARE
from accelshard.results.estimates import Estimates
from accelshard.rules import Exclusion, Rules, labels
from accelshard.rules.index import LabelIndex


def describe_unselected(host: Host, querier: Querier, most: int = 0) -> Iterator[str]:
    """Give a line for each reason why no config runs some tests, and name `most` of them."""
    tests, rules = querier.tests(), _with_suites_expanded(host, querier)
    plan = make_plan(host, rules, Targets(tests, []), Estimates())
    misfits = {label: why for why, named in plan.left_out.items() for label in named}
    selected, served = set(), set()
    for config in filters.CONFIGS:
        count = {"cpu": 0, "multi_gpu": host.width}.get(config, 1)
        for test in _selected_by(config, host, rules, tests):
            selected.add(test.label)
            is_ruled = any(
                rule.need.gpus is not None for rule in plan.requirements[test.label].rules
            )
            why = misfits.get(test.label)
            is_skipped = why and why.cause == HARDWARE and macro_need(test.tags).gpus
            if not is_skipped and (is_ruled or not gets_too_few(test, count, host.width)):
                served.add(test.label)
    by_reason: dict[str, list[str]] = {}
    for label in sorted({test.label for test in tests} - served):
        reason = "every config's tag filter leaves it out"
        if label in misfits:
            reason = misfits[label].reason
        elif label in selected:
            reason = "the configs that select it have too few devices for its tags"
        by_reason.setdefault(reason, []).append(label)
    for reason, named in by_reason.items():
        yield f"no config runs {some(named, most or len(named))}: {reason}"


def _with_suites_expanded(host: Host, querier: Querier) -> Rules:
    def expanded(rule: Exclusion) -> Exclusion:
        named = [pattern for pattern in rule.targets if not labels.is_wildcard(pattern)]
        if rule.cases or not named:
            return rule
        return rule.replace(targets=(*rule.targets, *querier.kinds(f"tests({set_of(named)})")))

    rules = host.rules_for_tests
    return rules.replace(exclusions=tuple(map(expanded, rules.exclusions)))


def _selected_by(config: str, host: Host, rules: Rules, tests: list[Target]) -> list[Target]:
    if filters.obstacle(host, config):
        return []
    passes = cache(partial(filters.passes, entries=filters.config_filter(host, config)))
    index, devices = LabelIndex(test.label for test in tests), host.devices_for(config)
    whole = [rule for rule in rules.exclusions if not rule.cases and rule.holds_on(devices)]
    excluded = {label for rule in whole for each in rule.targets for label in index.matching(each)}
    return [test for test in tests if passes(test.tags) and test.label not in excluded]


def gets_too_few(test: Target, count: int, width: int) -> bool:
    """Say whether a test gets fewer devices than its tags ask for, as counts.bzl judges it.

    `count` is for a test that states none, and `width` is what `all` stands for.
    """
    own = Requirements(env=test.env).variable.gpus
    if own not in (None, ALL):
        return False
    asked = implied_need(test.tags, Need(gpus=ALL)).gpus or 0
    return (width if ALL in (own, count) else count) < (2 if asked == ALL else asked)
