"""The cases of one lease that a report names. History has no room for all."""

from __future__ import annotations

import heapq

from accelshard.results import history
from accelshard.results.outcome import FAILED, Outcome

_LONGEST, _FAILED, _LARGEST = 50, 50, 10
_LONGEST_NAME = 300


def notable_cases(lease: str, outcomes: list[Outcome], lead: float) -> history.PastCases:
    """`lead` is that of the wall clock over the host's, by which outcomes are timed."""
    failures = [outcome for outcome in outcomes if outcome.has_failed]
    measured = [outcome for outcome in outcomes if outcome.peak and outcome.is_measured]
    notable = dict.fromkeys(
        failures[:_FAILED]
        + heapq.nlargest(_LONGEST, outcomes, key=lambda outcome: outcome.seconds)
        + heapq.nlargest(_LARGEST, measured, key=lambda outcome: outcome.peak)
    )
    return history.PastCases(
        lease=lease,
        count=len(outcomes),
        seconds=round(sum(outcome.seconds for outcome in outcomes), 3),
        notable=tuple(_encode(outcome, lead) for outcome in notable),
    )


def _encode(outcome: Outcome, lead: float) -> str:
    return history.PastCase(
        test=outcome.test[:_LONGEST_NAME],
        ended=round(outcome.ended + lead, 3),
        seconds=round(outcome.seconds, 3),
        result=FAILED if outcome.has_failed else outcome.result,
        peak=outcome.peak if outcome.is_measured else 0,
    ).encode()
