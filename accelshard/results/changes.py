"""The tests to shard, resize or declare."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

from accelshard.base.errors import duration
from accelshard.memory.advice import bytes_to_state, size, to_write
from accelshard.needs import WHOLE
from accelshard.results.outcome import PASSED, SKIPPED, Allocation, Outcome

LEAST_SECONDS = 3.0  # less than this, lost or to be saved, is not worth a reader's time
_WORTHWHILE = 0.05  # of the bound
_MOST_PIECES = 8
_LEAST_START = 1.0  # seconds, for a test whose start was not measured
_BAZELS_MOST_SHARDS = 50
decode_allocation = cache(Allocation.decode)  # thousands of tests have a few between them


class Change(NamedTuple):
    gain: float  # seconds of all the devices' time
    text: str


class Overhead(NamedTuple):
    """The part of a test's time that sharding does not divide, in seconds."""

    start: float  # which each shard takes again
    longest_case: float = 0.0


def _is_target(test: str) -> bool:
    return test.startswith(("//", "@"))


def _is_case(test: str) -> bool:
    return "::" in test and not _is_target(test)


def to_shard(
    outcomes: list[Outcome],
    floor: float,
    weight: Callable[[Outcome], float],
    overhead_of: Callable[[Outcome], Overhead | None],
) -> Iterator[Change]:
    """Suggest sharding the tests that outlast `floor`, the bound if all could be cut for free.

    `weight` gives the part of the run's capacity that a test takes up.
    """
    too_long = [each for each in outcomes if each.seconds >= floor + LEAST_SECONDS]
    slowest_shards = {each.test: each for each in sorted(too_long, key=lambda each: each.seconds)}
    for test, outcome in slowest_shards.items():
        if outcome.has_failed or not (_is_target(test) or _is_case(test)):  # it may have hung
            continue
        overhead = overhead_of(outcome) or _guessed_overhead(outcome, outcomes)
        pieces, saved = _best_cut(outcome, overhead, floor, weight(outcome))
        if saved < max(LEAST_SECONDS, _WORTHWHILE * outcome.seconds):
            continue
        shards = outcome.shard_count
        subject = "its slowest shard" if shards > 1 else "it"
        ran = f"{test}: {subject} ran for {duration(outcome.seconds)}"
        saving = f"would save up to {duration(saved)}, if each"
        start = f"takes {duration(overhead.start)} to start"
        if _is_target(test):
            text = f"shard {ran}; shard_count = {pieces * shards} {saving} shard {start}"
        else:
            text = f"split {ran}; making it {pieces} cases {saving} worker {start}"
        yield Change(saved, text)


def _guessed_overhead(outcome: Outcome, outcomes: list[Outcome]) -> Overhead:
    """A suite's quickest test does little but start, unless it is not much quicker than this."""
    quickest = min((each.seconds for each in outcomes if each.result == PASSED), default=0)
    return Overhead(max(_LEAST_START, min(quickest, outcome.seconds / 4)))


def _best_cut(
    outcome: Outcome, overhead: Overhead, floor: float, weight: float
) -> tuple[int, float]:
    """Give the fewest pieces that save nearly all that can be saved, and the seconds that is."""
    start = overhead.start
    # A target's time includes its start. A case's worker has started before the case does.
    work = outcome.seconds - start * _is_target(outcome.test)
    most = min(_MOST_PIECES, _BAZELS_MOST_SHARDS // outcome.shard_count)
    saved = {1: 0.0}
    for pieces in range(2, most + 1):
        more_starts = (pieces - 1) * outcome.shard_count * start * weight
        slowest = start + max(work / pieces, overhead.longest_case)
        saved[pieces] = outcome.seconds - max(slowest, floor + more_starts)
    enough = (1 - _WORTHWHILE) * max(saved.values())
    return next(cut for cut in saved.items() if cut[1] >= enough)


def to_size(outcomes: list[Outcome], devices: int, by_room: float) -> Iterator[Change]:
    """Suggest memory sizes: one for all of a test's shards or parameters, which share a setting."""
    groups = defaultdict(list)
    for each in outcomes:
        if decode_allocation(each.allocation).device_bytes and each.result != SKIPPED:
            name = each.test.partition("[")[0] if _is_case(each.test) else each.test
            groups[name].append(each)
    for test, group in groups.items():
        allocations = [decode_allocation(each.allocation) for each in group]
        least = min(allocations, key=lambda allocation: allocation.asked_bytes)
        if any(map(_overran, group)):
            peak = max(each.peak for each in group)
            yield Change(_size_error(group, peak) / devices, _too_small(test, least, peak))
        elif all(allocation.is_sized for allocation in allocations) and (
            peak := _surest_peak(group)
        ):
            freed = _size_error(group, bytes_to_state(peak)) / devices
            is_oversized = max(2 * peak, bytes_to_state(peak)) < least.asked_bytes
            if is_oversized and freed > _WORTHWHILE * by_room:
                yield Change(freed, _too_large(test, least, peak, part_freed=freed / by_room))


def _overran(outcome: Outcome) -> bool:
    allocation = decode_allocation(outcome.allocation)
    return allocation.asked < WHOLE and outcome.peak > allocation.asked_bytes


def _size_error(group: list[Outcome], amount: int) -> float:
    """Give how far what they asked for is from `amount` bytes, in seconds of one whole device."""
    seconds = 0.0
    for each in group:
        allocation = decode_allocation(each.allocation)
        part_of_a_device = abs(allocation.asked_bytes - amount) / allocation.device_bytes
        seconds += each.seconds * allocation.devices * part_of_a_device
    return seconds


def _surest_peak(group: list[Outcome]) -> int:
    """Give the group's peak, or 0 if one failed or was not fully measured, and so may need more."""
    if any(each.has_failed or not each.is_measured for each in group):
        return 0
    return max(each.peak + each.cached for each in group)


def _too_small(test: str, allocation: Allocation, peak: int) -> str:
    asked, fix = size(allocation.asked_bytes), to_write(peak, allocation.device_bytes)
    if allocation.is_sized:
        return f"resize {test}: it asks for {asked} but used {size(peak)}; {fix}"
    return f"declare {test}: it states no size, and used {size(peak)} on a slot of {asked}; {fix}"


def _too_large(test: str, allocation: Allocation, peak: int, part_freed: float) -> str:
    fix = to_write(peak, allocation.device_bytes)
    if allocation.asked == WHOLE:
        fix = f"if it can share a device, {fix} and no `exclusive`,"
    return (
        f"resize {test}: it asks for {size(allocation.asked_bytes)} but used {size(peak)}; "
        f"{fix} to free {part_freed:.0%} of the run's device time"
    )
