"""`accelshard bazel test`: ask, plan, run one invocation, learn, and account for every test."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

from accelshard.base.errors import say, some
from accelshard.bazel import flags
from accelshard.bazel.configs.bazelrc import JOBS_CONFIG
from accelshard.bazel.driver import announcements, cache_key, publishing
from accelshard.bazel.driver.client import BUILD_FAILED, Client
from accelshard.bazel.driver.events import Events
from accelshard.bazel.driver.plan import Plan, make_plan
from accelshard.bazel.driver.rule_patterns import RulePatterns
from accelshard.bazel.driver.targets import Targets, select_targets
from accelshard.bazel.host import Host
from accelshard.pool.capacity import cores
from accelshard.results.estimates import Estimates, learn, path_for
from accelshard.results.job import Job
from accelshard.results.journal import (
    BAZEL_DRIVER,
    End,
    JournalWriter,
    LeftOut,
    Problem,
    Selection,
    read_journals,
)
from accelshard.results.outcome import FAILED, SKIPPED, TIMEOUT, Outcome
from accelshard.results.review import Review, review, time_covered
from accelshard.results.run_entry import RunEntry
from accelshard.results.summary import describe_targets
from accelshard.results.verdict import verdict
from accelshard.rules import RULES_VARIABLE
from accelshard.wrapper.job_folder import header_for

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
    announcements.warn_of_filter(request.value("test_tag_filters"))

    estimates = path_for(settings.estimates, request.workspace)
    rules = patterns.rules_with_suites_expanded()
    plan = make_plan(host, rules, selection, Estimates.load(estimates), _users_jobs(request))
    announcements.announce(plan, host.found, _bazels_jobs(request))

    wrapping = _wrapping_flags(host, request)
    added = [*wrapping, *_pacing_flags(host, plan, request)]
    added += cache_key.salt_flags(host, plan, request, folder)
    labels = [step.target.label for step in plan.steps] + plan.built
    journal = JournalWriter(str(folder), header_for(BAZEL_DRIVER, settings))
    # Bazel's own list, so that a test which the plan has lost counts as not run.
    journal.add(Selection(tests=tuple(request.targets)))
    for misfit, tests in plan.left_out.items():
        journal.add(LeftOut(tests=tuple(tests), cause=misfit.cause, reason=misfit.reason))
    with publishing.published(plan, request, settings) as shared:
        status, events = client.test(request, added, labels)
        starts, attempts = shared.read()
    journal.add(*starts, *attempts, *_results(events, attempts))
    if not status and events.is_complete:
        journal.add(*_overridden(wrapping, events))
    journal.add(*_incompatible_but_named(selection, request, events))
    journal.close(End(status=status))
    job = Job(read_journals(str(folder)))

    if attempts and not request.value("test_filter"):  # a part says little of the whole
        learn(estimates, attempts)
    is_terse = request.value("test_summary").lower() in ("terse", "none")
    for line in describe_targets(job.command, only_failures=is_terse):
        say(line)
    if attempts:
        entry.close_with(_review(attempts, plan, request))
    return verdict([job]).announce()


def _reported(events: Events) -> dict[str, str]:
    return {label: word.lower() for label, word in events.results.items() if word != "NO_STATUS"}


def _results(events: Events, attempts: list[Outcome]) -> Iterator[Outcome]:
    """Give each test's outcome. Only Bazel says if it passed; wrappers add timeouts and retries."""
    timed_out = {each.test for each in attempts if each.result == TIMEOUT}
    retried = events.retried | {each.test for each in attempts if each.is_retry}
    for label, result in _reported(events).items():
        result = TIMEOUT if result == FAILED and label in timed_out else result
        yield Outcome(test=label, result=result, is_retry=label in retried)


def _review(outcomes: list[Outcome], plan: Plan, request: Events) -> Review:
    """Review the time in which any test ran or waited, since the bound knows nothing of builds."""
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
    """Give the user's own --jobs, not a generated bazelrc's default, which is for its configs."""
    stated = ""
    for before, word in pairwise(["", *request.options]):
        if word.startswith("--jobs=") and not before.endswith(JOBS_CONFIG):
            stated = word.removeprefix("--jobs=")
    return stated


def _wrapping_flags(host: Host, request: Events) -> list[str]:
    """Give the flags that wrap tests. They are in the cache key, so none may depend on the plan."""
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
    """Give flags for order and concurrency. Bazel keeps label order, given a thread a test."""
    added = ["--noexperimental_merged_skyframe_analysis_execution", f"--{_SKIP_INCOMPATIBLE}"]
    if _users_jobs(request):  # then Bazel ignores `resources:` tags, which may be relied on
        added.append(f"--local_test_jobs={plan.in_view}")
    else:
        added += flags.job_flags(plan.in_view)
    if not _bazels_jobs(request):
        added.append(f"--jobs={max(plan.in_view, cores(host.settings.pool.sysroot))}")
    return added


def _overridden(wrapping: list[str], events: Events) -> Iterator[Problem]:
    """Report flags of ours that a launcher's later ones replaced: unwrapped tests have no lease."""
    for prefix in ("--run_under=", f"--test_env={RULES_VARIABLE}="):
        ours, last = (
            [word for word in words if word.startswith(prefix)][-1:]
            for words in (wrapping, events.options)
        )
        if ours != last:
            text = f"the launcher replaced {prefix[:-1]}, so the tests ran without the plan"
            yield Problem(text=text)


def _incompatible_but_named(targets: Targets, request: Events, events: Events) -> Iterator[Problem]:
    """Report incompatible targets that the user named: Bazel cannot tell them from the plan's."""
    results = _reported(events)
    named = [label for label in targets.named if results.get(label) == SKIPPED]
    if named and not request.is_on(_SKIP_INCOMPATIBLE):
        text = f"{some(sorted(named))} was asked for, but is incompatible with the platform"
        yield Problem(text=text, status=BUILD_FAILED)
