"""In a worker: marking where in the sampler's trace each case begins and ends.

A look at the very boundary tells what a case left cached from what the next one took. So the
worker asks for one, as often as its part of the sampler's time allows.
"""

from __future__ import annotations

import os
import select
import time
from collections.abc import Generator
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import pytest

from accelshard.memory.trace import ASKS, HAS_LOOKED, now_in

SPAN = "accelshard_span"  # on the report of a case's teardown
_BURST = 50  # asks
_PATIENCE = 0.25


class Span(NamedTuple):
    start: int
    end: int
    is_sharp: bool  # whether the sampler looked just before `start`
    fixtures: list[tuple[int, int]]  # the set-ups of those that it shares with earlier cases


class _Mark(NamedTuple):
    moment: int
    is_sharp: bool


class Spans:
    def __init__(self, folder: str, worker: str, seconds_an_ask: float) -> None:
        self._folder, self._worker, self._seconds_an_ask = folder, worker, seconds_an_ask
        self._paid_off = 0.0  # when the whole burst is available again
        self._unanswered_at = 0
        self._start: _Mark | None = None
        self._setups: dict[Any, tuple[int, int]] = {}  # by fixture, while it lasts
        self._inherited: list[tuple[int, int]] = []
        with suppress(OSError):
            os.mkfifo(f"{folder}/{worker}")

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self._start = self._start or self._mark()
        used = getattr(item, "fixturenames", ())
        self._inherited = [span for each, span in self._setups.items() if each.argname in used]

    @pytest.hookimpl(hookwrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Generator[None, Any, None]:
        before = self._mark() if fixturedef.scope != "function" else None
        yield
        if before and before.is_sharp and (after := self._mark()).is_sharp:
            self._setups[fixturedef] = before.moment, after.moment

    def pytest_fixture_post_finalizer(self, fixturedef: Any) -> None:
        self._setups.pop(fixturedef, None)

    @pytest.hookimpl(tryfirst=True)  # before xdist sends it
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "teardown" and (start := self._start):
            self._start = end = self._mark()
            setattr(report, SPAN, (start.moment, end.moment, start.is_sharp, self._inherited))

    def _mark(self) -> _Mark:
        moment, now = now_in(self._folder), time.monotonic()
        paid_off = max(self._paid_off, now) + self._seconds_an_ask
        # A sampler that has written nothing since it failed to answer is not waited for again.
        if paid_off - now > _BURST * self._seconds_an_ask or moment <= self._unanswered_at:
            return _Mark(moment, False)
        self._paid_off = paid_off
        if not (answer := self._ask()):
            self._unanswered_at = now_in(self._folder)
        return _Mark(now_in(self._folder), answer == HAS_LOOKED)

    def _ask(self) -> bytes:
        with suppress(OSError), ExitStack() as stack:
            answers = os.open(f"{self._folder}/{self._worker}", os.O_RDWR | os.O_NONBLOCK)
            stack.callback(os.close, answers)
            asks = os.open(f"{self._folder}/{ASKS}", os.O_WRONLY | os.O_NONBLOCK)
            stack.callback(os.close, asks)
            os.write(asks, f"{self._worker}\n".encode())
            arrival = select.poll()
            arrival.register(answers, select.POLLIN)
            arrival.poll(_PATIENCE * 1000)
            return os.read(answers, 1)
        return b""
