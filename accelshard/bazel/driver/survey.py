"""The steps that a run and `accelshard plan` share: ask Bazel for the tests, and plan them."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from accelshard.base.errors import say
from accelshard.bazel.driver import announcements, locality, mixed_config
from accelshard.bazel.driver.client import Client
from accelshard.bazel.driver.events import Events
from accelshard.bazel.driver.limits import Limits
from accelshard.bazel.driver.plan import Plan, make_plan
from accelshard.bazel.driver.rule_patterns import RulePatterns
from accelshard.bazel.driver.targets import Targets, select_targets
from accelshard.bazel.host import Host
from accelshard.pool.capacity import cores
from accelshard.results.estimates import Estimates, path_for


@dataclass(frozen=True)
class Survey:
    host: Host  # as the tests see it
    request: Events
    selection: Targets
    limits: Limits
    estimates: Path
    plan: Plan


def take_survey(host: Host, client: Client) -> Survey:
    say("asking Bazel for the tests and their tags")
    request = client.ask()
    estimates = path_for(host.settings.estimates, request.workspace)
    host = host.as_tests_see_it({k: v for k, v in request.test_env().items() if v is not None})
    if is_mixed := mixed_config.is_in_use(request):
        host = mixed_config.with_its_choices(host, request)
        mixed_config.undo_selection(client, request)
    selection = select_targets(client, request)
    patterns = RulePatterns(client, request, host, selection)
    patterns.report_unmatched()
    announcements.warn_of_filter(request.value("test_tag_filters"))
    limits = Limits.of(request, cores(host.settings.pool.sysroot))
    rules = patterns.rules_with_suites_expanded()
    plan = make_plan(host, rules, selection, Estimates.load(estimates), limits, is_mixed)
    locality.refuse_remote_suite(host, request, plan)
    locality.require_shared(host, request, any(step.ticket for step in plan.steps))
    return Survey(host, request, selection, limits, estimates, plan)
