"""Measures the memory of a test that has one lease to itself, and adds that to its outcome."""

from __future__ import annotations

import os

from accelshard.base.errors import Error, say
from accelshard.memory import advice
from accelshard.memory.judgement import Judgement, judge
from accelshard.memory.trace import Trace, Usage, now_in
from accelshard.pool.held import HeldLease
from accelshard.results.outcome import FAILED, Outcome
from accelshard.wrapper.environment import rival_of_torch_cap
from accelshard.wrapper.settings import Settings

TYPE_CHECKING = False
if TYPE_CHECKING:
    from contextlib import ExitStack

    from accelshard.memory.exhaustion import Shortage

# A process frees its memory as it exits, which takes some time after it has failed.
_LAST_SAMPLES = 20


class MemoryWatch:
    def __init__(self, lease: HeldLease, settings: Settings, environ: dict[str, str]) -> None:
        """Begin to watch, just before the test starts. Start a sampler if its run has none."""
        self._lease, self._xml = lease, settings.xml_file
        self._strict_need = lease.need if settings.is_strict_with(lease.need) else None
        if self._strict_need and (warning := rival_of_torch_cap(environ)):
            say(f"warning: {warning}")
        self._folder = settings.samples or ""
        self._own_sampler: ExitStack | None = None
        if settings.samples is None:
            from contextlib import ExitStack

            from accelshard.wrapper.measuring import measuring

            self._own_sampler = ExitStack()
            self._folder = self._own_sampler.enter_context(measuring(lease.candidates, settings))
        self._start = now_in(self._folder)
        self._whole_trace = Trace(self._folder)  # for those that came earlier; read after a failure

    def usage(self) -> Usage:
        trace, lease = self._whole_trace, self._lease
        trace.await_sample_after(now_in(self._folder))
        own = trace.peak(lease.own.name)
        return trace.usage(lease.devices, self._start, trace.end, _LAST_SAMPLES, own)

    def finish(
        self, outcome: Outcome, shortage: Shortage | None = None, has_log: bool = False
    ) -> tuple[Outcome, Judgement]:
        """Judge the test that has ended. With no log, nobody can tell why it has failed."""
        trace, lease = Trace(self._folder, self._start), self._lease
        trace.catch_up()
        peak = trace.peak(lease.own.name)
        is_measured = bool(peak) and trace.has_measured(lease.own.name, self._start)
        judgement = judge(peak, is_measured, lease, self._strict_need, outcome.is_retry)
        note = judgement.note
        if judgement.is_unchecked and not (outcome.has_failed or note):
            note = advice.UNCHECKED
        may_blame = outcome.has_failed and (shortage or not has_log) and lease.is_shared
        blame = self._blame(trace.end, shortage) if may_blame else ""
        if self._own_sampler:
            self._own_sampler.close()
        if judgement.is_over_stated:
            outcome = outcome if outcome.has_failed else outcome.replace(result=FAILED, status=1)
            if os.path.isfile(self._xml):
                _add_failure(self._xml, f"accelshard: the test {note}")
        for phrase in filter(None, [note, blame]):
            say(f"the test {phrase}")
        figures = outcome.replace(peak=peak, is_measured=is_measured, size_note=note, blame=blame)
        return figures, judgement

    def _blame(self, end: int, shortage: Shortage | None) -> str:
        trace = self._whole_trace
        trace.await_sample_after(end)
        own, devices = self._lease.own, self._lease.devices
        neighbours = trace.neighbours(own.name, list(own.entry.shares), self._start, end)
        user = own.entry.user
        if shortage:
            return advice.ran_out(shortage, advice.beside(neighbours, devices, user))
        greedy = [each for each in neighbours if advice.takes_too_much(each, devices)]
        return f"failed {advice.beside(greedy, devices, user)}" if greedy else ""


def _add_failure(xml_file: str, message: str) -> None:
    """Add a failed case to the test's own XML report, which is what many CI pages show."""
    from pathlib import Path

    from accelshard.merging import junit

    try:
        suites, _ = junit.read(Path(xml_file))
        failure = {"--strict-memory": Outcome(result=FAILED, message=message)}
        junit.write(Path(xml_file), [*suites, junit.suite_of("accelshard", failure)])
    except (OSError, Error) as error:
        say(f"warning: {xml_file} does not show this failure: {error}")
