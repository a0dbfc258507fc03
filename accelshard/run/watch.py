"""Watching one lease's memory, and judging its test by it."""

from __future__ import annotations

from accelshard.errors import say
from accelshard.memory import advice
from accelshard.memory.trace import Trace, now_in
from accelshard.needs.need import Need
from accelshard.pool.pool import HeldLease
from accelshard.record import Record
from accelshard.run.environment import rival_of_torch_cap
from accelshard.run.settings import Settings

TYPE_CHECKING = False
if TYPE_CHECKING:
    from contextlib import ExitStack


class Verdict(Record):
    status: int = 0
    peak: int = 0  # 0: unknown
    is_over_stated: bool = False
    size_note: str = ""
    blame: str = ""


class Watch:
    def __init__(
        self, lease: HeldLease, need: Need, settings: Settings, environ: dict[str, str]
    ) -> None:
        """Made just before the test starts. Where its run has no sampler, it starts one."""
        self._lease, self._need = lease, need
        self._limit = need.strict_limit(lease.devices) if settings.strict_memory else None
        if self._limit is not None and (warning := rival_of_torch_cap(environ)):
            say(f"warning: {warning}")
        self._folder = settings.samples or ""
        self._own_sampler: ExitStack | None = None
        if settings.samples is None:
            from contextlib import ExitStack

            from accelshard.run.measuring import measuring

            self._own_sampler = ExitStack()
            self._folder = self._own_sampler.enter_context(measuring(lease.candidates, settings))
        self._start = now_in(self._folder)

    def finish(self, status: int, out_of_memory: bool | None, is_retry: bool = False) -> Verdict:
        """`out_of_memory` is None where the test's output cannot be read."""
        trace, lease = Trace(self._folder, self._start), self._lease
        trace.catch_up()
        seen = trace.peak(lease.own.name)
        peak = seen if trace.is_current else 0
        is_over_stated = seen > (self._limit or seen)
        shares = self._need.shares(lease.devices) if is_retry else lease.own.entry.shares
        size_note = advice.on_size(seen, self._limit, shares, lease.devices)
        if self._limit is not None and not (status or size_note or (self._limit and peak)):
            size_note = advice.UNCHECKED
        may_blame = status and out_of_memory is not False and lease.is_shared
        blame = self._blame(trace.end, bool(out_of_memory)) if may_blame else ""
        self.close()
        for note in filter(None, [size_note, blame]):
            say(f"the test {note}")
        return Verdict(
            status=status or int(is_over_stated),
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
