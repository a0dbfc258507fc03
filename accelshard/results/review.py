"""A run's review: how far it was from the lower bound, and what to change. There is no I/O here.

The bound takes the tests as they ran, each with its time and its share. No order of them could
beat the room on the devices, the limit on tests at once, or the longest test.
"""

from __future__ import annotations

from accelshard.base.errors import counted, duration
from accelshard.base.record import Record
from accelshard.results import changes
from accelshard.results.outcome import Outcome

_MOST_CHANGES = 5
_LEAST_BOUND_FOR_A_RATIO = 1.0  # seconds; below it, a ratio shows only the time to start


class Review(Record):
    KIND = "review"

    seconds: float = 0.0
    bound: float = 0.0
    limit: str = ""  # what sets the bound, in words
    changes: tuple[str, ...] = ()  # the greatest gain first

    def headline(self) -> str:
        took, bound = duration(self.seconds), duration(self.bound)
        if self.bound < _LEAST_BOUND_FOR_A_RATIO:
            return f"took {took}; the lower bound is under a second"
        ratio = f"{self.seconds / self.bound:.2f}"
        return f"took {took}, {ratio} times the lower bound of {bound}, set by {self.limit}"

    def is_sound(self) -> bool:
        return 0 <= self.seconds < 2**33 and 0 <= self.bound < 2**33


def review(outcomes: list[Outcome], seconds: float, devices: int, jobs: int) -> Review:
    """Review a run's outcomes. One with no name counts only for its time."""
    allocations = [changes.decode_allocation(each.allocation) for each in outcomes]
    # A test may have leased devices that its plan did not know of.
    devices = max(devices, 1, *(allocation.devices for allocation in allocations))
    leased = (o.seconds * e.whole_devices for o, e in zip(outcomes, allocations, strict=True))
    by_room = sum(leased) / devices
    by_jobs = sum(each.seconds for each in outcomes) / max(jobs, 1)
    named = [each for each in outcomes if each.test]
    longest = max(named, key=lambda each: each.seconds, default=Outcome())
    bounds = {
        f"the longest test, {longest.test}": longest.seconds,
        f"the room on {counted(devices, 'device')}": by_room,
        f"the limit of {counted(jobs, 'test')} at once": by_jobs,
    }
    limit = max(bounds, key=bounds.__getitem__)
    found = [
        *changes.to_shard(named, floor=max(by_room, by_jobs)),
        *changes.to_size(named, devices, by_room),
    ]
    best = sorted(found, reverse=True)[:_MOST_CHANGES]
    return Review(
        seconds=round(seconds, 3),
        bound=round(bounds[limit], 3),
        limit=limit,
        changes=tuple(change.text for change in best),
    )


def time_covered(spans: list[tuple[float, float]]) -> float:
    """Give the time that any of the spans covers, so that a build between tests does not count."""
    covered = reached = 0.0
    for start, end in sorted(spans):
        covered += max(0, end - max(start, reached))
        reached = max(reached, end)
    return covered
