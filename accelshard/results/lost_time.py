"""Where a run lost the time that it took beyond its lower bound. There is no I/O here.

A run that always had the devices full, or as many tests running as it may, would lose none. So a
period loses the part of that capacity which it left unused, and its cause is to blame.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable

from accelshard.results import periods
from accelshard.results.outcome import Outcome
from accelshard.results.periods import Period

BETWEEN_CASES = "between-cases"  # a cause too: every worker has cases, and yet is in none
# The parts of the lost time, each with its causes.
PARTS = {
    "starting": (periods.STARTING, BETWEEN_CASES),
    "waiting": (periods.OTHER_RUNS,),
    "idle": (periods.SERIAL, periods.JOB_LIMIT, periods.DEVICES_FULL, periods.NO_ROOM),
    "tail": (periods.TIED, periods.LAST_TESTS, periods.CLOSING),
}


class _Usage:
    """How much of the capacity was in use over time."""

    def __init__(self, outcomes: list[Outcome], weight: Callable[[Outcome], float]) -> None:
        steps = []
        for each in outcomes:
            part = weight(each)
            steps += [(each.ended - each.seconds, part), (each.ended, -part)]
        # From each moment on, the part in use; and the seconds of capacity used until then.
        self._moments, self._levels, self._totals = [0.0], [0.0], [0.0]
        for moment, change in sorted(steps):
            self._totals.append(self._totals[-1] + self._levels[-1] * (moment - self._moments[-1]))
            self._levels.append(self._levels[-1] + change)
            self._moments.append(moment)

    def _until(self, moment: float) -> float:
        last = bisect_right(self._moments, moment, 1) - 1
        return self._totals[last] + self._levels[last] * (moment - self._moments[last])

    def unused(self, began: float, ended: float) -> float:
        if ended <= began:
            return 0
        return max(0, ended - began - self._until(ended) + self._until(began))


def lost_by_cause(
    outcomes: list[Outcome],
    run: list[Period],
    weight: Callable[[Outcome], float],
    longest: Outcome,
    lost: float,
) -> dict[str, float]:
    """Share `lost` seconds among the causes. `weight` gives a test's part of the capacity."""
    usage = _Usage(outcomes, weight)
    began, ended = longest.ended - longest.seconds, longest.ended
    unused: dict[str, float] = defaultdict(float)
    beside_longest: dict[str, float] = defaultdict(float)
    for period in run:
        whole = usage.unused(period.began, period.ended)
        unused[period.cause] += whole
        beside = usage.unused(max(period.began, began), min(period.ended, ended))
        beside_longest[period.cause] += min(beside, whole)
    # Where the longest test sets the bound, some capacity beside it must stay unused.
    if beside := sum(beside_longest.values()):
        unavoidable = min(max(0, sum(unused.values()) - lost) / beside, 1)
        for cause, seconds in beside_longest.items():
            unused[cause] -= unavoidable * seconds
    total = sum(unused.values())  # a little off, since cases are dated when they are reported
    return {cause: lost * seconds / total for cause, seconds in unused.items()} if total else {}
