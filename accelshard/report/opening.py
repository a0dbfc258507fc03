"""What a report opens with, whatever its format: a review, and the tests that got too little."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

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
    elif summary.past.runs:
        subject = "The tests outside `accelshard bazel` and `accelshard pytest`"
    else:
        subject = "These tests"
    lines = [*review.losses(), *review.changes] or ["nothing to shard, resize or declare"]
    parts = [Part("bound", "the lower bound", review.bound)]
    parts += [Part(key, PART_NAMES[key], seconds) for key, seconds in review.lost.items()]
    return Opening(f"{subject} {review.headline()}.", lines, parts if review.remedy else [])


def lists(summary: Summary) -> Iterator[tuple[str, list[Listed]]]:
    omitted = summary.past.omissions
    for title, groups in ("Left out", omitted.left_out), ("Needed more", omitted.needed_more):
        if groups:
            yield title + (f", in run {omitted.run}" if omitted.run else ""), groups


def names_in(group: Listed) -> list[str]:
    unnamed = group.count - len(group.tests)
    return [*group.tests, f"and {unnamed} more"] if unnamed > 0 else list(group.tests)
