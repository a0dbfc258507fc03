"""Which cases ran under which lease, so that a report can name them."""

from __future__ import annotations

import time

from accelshard.base.statedir import StateDir
from accelshard.pytest_plugin.journaling import now
from accelshard.results import history
from accelshard.results.notable_cases import notable_cases
from accelshard.results.outcome import Outcome

_WALL_CLOCKS_LEAD = time.time() - now()  # taken before a suite can travel in time


def past_cases(lease: str, outcomes: list[Outcome]) -> history.PastCases:
    return notable_cases(lease, outcomes, _WALL_CLOCKS_LEAD)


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
