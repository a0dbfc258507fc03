"""The wrapper's part in a run of `accelshard bazel test`."""

from __future__ import annotations

import os

from accelshard.base.errors import say
from accelshard.base.statedir import host_time, pause
from accelshard.memory import advice
from accelshard.memory.judgement import deserves_retry
from accelshard.needs import Need
from accelshard.pool import Hint
from accelshard.pool.reserve import EVERYTHING
from accelshard.results.journal import Start
from accelshard.results.outcome import TIMEOUT, Outcome, allocation_of, arch_of
from accelshard.rules import RULES_VARIABLE, decode_rules, encode_rules
from accelshard.wrapper import plan_file
from accelshard.wrapper.attempt import Attempt
from accelshard.wrapper.bazel_shard import TEST_LOG, log_length
from accelshard.wrapper.settings import Settings
from accelshard.wrapper.shared_journal import Arrival, SharedJournal
from accelshard.wrapper.supervise import TimeLimit

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_LULL, _LONGEST_GATHERING = 1.0, 5.0
_LOOK_INTERVAL = 0.1
_KILLED = (-9, 128 + 9)  # as a status, and as a shell passes it on
RETRY_WARNING = f"accelshard: the test {advice.RETRIED}"


def run_planned(
    command: list[str], settings: Settings, environ: dict[str, str], admit: Callable[[], None]
) -> int:
    first = _PlannedAttempt(command, settings, environ, is_retry=False)
    outcome = first.run(admit)
    if not first.must_retry:
        return outcome.status
    say("--retry-oom: running the test once more, alone on its devices")
    environ = environ | _clear_for_retry(settings, environ)
    outcome = _PlannedAttempt(command, settings, environ, is_retry=True).run(admit)
    if not outcome.has_failed:
        say(f"the test {advice.RETRIED}")
        _warn_bazel(settings.warnings_file)
    return outcome.status


class _PlannedAttempt(Attempt):
    def __init__(
        self, command: list[str], settings: Settings, environ: dict[str, str], is_retry: bool
    ) -> None:
        self.must_retry = False
        self._is_retry, self._came = is_retry, host_time()
        self._label = plan_file.canonical(settings.target)
        self._heading, self._assignment = heading, assignment = plan_file.look_up(
            self._label, settings.test_binary, settings.test_srcdir
        )
        self._journal = SharedJournal(settings.pool.state_dir, heading.run)
        rules = decode_rules(assignment.rules).replace(exclusions=settings.rules.exclusions)
        settings = settings.replace(
            rules=rules,
            pool=settings.pool.replace(run=heading.recorded_run, place=heading.place),
            option=settings.option.over(Need(slots_per_device=assignment.slots_per_device)),
            measure=True,
            samples=heading.samples,
        )
        # The test, and any accelshard inside it, sees its own need and its own timeout.
        own = {RULES_VARIABLE: encode_rules(rules), "TEST_TIMEOUT": str(assignment.timeout)}
        super().__init__(command, settings, environ | own)

    def _line_up(self) -> Hint:
        """Bazel starts its first tests in a race, and ranks order only those that have queued."""
        assignment, shard = self._assignment, self.settings.shard
        seconds = assignment.milliseconds.get(shard, 0) / 1000
        hint = Hint(run=self._heading.run, rank=assignment.rank, seconds=seconds)
        if self._is_retry:
            return hint.replace(reserve=EVERYTHING)
        self._journal.add(Arrival(rank=assignment.rank, time=host_time()))
        while assignment.leaders and self._should_await_wider_tests():
            pause(_LOOK_INTERVAL)
        return hint.replace(reserve=assignment.reserves.get(shard, 0))

    def _should_await_wider_tests(self) -> bool:
        """Wait for wider tests to queue first. Cached ones never arrive, so stop at a lull."""
        arrivals, now = self._journal.arrivals(), host_time()
        if not arrivals or now > min(
            arrivals[0].time + _LONGEST_GATHERING, arrivals[-1].time + _LULL
        ):
            return False
        # It takes a wrapper a moment more to join the queue.
        queued = {arrival.rank for arrival in arrivals if arrival.time < now - _LOOK_INTERVAL}
        return not queued >= set(range(self._assignment.leaders))

    def _start_clock(self) -> TimeLimit:
        self._journal.add(Start(test=self._label, shard=self.settings.shard))
        self._started, self._log_start = host_time(), log_length()
        self._limit = TimeLimit(self._assignment.timeout, self._heading.grace)
        return self._limit

    def _judge_memory(self, outcome: Outcome) -> Outcome:
        outcome = outcome.replace(is_retry=self._is_retry)
        if not (self._watch and self.lease):
            return outcome
        shortage = None
        # The kernel kills a test that has used up the host's memory.
        if self._log_start is not None and outcome.has_failed and outcome.status not in _KILLED:
            from accelshard.memory.exhaustion import of_log

            shortage = of_log(TEST_LOG, self._log_start, self._watch.usage())
        outcome, judgement = self._watch.finish(outcome, shortage, self._log_start is not None)
        if not shortage:
            return outcome
        # Inside another lease, nothing could keep its neighbours out.
        may_retry = self._heading.retry_oom and not self.lease.is_nested
        self.must_retry = may_retry and deserves_retry(self.lease, judgement)
        return outcome.replace(shortage=shortage.words, room=shortage.room)

    def finish(self, status: int, leaks: int = 0) -> Outcome:
        outcome = super().finish(status, leaks)
        was_cancelled = self._supervisor.close()
        self.must_retry &= not (was_cancelled or self._limit.is_exceeded)
        timed = outcome.replace(
            test=self._label,
            shard=self.settings.shard,
            result=TIMEOUT if self._limit.is_exceeded else outcome.result,
            is_final=False,  # Bazel has the last word
            seconds=round(host_time() - self._started, 3),
            waited=round(self._started - self._came, 3),
            ended=host_time(),
            arch=arch_of(self.lease.devices if self.lease else []),
            devices=tuple(device.title for device in (self.lease.devices if self.lease else ())),
            allocation=allocation_of(self.lease).encode(),
        )
        self._journal.add(timed)
        return timed


def _warn_bazel(warnings_file: str) -> None:
    """Note the retry in a file that Bazel keeps with the result, in its caches too."""
    try:
        with open(warnings_file, "a") as file:
            print(RETRY_WARNING, file=file)
    except OSError:
        pass  # the log and the outcome say so too


def _clear_for_retry(settings: Settings, environ: dict[str, str]) -> dict[str, str]:
    """Put the first attempt's files out of the way. Give the variables that change."""
    for file in (settings.xml_file, settings.premature_exit_file):
        if os.path.isfile(file):
            os.unlink(file)
    if not os.path.isdir(used := settings.test_tmpdir):
        return {}
    import tempfile

    fresh = tempfile.mkdtemp(prefix="", dir=used)
    return {name: fresh for name, value in environ.items() if value == used}
