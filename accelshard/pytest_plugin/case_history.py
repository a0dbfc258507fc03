"""Which cases ran under which lease, so that a report can name them."""

from __future__ import annotations

import heapq
import time

from accelshard.base.statedir import StateDir
from accelshard.pytest_plugin.journaling import now
from accelshard.results import history
from accelshard.results.outcome import FAILED, Outcome

# Of one lease's cases, history keeps only so many.
_LONGEST, _FAILED, _LARGEST = 50, 50, 10
_LONGEST_NAME = 300
_WALL_CLOCKS_LEAD = time.time() - now()  # taken before a suite can travel in time


def past_cases(lease: str, outcomes: list[Outcome]) -> history.PastCases:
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
        notable=tuple(map(_encode, notable)),
    )


def _encode(outcome: Outcome) -> str:
    return history.PastCase(
        test=outcome.test[:_LONGEST_NAME],
        ended=round(outcome.ended + _WALL_CLOCKS_LEAD, 3),
        seconds=round(outcome.seconds, 3),
        result=FAILED if outcome.has_failed else outcome.result,
        peak=outcome.peak if outcome.is_measured else 0,
    ).encode()


def record_session(state: StateDir, by_lease: dict[str, list[Outcome]], with_names: bool) -> None:
    """Record a pytest under `exec`, whose first lease gets the whole session's exit status."""
    first = next(iter(by_lease))
    failed = {lease for lease, its in by_lease.items() if any(each.has_failed for each in its)}
    for lease, outcomes in by_lease.items():
        cases = past_cases(lease, outcomes)
        if lease == first and failed and first not in failed:
            cases = cases.replace(failed_elsewhere=True)
        if with_names or cases.failed_elsewhere:
            history.append(state, cases if with_names else cases.replace(notable=()))
