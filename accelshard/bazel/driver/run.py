"""`accelshard bazel test`: ask, plan, run one invocation, learn, and account for every test."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from accelshard.base.errors import say, some
from accelshard.base.run_folder import run_folder
from accelshard.bazel import resources
from accelshard.bazel.driver import (
    announcements,
    cache_key,
    clock,
    locality,
    metadata,
    publishing,
    shortfalls,
    wrapping,
)
from accelshard.bazel.driver.cancel import cancellable
from accelshard.bazel.driver.client import BUILD_FAILED, Client
from accelshard.bazel.driver.events import WARNINGS, Events
from accelshard.bazel.driver.results_entries import description, follower
from accelshard.bazel.driver.reviewing import review_run
from accelshard.bazel.driver.survey import Survey, take_survey
from accelshard.bazel.host import Host
from accelshard.pool.capacity import cores
from accelshard.results.bazel_warnings import RETRIED
from accelshard.results.estimates import learn
from accelshard.results.folder import folder_from, with_results_file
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
from accelshard.results.run_entry import RunEntry
from accelshard.results.summary import describe_targets
from accelshard.results.verdict import verdict
from accelshard.wrapper.job_folder import header_for

_SKIP_INCOMPATIBLE = "skip_incompatible_explicit_targets"


def run_suite(
    host: Host, arguments: list[str], environ: dict[str, str], results: str | None
) -> int:
    entry = RunEntry("accelshard bazel test", host.settings.pool)
    results, header = folder_from(results, environ), header_for(BAZEL_DRIVER, host.settings)
    with run_folder() as folder:
        client = Client(host.settings.bazel, arguments, environ, folder)
        run = partial(_run, host, client, folder, entry)
        return entry.around(lambda: with_results_file(results, header, run))


@cancellable()
def _run(host: Host, client: Client, folder: Path, entry: RunEntry, results_file: str) -> int:
    survey = take_survey(host, client)
    host, request, plan = survey.host, survey.request, survey.plan
    announcements.announce(plan, host.found, survey.limits.jobs)
    for remark in clock.remarks(plan, request, survey.limits):
        say(remark)

    wrapped = wrapping.wrapping_flags(host, request, plan.on_bazels_clock)
    added = [*wrapped, *_other_flags(survey, folder)]
    labels = [step.target.label for step in plan.steps] + plan.built
    journal = JournalWriter(str(folder), header_for(BAZEL_DRIVER, host.settings), results_file)
    journal.add(*description(survey) if results_file else ())
    # Bazel's own list, so that a test which the plan has lost counts as not run.
    journal.add(Selection(tests=tuple(request.targets)))
    for misfit, tests in plan.left_out.items():
        journal.add(LeftOut(tests=tuple(tests), cause=misfit.cause, reason=misfit.reason))
    with publishing.published(plan, request, host, wrapping.is_outermost(host, wrapped)) as shared:
        added += locality.hermetic_flags(host, request, publishing.samples_folder(request))
        status, events = client.test(
            request, added, labels, follower(results_file) if results_file else None
        )
        starts, attempts = shared.read()
        warnings, lost = events.read_warnings()
    journal.add(*starts, *attempts, *_results(events, attempts, warnings))
    if not status and events.is_complete:
        journal.add(*wrapping.overridden(wrapped, events))
    journal.add(*_incompatible_but_named(survey, events))
    journal.add(*shortfalls.judge(host, plan, warnings, lost))
    journal.close(End(status=status))
    job = Job(read_journals(str(folder)))

    if attempts and not request.value("test_filter"):  # a part says little of the whole
        learn(survey.estimates, attempts)
    is_terse = request.value("test_summary").lower() in ("terse", "none")
    for line in describe_targets(job.command, only_failures=is_terse):
        say(line)
    entry.note_omissions(job)
    if attempts:
        entry.close_with(review_run(attempts, survey, events), results_file)
    return verdict([job]).announce()


def _other_flags(survey: Survey, folder: Path) -> list[str]:
    host, request, plan = survey.host, survey.request, survey.plan
    return [
        "--noexperimental_merged_skyframe_analysis_execution",  # so Bazel keeps the labels' order
        f"--{_SKIP_INCOMPATIBLE}",
        f"--remote_download_regex=.*/{WARNINGS}",
        *_resource_flags(survey),
        *locality.strategy_flags(request),
        *cache_key.salt_flags(host, plan, request, folder),
        *metadata.left_out_flags(plan),
    ]


def _resource_flags(survey: Survey) -> list[str]:
    host, plan = survey.host, survey.plan
    weights, threads = resources.unlimited_flags(), plan.in_view
    if plan.on_bazels_clock:
        weights = resources.weight_flags(host, plan.ordinary, plan.in_view)
        if any(tag.startswith("resources:") for step in plan.steps for tag in step.target.tags):
            threads += resources.SPARE_JOBS
    users = survey.limits.flags(threads, cores(host.settings.pool.sysroot))
    return [*resources.job_flags(plan.in_view), *weights, *users]


def _results(events: Events, attempts: list[Outcome], warned: dict[str, str]) -> Iterator[Outcome]:
    """Give each test's outcome. Only Bazel says if it passed; wrappers add timeouts and retries."""
    timed_out = {each.test for each in attempts if each.result == TIMEOUT}
    retried = {each.test for each in attempts if each.is_retry}
    retried.update(label for label, text in warned.items() if RETRIED in text)  # perhaps cached
    for label, result in events.reported().items():
        result = TIMEOUT if result == FAILED and label in timed_out else result
        yield Outcome(test=label, result=result, is_retry=label in retried)


def _incompatible_but_named(survey: Survey, events: Events) -> Iterator[Problem]:
    """Report incompatible targets that the user named: Bazel cannot tell them from the plan's."""
    results = events.reported()
    named = [label for label in survey.selection.named if results.get(label) == SKIPPED]
    if named and not survey.request.is_on(_SKIP_INCOMPATIBLE):
        text = f"{some(sorted(named))} was asked for, but is incompatible with the platform"
        yield Problem(text=text, status=BUILD_FAILED)
