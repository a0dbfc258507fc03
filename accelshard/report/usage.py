"""Where device time went: the figures of a report."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

from accelshard.base.errors import TESTS_FAILED, counted, outcome
from accelshard.needs import WHOLE
from accelshard.report.past import History
from accelshard.results.history import PastCase, PastCases, PastLease

TOP = 10
_Row = TypeVar("_Row")


@dataclass
class Use:
    """One device's use over the report's window."""

    id: str
    name: str
    runs: int = 0  # leases
    failures: int = 0
    busy_seconds: float = 0  # with any lease
    leased_seconds: float = 0  # each weighted by its share


@dataclass(frozen=True)
class Interval:
    """Time under a lease: all of it, or that of one pytest case."""

    lease: PastLease
    test: str
    started: float
    ended: float
    result: str
    has_failed: bool
    peak: int
    is_case: bool = False
    cases: tuple[Interval, ...] = ()  # the notable ones
    is_idle: bool = False  # a pytest that ran no case
    case_seconds: float = 0.0

    @property
    def seconds(self) -> float:
        return self.ended - self.started

    @property
    def leased_bytes(self) -> int:
        return self.lease.leased_bytes

    @property
    def is_a_test(self) -> bool:
        """Whether it counts as a test. A pytest does only if it failed and no case of it did."""
        fails_alone = self.has_failed and not any(case.has_failed for case in self.cases)
        return fails_alone or not (self.cases or self.is_idle)

    @property
    def name(self) -> str:
        return self.test if self.test == self.lease.label else f"{self.test} ({self.lease.label})"


def _of_case(lease: PastLease, case: PastCase) -> Interval:
    # A suite that freezes its clock may date a case outside its lease.
    ended = min(max(case.ended, lease.started), lease.ended)
    started = max(ended - case.seconds, lease.started)
    has_failed = case.result == "failed"
    return Interval(
        lease, case.test, started, ended, case.result, has_failed, case.peak, is_case=True
    )


def _of_lease(lease: PastLease, case_records: list[PastCases]) -> Interval:
    whole = Interval(
        lease=lease,
        test=lease.label,
        started=lease.started,
        ended=lease.ended,
        result=outcome(lease.status),
        has_failed=bool(lease.status),
        peak=lease.peak or 0,
    )
    # The first of xdist's workers shares a lease with pytest itself, which exits for them all.
    if (
        lease.status == TESTS_FAILED
        and case_records
        and all(r.failed_elsewhere for r in case_records)
    ):
        whole = replace(whole, result="passed; another worker failed", has_failed=False)
    cases = [_of_case(lease, case) for case_record in case_records for case in case_record.cases()]
    count = sum(case_record.count for case_record in case_records)
    if not cases:
        return replace(whole, is_idle=bool(case_records) and not count)
    test = max(cases, key=lambda case: (case.has_failed, case.seconds)).test
    return replace(
        whole,
        test=f"{test} and {counted(count - 1, 'other case')}" if count > 1 else test,
        cases=tuple(sorted(cases, key=lambda case: case.started)),
        case_seconds=sum(case_record.seconds for case_record in case_records),
    )


def _natural(text: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(9), text)


def top(rows: list[_Row], measure: Callable[[_Row], float]) -> list[_Row]:
    return sorted(filter(measure, rows), key=measure, reverse=True)[:TOP]


class Summary:
    def __init__(self, past: History, since: float) -> None:
        self.past = past
        self.leases = [
            _of_lease(each, past.case_records.get(each.name, [])) for each in past.leases
        ]
        self.tests = [
            test for lease in self.leases for test in (*lease.cases, lease) if test.is_a_test
        ]
        events = past.events
        self.start = max(since, events[0].started) if events else 0
        self.end = max((event.ended for event in events), default=0)
        self.span = max(self.end - self.start, 1e-3)
        self.waited = sum(lease.waited for lease in past.leases)
        self.waited += sum(wait.ended - wait.started for wait in past.waits)
        self.failures = sum(lease.has_failed for lease in self.leases)
        self.uses = self._uses()
        self.longest_waiting = top(self.leases, _noticeable_wait)
        self.leaking = top(self.leases, lambda each: each.lease.leaks)

    def _uses(self) -> list[Use]:
        uses: dict[str, Use] = {}
        busy_until: dict[str, float] = {}
        for each in self.leases:
            lease, started = each.lease, max(each.started, self.start)
            for (device, share), title in zip(lease.shares.items(), lease.titles, strict=True):
                name = f"{title} (simulated)" if lease.simulated else title
                use = uses.setdefault(device, Use(device, name))
                use.runs += 1
                use.failures += each.has_failed
                use.leased_seconds += (lease.ended - started) * share / WHOLE
                use.busy_seconds += max(0, lease.ended - max(started, busy_until.get(device, 0)))
                busy_until[device] = max(lease.ended, busy_until.get(device, 0))
        return sorted(uses.values(), key=lambda use: _natural(use.name))


def _noticeable_wait(each: Interval) -> float:
    return each.lease.waited if each.lease.waited >= 0.1 else 0
