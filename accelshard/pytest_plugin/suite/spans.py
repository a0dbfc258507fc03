"""In a worker: marking where in the sampler's trace each case begins and ends.

A sample at the very boundary tells what a case left cached from what the next one took, so the
worker asks for one. Its files are opened before a case can mock anything, and forks share them.
"""

from __future__ import annotations

import os
import select
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from typing import Any, NamedTuple

from accelshard.memory.trace import ASKS, TRACE
from accelshard.pytest_plugin.journaling import now

_PATIENCE_MILLISECONDS = 1000


class Span(NamedTuple):
    """Where one case begins and ends in the sampler's trace."""

    start: int = 0
    end: int = 0
    is_sharp: bool = False  # whether a sample was taken since the case before it ended
    fixtures: tuple[tuple[int, int], ...] = ()  # the set-ups of those shared with earlier cases


class Spans:
    def __init__(self, folder: str, worker: str, always_asks: bool) -> None:
        """Open the sampler's files in `folder`, or raise OSError."""
        self._name, self._always_asks = worker, always_asks
        os.mkfifo(f"{folder}/{worker}")
        self._trace = FileIO(f"{folder}/{TRACE}")
        self._asks, self._answers = (
            FileIO(os.open(f"{folder}/{name}", os.O_RDWR | os.O_NONBLOCK), "r+")
            for name in (ASKS, worker)
        )
        self._poll = select.poll()
        self._poll.register(self._answers, select.POLLIN)
        self._pause_ends = 0.0
        self._unanswered_at = self._start = 0
        self._has_sampled = False  # at the last mark
        self._is_sharp = False
        self._setups: dict[Any, tuple[int, int]] = {}  # by the fixture's definition
        self._inherited: dict[Any, tuple[int, int]] = {}  # those that the running case finds built

    def begin(self, fixtures: list[Any]) -> None:
        self._start = self._moment() if self._has_sampled else self.mark()
        self._is_sharp = self._has_sampled
        built = (each for each in fixtures if each.cached_result and each in self._setups)
        self._inherited = {each: self._setups[each] for each in built}

    @contextmanager
    def around_setup(self, fixture: Any) -> Iterator[None]:
        for by_fixture in (self._setups, self._inherited):  # it may have had another parameter
            by_fixture.pop(fixture, None)
        start = self.mark(insists=True)
        yield
        self._setups[fixture] = start, self.mark(insists=True)

    def end(self) -> Span:
        return Span(self._start, self.mark(), self._is_sharp, tuple(self._inherited.values()))

    def mark(self, insists: bool = False) -> int:
        """Give the present moment, after a sample if it `insists` or the sampler can afford one."""
        self._has_sampled = False
        is_wanted = insists or self._always_asks or now() >= self._pause_ends
        # A sampler that has written nothing since it failed to answer is not waited for again.
        if is_wanted and self._moment() > self._unanswered_at:
            with suppress(OSError, ValueError):  # the suite may have closed any descriptor
                self._ask()
        return self._moment()

    def _ask(self) -> None:
        self._answers.read()  # those that came too late
        self._asks.write(f"{self._name}\n".encode())
        if self._poll.poll(_PATIENCE_MILLISECONDS):
            self._pause_ends = now() + float((self._answers.read() or b"0").split()[-1])
            self._has_sampled = True
        else:
            self._unanswered_at = self._moment()

    def _moment(self) -> int:
        with suppress(OSError):
            return self._trace.seek(0, os.SEEK_END)
        return 0
