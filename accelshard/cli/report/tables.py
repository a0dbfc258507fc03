"""A report's headline and tables, whatever its format."""

from __future__ import annotations

from collections.abc import Iterator
from datetime import datetime

from accelshard.cli.display import duration
from accelshard.errors import counted, outcome
from accelshard.memory.advice import size
from accelshard.pool.history import Run
from accelshard.pool.usage import Summary, Use

Row = tuple[object, ...]
Table = tuple[str, tuple[str, ...], list[Row]]


def headline(summary: Summary) -> str:
    if not summary.runs:
        return "No runs were recorded in this window."
    start = f"{datetime.fromtimestamp(summary.start):%Y-%m-%d %H:%M:%S}"
    return (
        f"{counted(len(summary.runs), 'run')} in {duration(summary.span)} from {start}: "
        f"{summary.failures} failed, and {duration(summary.waited)} went to waiting."
    )


def tables(summary: Summary) -> Iterator[Table]:
    if summary.uses:
        rows = [_device_row(use, summary.span) for use in summary.uses]
        yield "Devices", ("Device", "Busy", "Leased", "Runs", "Failed"), rows
    for title, runs in (
        ("Slowest", summary.slowest),
        ("Longest waits", summary.longest_waiting),
        ("Most memory", summary.largest),
        ("Leaked processes", summary.leaking),
    ):
        if runs:
            headings = ("Test", "Ran", "Waited", "Devices", "Peak", "Leaks", "Result")
            yield title, headings, [_run_row(run) for run in runs]


def _device_row(use: Use, span: float) -> Row:
    busy, leased = use.busy_seconds / span, use.leased_seconds / span
    return use.name, f"{busy:.0%}", f"{leased:.0%}", use.runs, use.failures


def _run_row(run: Run) -> Row:
    ran, waited = duration(run.ended - run.started), duration(run.waited)
    peak = size(run.peak) if run.peak else "unknown"
    return run.label, ran, waited, len(run.shares), peak, run.leaks, outcome(run.status)
