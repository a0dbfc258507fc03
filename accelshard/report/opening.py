"""What a report opens with, whatever its format: a review, and the tests that got too little."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from accelshard.base.errors import counted
from accelshard.pool.ledger import user_name
from accelshard.report.latest_review import latest_review
from accelshard.report.usage import Summary
from accelshard.results.omissions import Listed
from accelshard.results.review import PART_NAMES


class Part(NamedTuple):
    """A part of a run's time."""

    key: str
    name: str
    seconds: float


class Opening(NamedTuple):
    verdict: str
    lines: list[str]
    parts: list[Part]  # none, unless the lost time matters


def what_to_change(summary: Summary) -> Opening | None:
    if not (latest := latest_review(summary)):
        return None
    run, review = latest
    if run:
        subject = f"The tests of run {run.run} ({run.label}, by {user_name(run.uid)})"
        subject += ", which ended last," * (len(summary.past.runs) > 1)
    elif summary.past.runs:
        subject = "The tests outside `accelshard bazel` and `accelshard pytest`"
    else:
        subject = "These tests"
    lines = [*review.losses(), *review.changes] or ["Nothing to shard, resize or declare."]
    parts = [Part("bound", "the lower bound", review.bound)]
    parts += [Part(key, PART_NAMES[key], seconds) for key, seconds in review.lost.items()]
    return Opening(f"{subject} {review.headline()}.", lines, parts if review.remedy else [])


def lists(summary: Summary) -> Iterator[tuple[str, list[tuple[str, list[str]]]]]:
    """Give each list's title and its groups, which have a heading and names."""
    left_out, needed_more, run = summary.past.omissions
    for title, groups in ("Left out", left_out), ("Needed more devices or memory", needed_more):
        if groups:
            yield f"{title}, in run {run}" if run else title, list(map(_group, groups))


def _group(group: Listed) -> tuple[str, list[str]]:
    unnamed = group.count - len(group.tests)
    names = [*group.tests, *[f"and {unnamed} more"] * (unnamed > 0)]
    return f"{counted(group.count, 'test')}: {group.reason}", names
