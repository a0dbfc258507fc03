"""Watching one lease's memory, and judging its test by it."""

from __future__ import annotations

import os

from accelshard.base.errors import Error, say
from accelshard.base.record import Record
from accelshard.memory import advice
from accelshard.memory.trace import Trace, now_in
from accelshard.needs.need import Need
from accelshard.pool.held import HeldLease
from accelshard.wrapper.environment import rival_of_torch_cap
from accelshard.wrapper.settings import Settings

TYPE_CHECKING = False
if TYPE_CHECKING:
    from contextlib import ExitStack


class Verdict(Record):
    status: int = 0
    seen: int = 0  # the most bytes that the sampler saw
    peak: int = 0  # the same if it was watching throughout, or else 0
    is_over_stated: bool = False
    size_note: str = ""
    blame: str = ""


class MemoryWatch:
    def __init__(
        self, lease: HeldLease, need: Need, settings: Settings, environ: dict[str, str]
    ) -> None:
        """Made just before the test starts. Where its run has no sampler, it starts one."""
        self._lease, self._need = lease, need
        self._is_strict, self._xml = settings.is_strict_with(need), settings.xml_file
        if self._is_strict and (warning := rival_of_torch_cap(environ)):
            say(f"warning: {warning}")
        self._folder = settings.samples or ""
        self._own_sampler: ExitStack | None = None
        if settings.samples is None:
            from contextlib import ExitStack

            from accelshard.wrapper.measuring import measuring

            self._own_sampler = ExitStack()
            self._folder = self._own_sampler.enter_context(measuring(lease.candidates, settings))
        self._start = now_in(self._folder)

    def finish(self, status: int, out_of_memory: bool | None, is_retry: bool = False) -> Verdict:
        """`out_of_memory` is None where the test's output cannot be read."""
        trace, lease = Trace(self._folder, self._start), self._lease
        trace.catch_up()
        seen = trace.peak(lease.own.name)
        peak = seen if trace.has_watched_since(self._start) else 0
        limit = self._need.stated_bytes(lease.devices) if self._is_strict else 0
        is_over_stated = 0 < limit < seen
        shares = self._need.shares(lease.devices) if is_retry else lease.own.entry.shares
        size_note = advice.on_size(seen, limit, shares, lease.devices)
        is_unchecked = self._is_strict and not (limit and peak)
        if is_unchecked and not (status or size_note):
            size_note = advice.UNCHECKED
        if is_over_stated and os.path.isfile(self._xml):
            _add_failure(self._xml, f"accelshard: the test {size_note}")
        may_blame = status and out_of_memory is not False and lease.is_shared
        blame = self._blame(trace.end, bool(out_of_memory)) if may_blame else ""
        self.close()
        for note in filter(None, [size_note, blame]):
            say(f"the test {note}")
        return Verdict(
            status=status or int(is_over_stated),
            seen=seen,
            peak=peak,
            is_over_stated=is_over_stated,
            size_note=size_note,
            blame=blame,
        )

    def close(self) -> None:
        if self._own_sampler:
            self._own_sampler.close()

    def _blame(self, end: int, out_of_memory: bool) -> str:
        trace = Trace(self._folder)  # from its start, for those that came earlier
        trace.await_look_after(end)
        own, devices = self._lease.own, self._lease.devices
        neighbours = trace.neighbours(own.name, list(own.entry.shares), self._start, end)
        user = own.entry.user
        if out_of_memory:
            return f"ran out of memory {advice.beside(neighbours, devices, user)}"
        greedy = [each for each in neighbours if advice.takes_too_much(each, devices)]
        return f"failed {advice.beside(greedy, devices, user)}" if greedy else ""


def _add_failure(xml_file: str, message: str) -> None:
    """The test's own report knows nothing of it, and is what many CI pages show."""
    from pathlib import Path

    from accelshard.merging import junit
    from accelshard.results.journal import Result

    try:
        suites, _ = junit.read(Path(xml_file))
        failure = {"--strict-memory": Result(outcome="failed", message=message)}
        junit.write(Path(xml_file), [*suites, junit.suite_of("accelshard", failure)])
    except (OSError, Error) as error:
        say(f"warning: {xml_file} does not show this failure: {error}")
