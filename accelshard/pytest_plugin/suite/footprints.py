"""What each case used of its worker's memory, and what the summary says of that."""

from __future__ import annotations

from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from accelshard.errors import counted, printable
from accelshard.memory import advice
from accelshard.memory.sampling import sampling
from accelshard.memory.trace import Neighbour, Trace
from accelshard.pool.pool import HeldLease
from accelshard.pytest_plugin.suite.brief import Brief
from accelshard.pytest_plugin.suite.crews import Worker
from accelshard.pytest_plugin.suite.spans import Span


class Footprint(NamedTuple):
    """Bytes on any one device. All are 0 if the sampler never looked while the case ran."""

    case: str
    span: Span
    least: int = 0  # without what earlier cases left cached
    most: int = 0  # with it, since the case may have used it
    left: int = 0  # cached for those after it


class Footprints:
    def __init__(self, brief: Brief) -> None:
        self._brief = brief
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
            brief = self._brief
            devices = [device for device in brief.crews.devices if device.usable]
            folder = Path(brief.order.folder, "memory")
            self._folder = self._stack.enter_context(sampling(devices, brief.pool.settings, folder))
            self._trace = Trace(self._folder)
        return self._folder

    def close(self) -> None:
        if self._victims:
            self._trace.await_look_after(self._victims[-1][0].span.end)
        self._stack.close()

    def of_worker(self, lease: HeldLease) -> int:
        self._trace.catch_up()
        return self._trace.peak(lease.own.name) if self._trace.is_current else 0

    def holds_too_much(self, lease: HeldLease) -> bool:
        self._trace.catch_up()
        held = [series.at(self._trace.end) for series in self._trace.series_of(lease.own.name)]
        share = advice.share_bytes(lease.own.entry.shares, lease.devices)
        return 0 < share < max(held, default=0)

    def measure(self, case: str, lease: HeldLease, span: Span) -> Footprint:
        trace, earlier = self._trace, self._by_lease[lease.own.name]
        if span.end > trace.end:
            trace.catch_up()
        found = Footprint(case, span)
        first_look = trace.look_after(span.start)
        for series in trace.series_of(lease.own.name) if first_look <= span.end else ():
            before, after = series.at(span.start), series.at(span.end)
            if not span.is_sharp:  # the case before it may have grown since the last look
                before = max(before, min(series.at(first_look), after))
            # What the worker held before its first case, and its fixtures, is every user's.
            in_use = series.at(earlier[0].span.start if earlier else span.start)
            in_use += sum(max(0, series.at(end) - series.at(start)) for start, end in span.fixtures)
            most = series.most(span.start, span.end)
            found = found._replace(
                least=max(found.least, most - max(0, before - in_use)),
                most=max(found.most, most if trace.is_current else 0),
                left=max(found.left, after - before),
            )
        earlier.append(found)
        return found

    def judge(self, found: Footprint, worker: Worker, limit: int | None) -> str:
        """Gives why the case fails, if it is over the `limit` of --strict-memory."""
        self._unchecked += limit is not None and not (limit and found.most)
        if not found.least:
            return ""
        crew, devices = worker.crew, worker.devices
        shares = crew.need.shares(devices) if crew.is_for_retries else worker.shares
        if note := advice.on_size(found.least, limit, shares, devices):
            self._sizes[found.case] = note
        return note if limit and found.least > limit else ""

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
        if cached := max(0, victim.most - victim.least) if victim.most else 0:
            text += f"; its own worker kept {advice.size(cached)} from earlier cases"
        return text

    def _by_its_case(self, neighbour: Neighbour, during: Span) -> Neighbour:
        """One of this run's workers is named by the case that accounts for most of its memory."""
        suspects = []
        for each in self._by_lease.get(neighbour.holder.lease, ()):
            if each.span.start <= during.end and each.span.end >= during.start:
                suspects.append((each.least, each.case))
            elif each.span.end < during.start and each.left > 0:
                suspects.append((each.left, f"the worker that had run {each.case}"))
        if not suspects:
            return neighbour
        return neighbour.replace(holder=neighbour.holder.replace(label=max(suspects)[1]))
