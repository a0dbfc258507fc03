"""The wrapper's part in a run of `accelshard bazel test`."""

from __future__ import annotations

import os

from accelshard.base.errors import say
from accelshard.base.statedir import host_time, pause
from accelshard.memory import advice
from accelshard.needs.need import Need
from accelshard.pool.held import HeldLease
from accelshard.pool.pool import Hint
from accelshard.pool.reserve import EVERYTHING
from accelshard.results.outcome import FAILED, PASSED, TIMEOUT, Outcome, allocation_of, arch_of
from accelshard.rules.rules import RULES_VARIABLE, decode_rules, encode_rules
from accelshard.wrapper import plan_file
from accelshard.wrapper.bazel_shard import TEST_LOG, log_length
from accelshard.wrapper.logbook import Arrival, Logbook
from accelshard.wrapper.memory_watch import Verdict
from accelshard.wrapper.settings import Settings
from accelshard.wrapper.supervise import TimeLimit

# A leader that is cached or not built yet does not come, so it is awaited only while others do.
_LULL, _LONGEST_GATHERING = 1.0, 5.0
_LOOK_INTERVAL = 0.1
RETRY_WARNING = f"accelshard: the test {advice.RETRIED}"


class PlannedTest:
    def __init__(self, settings: Settings) -> None:
        self._came = self._started = host_time()
        self._label = plan_file.canonical(settings.target)
        self._shard = settings.total_shards and f"{settings.shard_index}/{settings.total_shards}"
        self._heading, self._assignment = plan_file.look_up(
            self._label, settings.test_binary, settings.test_srcdir
        )
        self._logbook = Logbook(settings.pool.state_dir, self._heading.run)
        rules = decode_rules(self._assignment.rules).replace(exclusions=settings.rules.exclusions)
        slots = Need(slots_per_device=self._assignment.slots_per_device)
        self.settings = settings.replace(
            rules=rules,
            pool=settings.pool.replace(run=self._heading.recorded_run, place=self._heading.place),
            option=settings.option.over(slots),
            measure=True,
            samples=self._heading.samples,
        )
        # The test, and any accelshard inside it, sees its own need and its own timeout.
        self.variables = {
            RULES_VARIABLE: encode_rules(rules),
            "TEST_TIMEOUT": str(self._assignment.timeout),
        }
        self.must_retry = self.is_retry = self._is_out_of_memory = False

    def line_up(self) -> Hint:
        """A run's first tests come in a race, and ranks order only those that have come."""
        assignment = self._assignment
        seconds = assignment.milliseconds.get(self._shard, 0) / 1000
        hint = Hint(run=self._heading.run, rank=assignment.rank, seconds=seconds)
        if self.is_retry:
            return hint.replace(reserve=EVERYTHING)
        self._logbook.add(Arrival(rank=assignment.rank, time=host_time()))
        while assignment.leaders and self._should_await_leaders():
            pause(_LOOK_INTERVAL)
        return hint.replace(reserve=assignment.reserves.get(self._shard, 0))

    def _should_await_leaders(self) -> bool:
        arrivals, now = self._logbook.read(Arrival), host_time()
        if not arrivals or now > min(
            arrivals[0].time + _LONGEST_GATHERING, arrivals[-1].time + _LULL
        ):
            return False
        # It takes a leader a moment more to join the queue.
        queued = {arrival.rank for arrival in arrivals if arrival.time < now - _LOOK_INTERVAL}
        return not queued >= set(range(self._assignment.leaders))

    def start(self) -> TimeLimit:
        self._started = host_time()
        self._log_start = log_length()
        self._limit = TimeLimit(self._assignment.timeout, self._heading.grace)
        return self._limit

    def ran_out_of_memory(self, status: int) -> bool | None:
        """None if its log cannot be read."""
        self._is_out_of_memory = False
        if self._log_start is None:
            return None
        if status:
            from accelshard.memory.exhaustion import log_says_out_of_memory

            self._is_out_of_memory = log_says_out_of_memory(TEST_LOG, self._log_start)
        return self._is_out_of_memory

    def finish(
        self, lease: HeldLease | None, status: int, verdict: Verdict | None, was_cancelled: bool
    ) -> None:
        verdict = verdict or Verdict()
        outcome = Outcome(
            test=self._label,
            shard=self._shard,
            arch=arch_of(lease.devices if lease else []),
            seconds=round(host_time() - self._started, 3),
            waited=round(self._started - self._came, 3),
            result=TIMEOUT if self._limit.is_exceeded else FAILED if status else PASSED,
            peak=verdict.seen,
            is_measured=bool(verdict.peak),
            is_retry=self.is_retry,
            size_note=verdict.size_note,
            blame=verdict.blame,
            ended=host_time(),
            allocation=allocation_of(lease).encode(),
        )
        self._logbook.add(outcome)
        if self.is_retry and not status:
            say(f"the test {advice.RETRIED}")
            self._warn_bazel()
        has_another_cause = self._limit.is_exceeded or verdict.is_over_stated or was_cancelled
        # Inside another lease, nothing could keep its neighbours out.
        shared = lease and lease.is_shared and not lease.is_nested
        deserves_retry = bool(self._is_out_of_memory and shared and not has_another_cause)
        self.must_retry = self._heading.retry_oom and deserves_retry

    def _warn_bazel(self) -> None:
        """Bazel keeps this file with the result, in its caches too."""
        try:
            with open(self.settings.warnings_file, "a") as file:
                print(RETRY_WARNING, file=file)
        except OSError:
            pass  # the log and the outcome say so too

    def prepare_retry(self, environ: dict[str, str]) -> dict[str, str]:
        """Put the first attempt's files out of the way. Gives the variables that change."""
        say("--retry-oom: running the test once more, alone on its devices")
        self.is_retry, self._came = True, host_time()
        for file in (self.settings.xml_file, self.settings.premature_exit_file):
            if os.path.isfile(file):
                os.unlink(file)
        if not os.path.isdir(used := self.settings.test_tmpdir):
            return {}
        import tempfile

        fresh = tempfile.mkdtemp(prefix="", dir=used)
        return {name: fresh for name, value in environ.items() if value == used}
