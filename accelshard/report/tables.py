"""What a report says, whatever its format."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from datetime import datetime

from accelshard.base.errors import counted, duration, outcome
from accelshard.memory.advice import size
from accelshard.pool.ledger import user_name
from accelshard.report.latest_review import stored_review
from accelshard.report.past import Event
from accelshard.report.usage import TOP, Interval, Summary, Use, top
from accelshard.results.history import PastRun, PastWait
from accelshard.results.review import PART_NAMES

Row = tuple[object, ...]
Table = tuple[str, tuple[str, ...], list[Row]]
_WAIT_HEADINGS = ("Test", "User", "Waited", "Devices", "Gave up at")
_RUN_HEADINGS = ("Command", "User", "Run", "Started", "Took", "Lost", "Leases", "Result")


def clock(moment: float) -> str:
    return f"{datetime.fromtimestamp(moment):%Y-%m-%d %H:%M:%S}"


def headline(summary: Summary) -> str:
    if not summary.past.events:
        return "No runs were recorded in this window."
    gave_up = f"{len(waits)} gave up waiting, " if (waits := summary.past.waits) else ""
    leases = (
        f"{counted(len(summary.leases), 'lease')} in {duration(summary.span)} "
        f"from {clock(summary.start)}: {summary.failures} failed, {gave_up}"
        f"and {duration(summary.waited)} went to waiting."
    )
    # A run may fail with no failed lease: in its build, on the CPU, or for lack of hardware.
    last = summary.past.runs[-1] if summary.past.runs else None
    if last and last.status != 0:
        return f"Run {last.run} {_ending(last)}. {leases}"
    return leases


def _ending(run: PastRun) -> str:
    if run.status is None:
        return "has not ended, or was killed"
    return f"failed with {outcome(run.status)}" if run.status else "passed"


def tables(summary: Summary) -> Iterator[Table]:
    if summary.uses:
        rows = [_device_row(use, summary.span) for use in summary.uses]
        yield "Devices", ("Device", "Busy", "Leased", "Leases", "Failed"), rows
    if failed := [test for test in summary.tests if test.has_failed]:
        yield _tests(_last_of("Failed", len(failed)), failed[-TOP:])
    if waits := summary.past.waits:
        rows = [_wait_row(wait) for wait in waits[-TOP:]]
        yield _last_of("Gave up waiting", len(waits)), _WAIT_HEADINGS, rows
    if slowest := top(summary.tests, lambda test: test.seconds):
        yield _tests("Slowest", slowest)
    if summary.longest_waiting:
        waited = [duration(each.lease.waited) for each in summary.longest_waiting]
        yield _tests("Longest waits", summary.longest_waiting, ("Waited", waited))
    if largest := top(_measured(summary), lambda test: test.peak):
        yield _tests("Most memory", largest)
    if summary.leaking:
        leaks = [str(each.lease.leaks) for each in summary.leaking]
        yield _tests("Leaked processes", summary.leaking, ("Leaks", leaks))
    if runs := _run_rows(summary):
        yield _last_of("Runs", len(runs)), _RUN_HEADINGS, runs[-TOP:]


def _last_of(title: str, count: int) -> str:
    return f"{title} (the last {TOP} of {count})" if count > TOP else title


def _measured(summary: Summary) -> list[Interval]:
    """List the cases that have a peak, or else their lease: under `exec`, only that has one."""
    measured = []
    for lease in summary.leases:
        measured += [case for case in lease.cases if case.peak] or [lease]
    return measured


def _device_row(use: Use, span: float) -> Row:
    busy, leased = use.busy_seconds / span, use.leased_seconds / span
    return use.name, f"{busy:.0%}", f"{leased:.0%}", use.runs, use.failures


def _tests(title: str, tests: list[Interval], extra: tuple[str, list[str]] | None = None) -> Table:
    """Build a table of tests. `extra` is the heading and the cells of one more column."""
    headings = ["Test", "User", "Ran", "On", "Used", "Leased", "Result"]
    rows = [_test_row(test) for test in tests]
    if extra:
        heading, cells = extra
        headings.append(heading)
        rows = [(*row, cell) for row, cell in zip(rows, cells, strict=True)]
    return title, tuple(headings), rows


def _test_row(test: Interval) -> Row:
    devices = ", ".join(title.partition(" ")[0] for title in test.lease.titles)
    used, leased = (size(each) if each else "unknown" for each in (test.peak, test.leased_bytes))
    user = user_name(test.lease.uid)
    return test.name, user, duration(test.seconds), devices, used, leased, test.result


def _wait_row(wait: PastWait) -> Row:
    waited = duration(wait.ended - wait.started)
    return wait.label, user_name(wait.uid), waited, wait.count, clock(wait.ended)


def _run_rows(summary: Summary) -> list[Row]:
    runs: dict[str, list[Event]] = {}
    for event in summary.past.events:
        if event.run:
            runs.setdefault(event.run, []).append(event)
    leases = Counter(each.lease.run for each in summary.leases)
    failed = {each.lease.run for each in summary.leases if each.has_failed}
    failed |= {wait.run for wait in summary.past.waits}
    rows: list[Row] = []
    for name, events in runs.items():
        first = next((event for event in events if isinstance(event, PastRun)), events[0])
        took = duration(max(event.ended for event in events) - first.started)
        who, when = user_name(first.uid), clock(first.started)
        result = "failed" if name in failed else "no lease failed"
        lost = ""
        if isinstance(first, PastRun):
            result, lost = _ending(first), _lost(first)
        rows.append((first.label, who, name, when, took, lost, leases[name], result))
    return rows


def _lost(run: PastRun) -> str:
    if not ((review := stored_review(run)) and review.remedy):
        return ""
    largest = max(review.lost, key=review.lost.__getitem__)
    return f"{duration(sum(review.lost.values()))}, most to {PART_NAMES[largest]}"
