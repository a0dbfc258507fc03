"""The review with which a report opens."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate

from accelshard.report.usage import Interval, Summary
from accelshard.results.history import PastLease, PastRun
from accelshard.results.outcome import FAILED, PASSED, Allocation, Outcome
from accelshard.results.periods import Capacity, neighbour, periods_of
from accelshard.results.review import Review, review

# History has a lease's shard only in its label, in every release.
_SHARDS_LABEL = re.compile(r"(.*) \(shard (\d{1,9}/[1-9]\d{0,8})\)")


def stored_review(run: PastRun) -> Review | None:
    with suppress(ValueError):
        if run.review and (found := Review.decode(run.review)).is_sound():
            return found
    return None


def latest_review(summary: Summary) -> tuple[PastRun | None, Review] | None:
    """Give a front end's review if its run ended last, or else review all the other leases."""
    reviews = {run: found for run in summary.past.runs if (found := stored_review(run))}
    of_front_ends = {run.run for run in summary.past.runs}
    others = [each for each in summary.leases if each.lease.run not in of_front_ends]
    last = max(reviews, key=lambda run: run.ended, default=None)
    if last and all(each.ended <= last.ended for each in others):
        return last, reviews[last]
    return (None, _review_leases(others, summary.past.all_leases)) if others else None


def _review_leases(leases: list[Interval], on_host: list[PastLease]) -> Review:
    used = {device for each in leases for device in each.lease.shares}
    capacity = Capacity(
        devices=max(len(used), *(each.lease.candidates for each in leases)),
        # Nothing says whether the limit was higher.
        jobs=_most_at_once([(each.started, each.ended) for each in leases]),
    )
    ours = {id(each.lease) for each in leases}
    others = [neighbour(e.started, e.ended, e.shares, used) for e in on_host if id(e) not in ours]
    wholes = [
        _held(each.lease).replace(seconds=each.seconds, ended=each.ended, waited=each.lease.waited)
        for each in leases
    ]
    outcomes = _named_only_when_latest([outcome for each in leases for outcome in _outcomes(each)])
    pytests = (each for each in leases if each.cases or each.is_idle)
    starts = [(each.started, max(each.started, each.ended - each.case_seconds)) for each in pytests]
    return review(outcomes, periods_of(wholes, others, capacity, starts=starts), capacity)


def _most_at_once(spans: list[tuple[float, float]]) -> int:
    steps = sorted(step for start, end in spans for step in ((start, 1), (end, -1)))
    return max(accumulate(change for _, change in steps))


def _named_only_when_latest(outcomes: list[Outcome]) -> list[Outcome]:
    """Keep names only on each test's latest outcomes, since it may have been resized or sharded."""
    shard_counts = {each.test: each.shard_count for each in outcomes}
    latest = {(each.test, each.shard): each for each in outcomes}

    def is_current(each: Outcome) -> bool:
        return latest[each.test, each.shard] is each and each.shard_count == shard_counts[each.test]

    return [each if is_current(each) else each.replace(test="") for each in outcomes]


def _held(lease: PastLease) -> Outcome:
    share = max(lease.shares.values())
    allocation = Allocation(
        devices=len(lease.shares),
        share=share,
        asked=share,  # only a front end raises a share
        device_bytes=lease.device_bytes,
        is_sized=lease.is_sized,
    )
    return Outcome(allocation=allocation.encode(), ended=lease.ended)


def _outcomes(whole: Interval) -> Iterator[Outcome]:
    lease, held = whole.lease, _held(whole.lease)
    if whole.cases or whole.is_idle:
        yield held.replace(test=lease.label, peak=whole.peak)  # which no one case has
        # History dates only some cases, so all are taken to have run in turn up to the lease's end.
        for case in reversed(whole.cases):
            yield held.replace(test=case.test, seconds=case.seconds, result=case.result)
            held = held.replace(ended=held.ended - case.seconds)
        unnamed = min(whole.case_seconds, whole.seconds) - sum(c.seconds for c in whole.cases)
        yield held.replace(seconds=unnamed)
        return
    of_shard = _SHARDS_LABEL.fullmatch(lease.label)
    test, shard = of_shard.groups() if of_shard else (lease.label, "")
    yield held.replace(
        test=test,
        shard=shard,
        seconds=whole.seconds,
        result=FAILED if lease.status else PASSED,
        peak=whole.peak,
        is_measured=bool(whole.peak),
    )
