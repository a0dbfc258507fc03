"""What would cut each cause of lost time."""

from __future__ import annotations

from accelshard.base.errors import counted, duration
from accelshard.results import periods
from accelshard.results.journal import BAZEL_DRIVER, PYTEST_DRIVER
from accelshard.results.lost_time import BETWEEN_CASES
from accelshard.results.outcome import Outcome
from accelshard.results.periods import Capacity

_KEEP_ESTIMATES = "keep the estimates file between runs"
_FIXED = {
    BETWEEN_CASES: (
        "the cases are so short that handing them out takes much of the time; join the "
        "shortest, or run those that need no device with plain pytest"
    ),
    periods.OTHER_RUNS: (
        "they held devices that these tests needed, and `accelshard report` shows whose they "
        "were; run at another time, or on devices of your own"
    ),
    periods.DEVICES_FULL: (
        "a few tests leased all the devices while the other workers waited; lower any `memory` "
        "or `exclusive` that is more than needed"
    ),
    periods.NO_ROOM: (
        "the tests that were waiting did not fit beside those that ran; lower any `memory` or "
        f"`exclusive` that is more than needed, and {_KEEP_ESTIMATES}, so that short tests fill "
        "the gaps"
    ),
    periods.TIED: (
        "the last cases had to stay in one worker; break up their xdist_group, their chain of "
        "dependencies, or the file whose fixture they share"
    ),
    periods.CLOSING: (
        "pytest went on after its last case; look at session fixtures' teardown, and at coverage "
        "and report plugins"
    ),
}


def remedy_for(cause: str, writer: str, capacity: Capacity, outcomes: list[Outcome]) -> str:
    """`writer` is the front end, as a journal names it."""
    match cause:
        case periods.STARTING:
            return _start_sooner(writer, capacity)
        case periods.SERIAL if writer == PYTEST_DRIVER:
            return (
                "cases that need more devices ran one at a time; state their needs in a marker "
                "or a [[need]], so that they run side by side"
            )
        case periods.SERIAL:
            return (
                "Bazel ran the tests tagged `exclusive` one at a time; state `exclusive` as a "
                "need instead, so that they run side by side"
            )
        case periods.JOB_LIMIT:
            option = "-n" if writer == PYTEST_DRIVER else "--local_test_jobs"
            return (
                f"the devices had room beyond the limit of {counted(capacity.jobs, 'test')} at "
                f"once; raise `jobs` or {option}, if the host has the cores and memory"
            )
        case periods.LAST_TESTS:
            return _end_sooner(writer, max(outcomes, key=lambda each: (each.ended, each.seconds)))
    return _FIXED[cause]


def _start_sooner(writer: str, capacity: Capacity) -> str:
    if writer == PYTEST_DRIVER:
        start = f"a worker takes {duration(capacity.start_seconds)} to start"
        if capacity.collect_seconds < capacity.start_seconds:
            return f"{start}; load fewer plugins, and import less in conftests and test files"
        return (
            f"{start}, and the suite {duration(capacity.collect_seconds)} to collect; do less at "
            f"the top of test files, and {_KEEP_ESTIMATES}, so that cases start while the rest "
            "are collected"
        )
    if writer == BAZEL_DRIVER:
        return (
            "Bazel had no test ready while the devices had room; run `bazel build` first, or "
            "raise its limits on jobs and resources"
        )
    return (
        "pytest was starting, or no test was ready; import less, start more tests at once, or use "
        "`accelshard bazel test` or `accelshard pytest`"
    )


def _end_sooner(writer: str, last: Outcome) -> str:
    subject = f"{last.test or 'the last test'} ran for {duration(last.seconds)}, and ended last"
    if writer in (BAZEL_DRIVER, PYTEST_DRIVER):
        return f"{subject}; split it, or {_KEEP_ESTIMATES}, so that long tests start first"
    return f"{subject}; split it, or start long tests first"
