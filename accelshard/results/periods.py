"""A run's time, cut into periods by what kept more tests from running. There is no I/O here."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

from accelshard.base.record import Record
from accelshard.needs import WHOLE
from accelshard.results.changes import decode_allocation
from accelshard.results.outcome import Outcome

# The causes.
STARTING = "starting"  # a worker is starting or is not worth its start, or no test is ready
OTHER_RUNS = "other-runs"  # they hold the devices that a test waits for
SERIAL = "serial"  # the tests that are left run one at a time
JOB_LIMIT = "job-limit"
DEVICES_FULL = "devices-full"
NO_ROOM = "no-room"  # the devices have room, but too little for any test that waits
TIED = "tied"  # the cases that are left must stay with their workers
LAST_TESTS = "last-tests"  # every test has started
CLOSING = "closing"  # every test has ended

# Bazel's first tests wait for each other, but only while more keep arriving.
_LONGEST_LINE_UP = 2.0
_LONGEST_HAND_OVER = 0.02  # from one lease's end to the next one's start; nothing would cut it


class Capacity(Record):
    """What a run had to work with."""

    KIND = "capacity"

    devices: int = 0  # that its tests could have got
    jobs: int = 0
    start_seconds: float = 0.0  # of a pytest worker, without its collecting
    collect_seconds: float = 0.0  # of the whole suite


class Period(Record):
    KIND = "period"

    cause: str = STARTING
    began: float = 0.0  # on the clock by which outcomes are timed
    ended: float = 0.0


class Neighbour(NamedTuple):
    """A lease of another run, on devices that this one could have used."""

    began: float
    ended: float
    whole_devices: float


def neighbour(began: float, ended: float, shares: dict[str, int], ours: set[str]) -> Neighbour:
    return Neighbour(began, ended, sum(shares[device] for device in shares.keys() & ours) / WHOLE)


def _extend(periods: list[Period], cause: str, began: float, ended: float) -> None:
    if periods and (periods[-1].cause, periods[-1].ended) == (cause, began):
        began = periods.pop().began
    periods.append(Period(cause=cause, began=began, ended=ended))


class PeriodLog:
    """The periods of a run that knows its causes as it goes."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._periods: list[Period] = []
        self._clock, self._cause, self._since = clock, STARTING, clock()

    def note(self, cause: str) -> None:
        if cause != self._cause:
            now = self._clock()
            _extend(self._periods, self._cause, self._since, now)
            self._cause, self._since = cause, now

    def close(self) -> list[Period]:
        self.note("")
        return self._periods


def periods_of(
    outcomes: list[Outcome],
    neighbours: Iterable[Neighbour],
    capacity: Capacity,
    serial: Container[str] = (),
    starts: Iterable[tuple[float, float]] = (),
) -> list[Period]:
    """Work out the periods of tests that had a lease each, for the time in which any ran or waited.

    `serial` has the tests that Bazel runs one at a time, and `starts` the spans in which a
    pytest had its lease and had yet to run a case.
    """
    steps = [step for each in outcomes for step in _steps(each, each.test in serial)]
    for began, ended, whole_devices in neighbours:
        steps += [(began, "theirs", whole_devices), (ended, "theirs", -whole_devices)]
    for began, ended in starts:
        steps += [(began, "starting", 1), (ended, "starting", -1)]
    steps.sort()
    periods: list[Period] = []
    now: dict[str, float] = defaultdict(float, unstarted=len(outcomes))
    for (began, counter, change), (ended, _, _) in pairwise(steps):
        now[counter] = round(now[counter] + change, 6)  # or shares would never add up to 0 again
        cause = _cause(now, ended - began, capacity)
        is_hand_over = cause == STARTING and ended - began < _LONGEST_HAND_OVER
        if ended > began and (now["running"] or (now["waiting"] and not is_hand_over)):
            _extend(periods, cause, began, ended)
    return periods


def _steps(outcome: Outcome, is_serial: bool) -> Iterator[tuple[float, str, float]]:
    """Give the moments at which a test changes each counter, and by how much."""
    started, room = outcome.ended - outcome.seconds, decode_allocation(outcome.allocation)
    yield started - outcome.waited, "waiting", 1
    yield started, "waiting", -1
    yield started, "unstarted", -1
    for counter, change in ("running", 1), ("ours", room.whole_devices), ("serial", is_serial):
        yield started, counter, change
        yield outcome.ended, counter, -change


def _cause(now: dict[str, float], seconds: float, capacity: Capacity) -> str:
    if now["starting"]:
        return STARTING
    if not now["unstarted"]:
        return LAST_TESTS
    if not now["running"]:
        # History lacks a neighbour whose wrapper was killed, or that shares a lease with the run.
        return OTHER_RUNS if now["theirs"] or seconds > _LONGEST_LINE_UP else STARTING
    has_most_of_the_rest = 2 * now["theirs"] >= capacity.devices - now["ours"]
    if now["waiting"] and now["theirs"] and has_most_of_the_rest:
        return OTHER_RUNS
    if now["running"] >= capacity.jobs:
        return JOB_LIMIT
    if now["waiting"]:
        return NO_ROOM
    return SERIAL if now["serial"] else STARTING
