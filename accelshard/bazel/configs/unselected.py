"""The tests that no generated config runs on a host, and those that would get too few devices."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache

from accelshard.base.errors import some
from accelshard.bazel import filters
from accelshard.bazel.configs.querier import Querier
from accelshard.bazel.driver.fit import Traits
from accelshard.bazel.driver.plan import Plan, make_plan
from accelshard.bazel.driver.targets import Target, Targets, set_of
from accelshard.bazel.host import Host
from accelshard.needs import ALL, Need
from accelshard.needs.tags import implied_need
from accelshard.results.estimates import Estimates
from accelshard.rules import Exclusion, Rules, labels


def describe_unselected(host: Host, querier: Querier, most: int = 0) -> Iterator[str]:
    """Give a line for each reason why no config runs some tests, and name `most` of them."""
    plan = make_plan(
        host, _with_suites_expanded(host, querier), Targets(querier.tests(), []), Estimates()
    )
    by_reason: dict[str, list[str]] = {}
    for misfit, tests in plan.left_out.items():
        by_reason.setdefault(misfit.reason, []).extend(tests)
    for label, reason in _unserved(host, plan):
        by_reason.setdefault(reason, []).append(label)
    for reason, tests in by_reason.items():
        yield f"no config runs {some(tests, most or len(tests))}: {reason}"


def _with_suites_expanded(host: Host, querier: Querier) -> Rules:
    def expanded(rule: Exclusion) -> Exclusion:
        named = [pattern for pattern in rule.targets if not labels.is_wildcard(pattern)]
        if rule.cases or not named:
            return rule
        return rule.replace(targets=(*rule.targets, *querier.kinds(f"tests({set_of(named)})")))

    rules = host.rules_for_tests
    return rules.replace(exclusions=tuple(map(expanded, rules.exclusions)))


def _unserved(host: Host, plan: Plan) -> Iterator[tuple[str, str]]:
    """Give the tests that the host could run, but that every config filters out or refuses."""
    served = [config for config in filters.CONFIGS if not filters.obstacle(host, config)]
    entries = {config: filters.config_filter(host, config) for config in served}
    counts = {"cpu": 0, "multi_gpu": host.width}
    selecting = cache(lambda tags: [c for c in served if filters.passes(tags, entries[c])])
    for test in sorted((step.target for step in plan.steps), key=lambda test: test.label):
        traits, configs = plan.traits[test.label], selecting(test.tags)
        is_ruled = any(rule.need.gpus is not None for rule in traits.rules)
        if not configs:
            yield test.label, "every config's tag filter leaves it out"
        elif not is_ruled and all(gets_too_few(test, counts.get(c, 1)) for c in configs):
            yield test.label, "the configs that select it have too few devices for its tags"


def gets_too_few(test: Target, count: int) -> bool:
    """Say whether a test's tags ask for more than `count` devices, and its env states no number."""
    asked = implied_need(test.tags, Need(gpus=ALL)).gpus or 0
    return Traits(env=test.env).variable.gpus is None and count < (2 if asked == ALL else asked)
