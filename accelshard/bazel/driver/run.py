"""`accelshard bazel test`: ask, plan, run one invocation, learn, and account for every test."""

from __future__ import annotations

from itertools import pairwise
from pathlib import Path

from accelshard.base.errors import FAILED, say
from accelshard.bazel import flags
from accelshard.bazel.configs.bazelrc import JOBS_CONFIG
from accelshard.bazel.driver import accounts, cache_key, publishing
from accelshard.bazel.driver.client import BUILD_FAILED, NO_TESTS, Client
from accelshard.bazel.driver.events import Events
from accelshard.bazel.driver.plan import Plan, make_plan
from accelshard.bazel.driver.rule_patterns import RulePatterns
from accelshard.bazel.driver.targets import Targets, select_targets
from accelshard.bazel.host import Host
from accelshard.pool.capacity import cores
from accelshard.results.estimates import Estimates, learn, path_for
from accelshard.results.outcome import Outcome
from accelshard.results.review import Review, review, time_covered
from accelshard.results.run_entry import RunEntry
from accelshard.rules.rules import RULES_VARIABLE

_SKIP_INCOMPATIBLE = "skip_incompatible_explicit_targets"


def run_suite(host: Host, arguments: list[str], environ: dict[str, str], folder: Path) -> int:
    client = Client(host.settings.bazel, arguments, environ, folder)
    entry = RunEntry("accelshard bazel test", host.settings.pool)
    return entry.around(lambda: _run(host, client, folder, entry))


def _run(host: Host, client: Client, folder: Path, entry: RunEntry) -> int:
    settings = host.settings
    say("asking Bazel for the tests and their tags")
    request = client.ask()
    host = host.as_tests_see_it(_test_env(request))
    selection = select_targets(client, request)
    patterns = RulePatterns(client, request, host, selection)
    patterns.report_unmatched()
    accounts.warn_of_filter(request.value("test_tag_filters"))

    estimates = path_for(settings.estimates, request.workspace)
    rules = patterns.rules_with_suites_expanded()
    plan = make_plan(host, rules, selection, Estimates.load(estimates), _users_jobs(request))
    accounts.announce(plan, host.found, _bazels_jobs(request))

    wrapping = _wrapping_flags(host, request)
    added = [*wrapping, *_pacing_flags(host, plan, request)]
    added += cache_key.salt_flags(host, plan, request, folder)
    labels = [step.target.label for step in plan.steps] + plan.built
    with publishing.published(plan, request, settings) as logbook:
        status, events = client.test(request, added, labels)
        outcomes = logbook.read(Outcome)
    if outcomes and not request.value("test_filter"):  # a part says little of the whole
        learn(estimates, outcomes)

    books = accounts.Accounts(request.targets, plan, events.results, outcomes, events.retried)
    books.show_times(only_failures=request.value("test_summary").lower() in ("terse", "none"))
    books.show_memory()
    if outcomes:
        entry.close_with(_review(outcomes, plan, request))
    objections = books.objections(require_all=settings.require_all)
    if status in (0, NO_TESTS) and (missing := books.unaccounted_for()):
        objections.append(f"Bazel reported no pass for {accounts.some(missing)}")
    if not status and events.is_complete:
        objections += _overridden(wrapping, events)
    refusals = _incompatible_but_named(selection, request, events)
    for line in objections + refusals:
        say(f"error: {line}")
    books.show_counts()
    if status not in (0, NO_TESTS):
        return status
    if refusals:
        return BUILD_FAILED
    return FAILED if objections else status


def _review(outcomes: list[Outcome], plan: Plan, request: Events) -> Review:
    """Of the time in which any test ran or waited, since the bound knows nothing of builds."""
    spans = [(each.ended - each.seconds - each.waited, each.ended) for each in outcomes]
    devices = {device.id for step in plan.steps for device in step.fit.devices}
    bazels_jobs = _bazels_jobs(request)
    jobs = min(plan.jobs, int(bazels_jobs)) if bazels_jobs.isdecimal() else plan.jobs
    return review(outcomes, time_covered(spans), len(devices), jobs)


def _test_env(request: Events) -> dict[str, str]:
    entries = [entry.partition("=") for entry in request.values("test_env")]
    return {name: value for name, equals, value in entries if equals}


def _users_jobs(request: Events) -> int:
    limit = request.value("local_test_jobs")
    return int(limit) if limit.isdecimal() else 0


def _bazels_jobs(request: Events) -> str:
    """The user's own --jobs. A generated bazelrc's default is meant for its configs."""
    stated = ""
    for before, word in pairwise(["", *request.options]):
        if word.startswith("--jobs=") and not before.endswith(JOBS_CONFIG):
            stated = word.removeprefix("--jobs=")
    return stated


def _wrapping_flags(host: Host, request: Events) -> list[str]:
    """These are in the cache key, so none may depend on the plan."""
    users_variables = {entry.partition("=")[0] for entry in request.values("test_env")}
    users_wrapper = request.value("run_under")
    is_ours = flags.is_wrapper(users_wrapper)
    return [
        *(f for f in flags.environment_flags(host) if f.split("=")[1] not in users_variables),
        cache_key.rules_flag(host),
        publishing.timeout_flag(request),
        f"--run_under={users_wrapper}" if is_ours else flags.run_under_flag(host, users_wrapper),
    ]


def _pacing_flags(host: Host, plan: Plan, request: Events) -> list[str]:
    """Bazel starts tests in the order of their labels, if it has about a thread for each."""
    added = ["--noexperimental_merged_skyframe_analysis_execution", f"--{_SKIP_INCOMPATIBLE}"]
    if _users_jobs(request):  # then Bazel ignores `resources:` tags, which may be relied on
        added.append(f"--local_test_jobs={plan.in_view}")
    else:
        added += flags.job_flags(plan.in_view)
    if not _bazels_jobs(request):
        added.append(f"--jobs={max(plan.in_view, cores(host.settings.pool.sysroot))}")
    return added


def _overridden(wrapping: list[str], events: Events) -> list[str]:
    """A launcher's flags come after ours, and without the wrapper a test has no lease."""
    lines = []
    for prefix in ("--run_under=", f"--test_env={RULES_VARIABLE}="):
        ours, last = (
            [word for word in words if word.startswith(prefix)][-1:]
            for words in (wrapping, events.options)
        )
        if ours != last:
            lines.append(f"the launcher replaced {prefix[:-1]}, so the tests ran without the plan")
    return lines


def _incompatible_but_named(selection: Targets, request: Events, events: Events) -> list[str]:
    """Bazel refuses those, but cannot tell them from the labels that the plan lists."""
    named = [label for label in selection.named if events.results.get(label) == accounts.SKIPPED]
    if not named or request.is_on(_SKIP_INCOMPATIBLE):
        return []
    return [f"{accounts.some(sorted(named))} was asked for, but is incompatible with the platform"]
