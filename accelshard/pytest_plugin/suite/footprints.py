"""What each case used of its worker's memory, and what the summary says of that."""

from __future__ import annotations

import os
from collections import defaultdict
from contextlib import ExitStack
from itertools import accumulate
from typing import Any, NamedTuple

from accelshard.base.errors import counted, printable
from accelshard.memory import advice
from accelshard.memory.judgement import Judgement, judge
from accelshard.memory.sampling import sampling
from accelshard.memory.trace import MAIN, Neighbour, Series, Trace
from accelshard.needs import Need
from accelshard.pool.held import HeldLease
from accelshard.pytest_plugin.suite.run import Run
from accelshard.pytest_plugin.suite.spans import Span


class Footprint(NamedTuple):
    """Bytes on any one device. All are 0 if the sampler never looked while the case ran."""

    case: str
    span: Span
    peak: int = 0
    cached: int = 0  # by earlier cases, on top of that
    left: int = 0  # cached for those after it
    is_measured: bool = False


def _own_peak(series: Series, span: Span, first_start: int) -> int:
    """What a worker held before its first case, and in a case's fixtures, is no cache."""
    in_use = series.at(first_start)
    in_use += sum(max(0, series.at(end) - series.at(start)) for start, end in span.fixtures)
    levels = series.between(span.start, span.end)
    # The case may empty the cache, so at each look that is no more than the lowest level so far.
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
        self._victims: list[tuple[Footprint, HeldLease]] = []
        self._unchecked = 0

    def start_sampler(self) -> str:
        """Gives its folder. There is one for the run, from its first lease on."""
        if self._folder is None:
            run, folder = self._run, self._run.folder / "memory"
            devices = [device for device in run.groups.devices if device.usable]
            sampler = sampling(devices, run.pool.settings, folder, main=os.getpid())
            self._folder = self._stack.enter_context(sampler)
            self._trace = Trace(self._folder)
        return self._folder

    def close(self) -> None:
        if self._victims:
            last_victim, _ = self._victims[-1]
            self._trace.await_look_after(last_victim.span.end)
        self._stack.close()

    def of_worker(self, lease: HeldLease | None) -> int:
        trace, name = self._trace, lease.own.name if lease else ""
        trace.catch_up()
        return trace.peak(name) if trace.has_watched_since(trace.came(name)) else 0

    def holds_more_than(self, shares: dict[str, int], lease: HeldLease) -> bool:
        self._trace.catch_up()
        held = [series.at(self._trace.end) for series in self._trace.series_of(lease.own.name)]
        return 0 < advice.share_bytes(shares, lease.devices) < max(held, default=0)

    def measure(self, case: str, lease: HeldLease, span: Span) -> Footprint:
        trace, earlier = self._trace, self._by_lease[lease.own.name]
        if span.end > trace.end:
            trace.catch_up()
        span = span if earlier else span._replace(is_sharp=True)  # no other case can be meant
        found = Footprint(case, span)
        first_start = earlier[0].span.start if earlier else span.start
        if trace.look_after(span.start) <= span.end and (each := trace.series_of(lease.own.name)):
            peak = max(_own_peak(series, span, first_start) for series in each)
            held = max(max(series.between(span.start, span.end)) for series in each)
            left = max(series.at(span.end) - series.at(span.start) for series in each)
            is_measured = bool(held) and trace.has_watched_since(span.start)
            found = Footprint(case, span, peak, held - peak, left, is_measured)
        earlier.append(found)
        return found

    def judge(
        self, found: Footprint, lease: HeldLease, strict_need: Need | None, is_retry: bool
    ) -> Judgement:
        judgement = judge(found.peak, found.is_measured, lease, strict_need, is_retry)
        if judgement.note and not found.span.is_sharp:
            note = f"{judgement.note} (unless a case just before it took that)"
            judgement = judgement.replace(note=note)
        if judgement.note:
            self._sizes[found.case] = judgement.note
        self._unchecked += judgement.is_unchecked
        return judgement

    @property
    def overflowed(self) -> bool:
        return bool(self._victims)

    def note_victim(self, found: Footprint, lease: HeldLease) -> None:
        """Its neighbours are named at the end, when their own cases are known."""
        self._victims.append((found, lease))

    def note(self, case: str, text: str) -> None:
        self._lines[case].append(text)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        lines = [f"{case} {note}" for case, note in self._sizes.items()]
        for victim, lease in self._victims:
            notes = [self._blame(victim, lease), *self._lines.pop(victim.case, ())]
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

    def _blame(self, victim: Footprint, lease: HeldLease) -> str:
        devices = [device.id for device in lease.devices]
        found = self._trace.neighbours(lease.own.name, devices, victim.span.start, victim.span.end)
        neighbours = [self._by_its_case(neighbour, victim.span) for neighbour in found]
        text = f"ran out of memory {advice.beside(neighbours, lease.devices, lease.own.entry.user)}"
        if victim.cached:
            text += f"; its own worker kept {advice.size(victim.cached)} from earlier cases"
        return text

    def _by_its_case(self, neighbour: Neighbour, during: Span) -> Neighbour:
        """One of this run's workers is named by the case that accounts for most of its memory."""
        suspects = []
        for each in self._by_lease.get(neighbour.holder.lease, ()):
            if each.span.start <= during.end and each.span.end >= during.start:
                suspects.append((each.peak, each.case))
            elif each.span.end < during.start and each.left > 0:
                suspects.append((each.left, f"the worker that had run {each.case}"))
        if not suspects:
            return neighbour
        return neighbour.replace(holder=neighbour.holder.replace(label=max(suspects)[1]))
