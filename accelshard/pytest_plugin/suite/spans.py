"""In a worker: marking where in the sampler's trace each case begins and ends.

A look at the very boundary tells what a case left cached from what the next one took. So the
worker asks for one, as often as its part of the sampler's time allows.
"""

from __future__ import annotations

import os
import select
from collections.abc import Generator
from contextlib import ExitStack, suppress
from time import monotonic
from typing import Any, NamedTuple

import pytest

from accelshard.memory.token_bucket import TokenBucket
from accelshard.memory.trace import ASKS, HAS_LOOKED, now_in

SPAN = "accelshard_span"  # on the report of a case's teardown
_BURST = 50  # asks
_PATIENCE = 0.25
_TIME_FOR_WAITING, _BURST_OF_WAITING = 0.02, 2.0  # a part of the time; seconds


class Span(NamedTuple):
    start: int
    end: int
    is_sharp: bool  # whether the sampler looked just before `start`
    fixtures: list[tuple[int, int]]  # the set-ups of those that it shares with earlier cases


class _Mark(NamedTuple):
    moment: int
    is_sharp: bool


class Spans:
    def __init__(self, folder: str, worker: str, asks_a_second: float) -> None:
        self._folder, self._worker = folder, worker
        # Apart, so that a run of quick cases leaves some for the next shared fixture.
        self._for_cases = TokenBucket(asks_a_second, _BURST)
        self._for_fixtures = TokenBucket(asks_a_second, _BURST)
        self._for_waiting = TokenBucket(_TIME_FOR_WAITING, _BURST_OF_WAITING)
        self._last_wait = 0.0
        self._moment = self._unanswered_at = 0
        self._start: _Mark | None = None
        self._setups: dict[Any, tuple[int, int]] = {}  # by fixture, while it lasts
        self._inherited: list[tuple[int, int]] = []
        with suppress(OSError):
            os.mkfifo(f"{folder}/{worker}")

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self._start = self._start or self._mark(self._for_cases)
        used = getattr(item, "fixturenames", ())
        self._inherited = [span for each, span in self._setups.items() if each.argname in used]

    @pytest.hookimpl(hookwrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Generator[None, Any, None]:
        before = self._mark(self._for_fixtures) if fixturedef.scope != "function" else None
        yield
        if before and before.is_sharp:
            self._setups[fixturedef] = before.moment, self._mark(self._for_fixtures).moment

    def pytest_fixture_post_finalizer(self, fixturedef: Any) -> None:
        self._setups.pop(fixturedef, None)

    @pytest.hookimpl(tryfirst=True)  # before xdist sends it
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "teardown" and (start := self._start):
            self._start = end = self._mark(self._for_cases)
            setattr(report, SPAN, (start.moment, end.moment, start.is_sharp, self._inherited))

    def _mark(self, budget: TokenBucket) -> _Mark:
        answer = b""
        with suppress(Exception):  # the suite may have mocked anything
            self._note_moment()
            # A sampler that has written nothing since it failed to answer is not waited for again.
            is_alive = self._moment > self._unanswered_at
            if is_alive and budget.spend(1) and self._for_waiting.spend(self._last_wait):
                asked_at = monotonic()
                answer = self._ask()
                self._last_wait = max(0, min(monotonic() - asked_at, _PATIENCE))
                self._note_moment()
                self._unanswered_at = 0 if answer else self._moment
        return _Mark(self._moment, answer == HAS_LOOKED)

    def _note_moment(self) -> None:
        self._moment = max(self._moment, int(now_in(self._folder)))

    def _ask(self) -> bytes:
        with suppress(OSError), ExitStack() as stack:
            answers = os.open(f"{self._folder}/{self._worker}", os.O_RDWR | os.O_NONBLOCK)
            stack.callback(os.close, answers)
            asks = os.open(f"{self._folder}/{ASKS}", os.O_WRONLY | os.O_NONBLOCK)
            stack.callback(os.close, asks)
            os.write(asks, f"{self._worker}\n".encode())
            select.select([answers], [], [], _PATIENCE)
            return os.read(answers, 1)
        return b""
