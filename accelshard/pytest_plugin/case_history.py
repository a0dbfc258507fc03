"""Which cases ran under which lease, so that a report can name them."""

from __future__ import annotations

import heapq
import time
from collections import defaultdict
from typing import NamedTuple

import pytest

from accelshard.base.statedir import StateDir
from accelshard.results import history

# Of one lease's cases, history keeps only so many.
_LONGEST, _FAILED, _LARGEST = 50, 50, 10
_LONGEST_NAME = 300
_MOST_SECONDS = 10**6  # a case that freezes the clock may seem to take years
# Taken before any suite is imported, since one may mock the clocks or travel in time.
_clock = time.clock_gettime
_WALL_CLOCKS_LEAD = time.time() - _clock(time.CLOCK_MONOTONIC)


def _now() -> float:
    return _clock(time.CLOCK_MONOTONIC) + _WALL_CLOCKS_LEAD


class _Case(NamedTuple):
    test: str
    ended: float
    seconds: float
    result: str
    peak: int


def result_of(reports: list[pytest.TestReport]) -> str:
    if any(report.failed for report in reports):
        return "failed"
    return "skipped" if any(report.skipped for report in reports) else "passed"


def believable(seconds: float) -> float:
    return seconds if 0 <= seconds < _MOST_SECONDS else 0


class CaseHistory:
    """One lease's."""

    def __init__(self) -> None:
        self._cases: list[_Case] = []

    def add(self, test: str, seconds: float, result: str, peak: int = 0) -> None:
        """As the case ends."""
        self._cases.append(_Case(test, _now(), seconds, result, peak))

    @property
    def failures(self) -> list[_Case]:
        return [case for case in self._cases if case.result == "failed"]

    def case_record(self, lease: str) -> history.PastCases:
        measured = [case for case in self._cases if case.peak]
        notable = dict.fromkeys(
            self.failures[:_FAILED]
            + heapq.nlargest(_LONGEST, self._cases, key=lambda case: case.seconds)
            + heapq.nlargest(_LARGEST, measured, key=lambda case: case.peak)
        )
        return history.PastCases(
            lease=lease,
            count=len(self._cases),
            seconds=round(sum(case.seconds for case in self._cases), 3),
            notable=tuple(map(_encode, notable)),
        )


def _encode(case: _Case) -> str:
    return history.PastCase(
        test=case.test[:_LONGEST_NAME],
        ended=round(case.ended, 3),
        seconds=round(case.seconds, 3),
        result=case.result,
        peak=case.peak,
    ).encode()


class CaseHistories:
    """Those of a pytest under `exec`, whose first lease gets the whole session's exit status."""

    def __init__(self, first_lease: str) -> None:
        self._first_lease = first_lease
        self._books: dict[str, CaseHistory] = defaultdict(CaseHistory)
        self._running: dict[tuple[str, str], list[pytest.TestReport]] = defaultdict(list)

    def note(self, lease: str, report: pytest.TestReport) -> None:
        self._running[lease, report.nodeid].append(report)
        if report.when not in ("setup", "call"):  # a teardown, or xdist's word of a crash
            reports = self._running.pop((lease, report.nodeid))
            # A call's report comes after those of its subtests, and includes their time.
            phases = {each.when: believable(each.duration) for each in reports}
            self._books[lease].add(report.nodeid, sum(phases.values()), result_of(reports))

    def write(self, state: StateDir, with_names: bool) -> None:
        has_failed_here = bool(self._books[self._first_lease].failures)
        failed_elsewhere = not has_failed_here and any(b.failures for b in self._books.values())
        for lease, book in self._books.items():
            case_record = (
                book.case_record(lease)
                if with_names
                else book.case_record(lease).replace(notable=())
            )
            if lease == self._first_lease and failed_elsewhere:
                case_record = case_record.replace(failed_elsewhere=True)
            if with_names or case_record.failed_elsewhere:
                history.append(state, case_record)
