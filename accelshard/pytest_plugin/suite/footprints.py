"""What each case used of its worker's memory, and what the summary says of that."""

from __future__ import annotations

import os
from collections import defaultdict
from contextlib import ExitStack
from itertools import accumulate
from typing import Any, NamedTuple

from accelshard.base.errors import counted, printable
from accelshard.memory import advice
from accelshard.memory.exhaustion import Shortage
from accelshard.memory.judgement import Judgement, judge
from accelshard.memory.sampling import sampling
from accelshard.memory.trace import MAIN, Neighbour, Series, Trace, Usage
from accelshard.needs import Need
from accelshard.pool.held import HeldLease
from accelshard.pytest_plugin.suite.run import Run
from accelshard.pytest_plugin.suite.spans import Span


class Footprint(NamedTuple):
    """One case's memory in bytes, on any one device. All are 0 if no sample was taken meanwhile."""

    case: str
    span: Span
    peak: int = 0
    cached: int = 0  # by earlier cases, on top of that
    left: int = 0  # cached for those after it
    is_measured: bool = False
    is_first: bool = False  # in its worker

    @property
    def may_have_met_leftovers(self) -> bool:
        return bool(self.cached) or not (self.is_measured or self.is_first)


def _own_peak(series: Series, span: Span, first_start: int) -> int:
    """Give a case's peak, less what earlier cases left cached.

    What a worker held before its first case, and in a case's fixtures, is no cache.
    """
    in_use = series.at(first_start)
    in_use += sum(max(0, series.at(end) - series.at(start)) for start, end in span.fixtures)
    levels = series.between(span.start, span.end)
    # The case may empty the cache, so the cache is at most the lowest level so far.
    caches = (max(0, lowest - in_use) for lowest in accumulate(levels, min))
    return max(level - cache for level, cache in zip(levels, caches, strict=True))


class Footprints:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._stack = ExitStack()
        self._folder: str | None = None
        self._trace = Trace("")
        self._by_lease: dict[str, list[Footprint]] = defaultdict(list)
        self._lines: dict[str, list[str]] = defaultdict(list)  # by case
        self._sizes: dict[str, str] = {}
        self._victims: list[tuple[Footprint, HeldLease, Shortage]] = []
        self._unchecked = 0

    def start_sampler(self) -> str:
        """Start the run's one sampler, unless it is running, and give its folder."""
        if self._folder is None:
            run, folder = self._run, self._run.folder / "memory"
            devices = [device for device in run.groups.devices if device.usable]
            sampler = sampling(devices, run.pool.settings, folder, main=os.getpid())
            self._folder = self._stack.enter_context(sampler)
            self._trace = Trace(self._folder)
        return self._folder

    def close(self) -> None:
        if self._victims:
            last_victim, *_ = self._victims[-1]
            self._trace.await_sample_after(last_victim.span.start)
        self._stack.close()

    def of_worker(self, lease: HeldLease | None) -> int:
        trace, name = self._trace, lease.own.name if lease else ""
        trace.catch_up()
        return trace.peak(name) if trace.has_measured(name, trace.came(name)) else 0

    def holds_more_than(self, shares: dict[str, int], lease: HeldLease) -> bool:
        self._trace.catch_up()
        held = [series.at(self._trace.end) for series in self._trace.series_of(lease.own.name)]
        return 0 < advice.share_bytes(shares, lease.devices) < max(held, default=0)

    def measure(self, case: str, lease: HeldLease, span: Span) -> Footprint:
        trace, name = self._trace, lease.own.name
        if span.end > trace.end:
            trace.catch_up()
        earlier = self._by_lease[name]
        span = span if earlier else span._replace(is_sharp=True)  # no other case can be meant
        found = Footprint(case, span, is_first=not earlier)
        first_start = earlier[0].span.start if earlier else span.start
        was_seen = trace.sample_after(span.start) <= span.end and name not in trace.unknown
        if was_seen and (each := trace.series_of(name)):
            peak = max(_own_peak(series, span, first_start) for series in each)
            held = max(max(series.between(span.start, span.end)) for series in each)
            left = max(series.at(span.end) - series.at(span.start) for series in each)
            is_measured = bool(held) and trace.has_watched_since(span.start)
            found = found._replace(
                peak=peak, cached=held - peak, left=left, is_measured=is_measured
            )
        earlier.append(found)
        return found

    def usage(self, found: Footprint, lease: HeldLease, moment: int) -> Usage:
        """Give how full the devices were at a failure, or one sample earlier if that is more."""
        start, end = found.span.start, moment or found.span.end
        return self._trace.usage(lease.devices, start, end, samples=2, own=found.peak)

    def judge(
        self, found: Footprint, lease: HeldLease, strict_need: Need | None, is_retry: bool
    ) -> Judgement:
        # A case is not failed for what the one before it may have taken.
        is_sharp = found.span.is_sharp
        peak = found.peak if is_sharp or not strict_need else 0
        limit = strict_need.stated_bytes(lease.devices) if strict_need else 0
        may_hide_in_cache = peak <= limit < peak + found.cached
        is_sure = found.is_measured and is_sharp and not may_hide_in_cache
        judgement = judge(peak, is_sure, lease, strict_need, is_retry)
        if note := judgement.note:
            doubt = "" if is_sharp else " (unless a case just before it took that)"
            self._sizes[found.case] = note + doubt
        self._unchecked += judgement.is_unchecked
        return judgement

    def note_victim(self, found: Footprint, lease: HeldLease, shortage: Shortage) -> None:
        """Note a case that ran out of memory. Its neighbours are named when the run ends."""
        self._victims.append((found, lease, shortage))

    def note(self, case: str, text: str) -> None:
        self._lines[case].append(text)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        lines = [f"{case} {note}" for case, note in self._sizes.items()]
        for victim, lease, shortage in self._victims:
            notes = [self._blame(victim, lease, shortage), *self._lines.pop(victim.case, ())]
            lines += [f"{victim.case} {note}" for note in notes]
        if held := self._trace.peak(MAIN):
            lines.append(
                f"pytest's main process held {advice.size(held)}, outside any lease; let conftests "
                "use a device only in workers, which have `config.workerinput`"
            )
        if self._unchecked:
            unchecked = counted(self._unchecked, "case")
            lines.append(f"warning: --strict-memory has no peak for {unchecked}")
        if lines:
            terminalreporter.section("device memory")
        for line in lines:
            terminalreporter.write_line(f"accelshard: {printable(line)}")

    def _blame(self, victim: Footprint, lease: HeldLease, shortage: Shortage) -> str:
        devices = [device.id for device in lease.devices]
        # Its failure had its own sample, and the next might show the worker that replaced it.
        start, end = victim.span.start, max(victim.span.start, victim.span.end - 1)
        found = self._trace.neighbours(lease.own.name, devices, start, end)
        neighbours = [self._by_its_case(neighbour, victim.span) for neighbour in found]
        where = advice.beside(neighbours, lease.devices, lease.own.entry.user)
        text = advice.ran_out(shortage, where)
        if victim.cached:
            text += f"; its own worker kept {advice.size(victim.cached)} from earlier cases"
        return text

    def _by_its_case(self, neighbour: Neighbour, during: Span) -> Neighbour:
        """Name a neighbouring worker by the case that accounts for most of its memory."""
        suspects = []
        for each in self._by_lease.get(neighbour.holder.lease, ()):
            if each.span.start <= during.end and each.span.end >= during.start:
                suspects.append((each.peak, each.case))
            elif each.span.end < during.start and each.left > 0:
                suspects.append((each.left, f"the worker that had run {each.case}"))
        if not suspects:
            return neighbour
        return neighbour.replace(holder=neighbour.holder.replace(label=max(suspects)[1]))
