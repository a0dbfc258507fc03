"""A run's review: how far it was from the lower bound, why, and what to change. No I/O.

The bound takes the tests as they ran, each with its time and its share. No order of them could
beat the room on the devices, the limit on tests at once, or the longest test.
"""

from __future__ import annotations

from collections.abc import Callable

from accelshard.base.errors import counted, duration
from accelshard.base.record import Record
from accelshard.results import changes
from accelshard.results.changes import LEAST_SECONDS, Overhead, decode_allocation
from accelshard.results.journal import EXEC
from accelshard.results.lost_time import BETWEEN_CASES, PARTS, lost_by_cause
from accelshard.results.outcome import Outcome
from accelshard.results.periods import DEVICES_FULL, JOB_LIMIT, Capacity, Period
from accelshard.results.remedies import remedy_for

_MOST_CHANGES = 5
_LEAST_BOUND_FOR_A_RATIO = 1.0  # seconds; below it, a ratio shows only the time to start
PART_NAMES = {
    "starting": "starting and collecting",
    "waiting": "waiting for other runs",
    "idle": "devices left idle",
    "tail": "the tail",
}


class Review(Record):
    KIND = "review"

    seconds: float = 0.0
    bound: float = 0.0
    limit: str = ""  # what sets the bound, in words
    changes: tuple[str, ...] = ()  # the greatest gain first
    # The parts of the time beyond the bound, in seconds. Release 0.2.0 stored none.
    starting: float = 0.0
    waiting: float = 0.0
    idle: float = 0.0
    tail: float = 0.0
    remedy: str = ""  # for the largest part, unless too little was lost to matter

    @property
    def lost(self) -> dict[str, float]:
        return {part: getattr(self, part) for part in PARTS}

    def headline(self) -> str:
        took, bound = duration(self.seconds), duration(self.bound)
        if self.bound < _LEAST_BOUND_FOR_A_RATIO:
            return f"took {took}; the lower bound is under a second"
        ratio = f"{self.seconds / self.bound:.2f}"
        return f"took {took}, {ratio} times the lower bound of {bound}, set by {self.limit}"

    def losses(self) -> list[str]:
        """Say where the time went, and what would cut the largest part."""
        if not self.remedy:
            return []
        ranked = sorted(self.lost.items(), key=lambda item: -item[1])
        parts = [f"{duration(s)} to {PART_NAMES[part]}" for part, s in ranked if round(s, 1)]
        return [
            f"{duration(sum(self.lost.values()))} was lost: {', '.join(parts)}",
            f"the largest part is {PART_NAMES[ranked[0][0]]}: {self.remedy}",
        ]

    def is_sound(self) -> bool:
        return all(0 <= each < 2**33 for each in (self.seconds, self.bound, *self.lost.values()))


def review(
    outcomes: list[Outcome],
    periods: list[Period],
    capacity: Capacity,
    writer: str = EXEC,
    overhead_of: Callable[[Outcome], Overhead | None] = lambda _: None,
) -> Review:
    """Review a run's outcomes. One with no name counts only for its time.

    `writer` is the front end, as a journal names it. `overhead_of` gives what is known of a test
    that might be sharded.
    """
    # A test may have leased devices that its plan did not know of.
    devices = max(capacity.devices, 1, *(decode_allocation(o.allocation).devices for o in outcomes))
    jobs = max(capacity.jobs, 1)

    def of_room(outcome: Outcome) -> float:
        return decode_allocation(outcome.allocation).whole_devices / devices

    by_room = sum(each.seconds * of_room(each) for each in outcomes)
    by_jobs = sum(each.seconds for each in outcomes) / jobs
    weight = of_room if by_room >= by_jobs else lambda _: 1 / jobs
    named = [each for each in outcomes if each.test]
    longest = max(named, key=lambda each: each.seconds, default=Outcome())
    bounds = {
        f"the longest test, {longest.test}": longest.seconds,
        f"the room on {counted(devices, 'device')}": by_room,
        f"the limit of {counted(jobs, 'test')} at once": by_jobs,
    }
    limit = max(bounds, key=bounds.__getitem__)
    found = [
        *changes.to_shard(named, max(by_room, by_jobs), weight, overhead_of),
        *changes.to_size(named, devices, by_room),
    ]

    seconds = sum(period.ended - period.began for period in periods)
    lost = max(0, seconds - bounds[limit])
    causes = lost_by_cause(outcomes, periods, weight, longest, lost)
    # Reaching the limit that the bound allows for loses nothing, but for the gaps between cases.
    causes[BETWEEN_CASES] = causes.pop(DEVICES_FULL if by_room >= by_jobs else JOB_LIMIT, 0)
    parts = {part: sum(causes.get(cause, 0) for cause in its) for part, its in PARTS.items()}
    worst = max(PARTS[max(parts, key=parts.__getitem__)], key=lambda cause: causes.get(cause, 0))
    return Review(
        seconds=round(seconds, 3),
        bound=round(bounds[limit], 3),
        limit=limit,
        changes=tuple(change.text for change in sorted(found, reverse=True)[:_MOST_CHANGES]),
        remedy=remedy_for(worst, writer, capacity, outcomes) if lost >= LEAST_SECONDS else "",
    ).replace(**{part: round(each, 3) for part, each in parts.items()})
