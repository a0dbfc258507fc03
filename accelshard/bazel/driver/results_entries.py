"""Under --results: what a Bazel run is of, and each test's result as soon as Bazel has it."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from functools import cache

from accelshard.base.record import Record
from accelshard.bazel.driver.events import Events
from accelshard.bazel.driver.fit import Fitter
from accelshard.bazel.driver.survey import Survey
from accelshard.results import sources
from accelshard.results.journal import Underserved, add_to_results
from accelshard.results.origin import Hardware, digest
from accelshard.results.outcome import Outcome
from accelshard.wrapper.results_entries import ON_THE_CPU

# These select cases within a target. Other flags may well differ with the hardware.
_SELECTING = ("test_filter", "test_arg")
# A run is a retry of another only if no flag differs but these, which change no result.
_NEUTRAL = re.compile(
    r"--(no)?(bes_|build_event_|build_metadata|cache_test_results|color|curses|disk_cache|jobs"
    r"|flaky_test_attempts|invocation_id|keep_going|local_test_jobs|profile|remote_header|show_"
    r"|test_output|test_summary|test_timeout|test_verbose|verbose_)"
)


def description(survey: Survey) -> Iterator[Record]:
    request, plan = survey.request, survey.plan
    flags = [f"--{name}={value}" for name in _SELECTING for value in request.values(name)]
    shown = [*request.patterns, *(f"--{name}=..." for name in _SELECTING if request.values(name))]
    yield sources.origin_of(request.workspace, sources.CODE_AND_SCRIPTS).replace(
        selection=digest([*request.targets, *plan.built, *plan.not_built, *flags]),
        arguments=f"{' '.join(shown)}, {len(request.targets)} tests",
        settings=digest([ascii([each for each in request.options if not _NEUTRAL.match(each)])]),
    )
    yield Hardware.of(survey.host.devices)
    need_of = cache(Fitter(survey.host).need_of)
    on_cpu = (
        step.target.label for step in plan.steps if not (step.fit.ticket or step.fit.is_hidden)
    )
    if tests := tuple(label for label in on_cpu if need_of(plan.requirements[label]).count):
        yield Underserved(tests=tests, reason=ON_THE_CPU)


def follower(results_file: str) -> Callable[[Events], None]:
    kept: set[str] = set()

    def keep_new_results(events: Events) -> None:
        new = [Outcome(test=label, result=word) for label, word in events.reported(kept).items()]
        if new:
            kept.update(each.test for each in new)
            # A wrapper may yet tell that a failure was a timeout.
            add_to_results(
                results_file, *(each.replace(is_final=not each.has_failed) for each in new)
            )

    return keep_new_results
