"""The tests that a run left out, and the cases that needed more devices, for its report."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from accelshard.base.record import Record
from accelshard.results.history import PastRun
from accelshard.results.job import Job

# History is bounded, so it keeps only some names.
_MOST_REASONS, _MOST_NAMES, _LONGEST_TEXT = 20, 50, 300


class NeededMore(Record):
    """The journal entry for cases that their first lease could not serve."""

    KIND = "needed-more"

    tests: tuple[str, ...] = ()
    reason: str = ""


class Listed(Record):
    """The tests that have one reason in common."""

    reason: str = ""
    count: int = 0
    tests: tuple[str, ...] = ()  # perhaps only the first


class Omissions(NamedTuple):
    left_out: list[Listed]
    needed_more: list[Listed]
    run: str = ""  # unless they are of several


def omissions_of(jobs: list[Job]) -> Omissions:
    """A test that one job left out and another ran, as on a better host, is not left out."""
    journals = [journal for job in jobs for journal in (*job.pytests, job.command)]
    ran: set[str] = set()
    for journal in journals:
        ran |= journal.finished.difference(*(entry.tests for entry in journal.left_out))
    left_out = (entry for journal in journals for entry in journal.left_out)
    needed = (entry for journal in journals for entry in journal.entries(NeededMore))
    return Omissions(
        _by_reason((test, e.reason) for e in left_out for test in e.tests if test not in ran),
        _by_reason((test, entry.reason) for entry in needed for test in entry.tests),
    )


def _by_reason(pairs: Iterable[tuple[str, str]]) -> list[Listed]:
    groups: dict[str, set[str]] = {}
    for test, reason in pairs:
        groups.setdefault(reason, set()).add(test)
    commonest_first = sorted(groups.items(), key=lambda group: (-len(group[1]), group[0]))
    return [
        Listed(reason=r, count=len(its), tests=tuple(sorted(its))) for r, its in commonest_first
    ]


def abridged(lists: list[Listed]) -> tuple[str, ...]:
    """Encode lists for history. The counts stay true."""
    kept, rest = lists[:_MOST_REASONS], lists[_MOST_REASONS:]
    if rest:
        tests = tuple(test for each in rest for test in each.tests)
        kept.append(Listed(reason="other reasons", count=len(tests), tests=tests))
    return tuple(
        each.replace(
            reason=each.reason[:_LONGEST_TEXT],
            tests=tuple(test[:_LONGEST_TEXT] for test in each.tests[:_MOST_NAMES]),
        ).encode()
        for each in kept
    )


def stored_in(run: PastRun) -> Omissions:
    try:
        return Omissions(
            list(map(Listed.decode, run.left_out)),
            list(map(Listed.decode, run.needed_more)),
            run.run,
        )
    except ValueError:  # history is not trusted
        return Omissions([], [])
