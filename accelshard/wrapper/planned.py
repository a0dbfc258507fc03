"""The wrapper's part in a run of `accelshard bazel test`."""

from __future__ import annotations

import os

from accelshard.base import processes
from accelshard.base.errors import Error, say
from accelshard.base.statedir import host_time
from accelshard.devices.masks import masks_in
from accelshard.memory import advice
from accelshard.memory.judgement import deserves_retry
from accelshard.needs import Need
from accelshard.pool import Hint, Pool
from accelshard.pool.reserve import EVERYTHING
from accelshard.results import bazel_warnings
from accelshard.results.journal import Start
from accelshard.results.outcome import TIMEOUT, Outcome, placed
from accelshard.rules import RULES_VARIABLE, decode_rules, encode_rules
from accelshard.wrapper import plan_file, xml_report
from accelshard.wrapper.attempt import Attempt
from accelshard.wrapper.bazel_shard import TEST_LOG, log_length
from accelshard.wrapper.queue_order import QueueOrder
from accelshard.wrapper.settings import Settings, read_surroundings
from accelshard.wrapper.shared_journal import SharedJournal
from accelshard.wrapper.supervise import TimeLimit

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_KILLED = (-9, 128 + 9)  # as a status, and as a shell passes it on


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
        try:
            bazel_warnings.warn(settings.warnings_file, [bazel_warnings.RETRIED])
        except OSError:
            pass  # the log and the outcome say so too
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
        self._journal = SharedJournal(heading.state_dir, heading.run)
        rules = decode_rules(assignment.rules).replace(exclusions=settings.rules.exclusions)
        given = {name: value for name, value in environ.items() if value != plan_file.IN_PLAN}
        environ = heading.variables | given
        around = read_surroundings(environ, rules).pool
        pool = settings.pool.replace(
            masks=around.masks,
            within=around.within,
            takes_share=True,  # as guests of a lease around the run, all would start at once
            run=heading.recorded_run,
            place=heading.place,
        )
        option = settings.option.over(Need(slots_per_device=assignment.slots_per_device))
        has_own_mask = any(heading.variables.get(n) != v for n, v in masks_in(given).items())
        settings = settings.replace(
            rules=rules, pool=pool, option=option, measure=True, samples=heading.samples
        )
        if settings.need().count and (
            assignment.is_hidden or (has_own_mask and Pool(pool).is_hidden())
        ):
            say("the test's own variables hide every device; running on the CPU")
            settings = settings.replace(option=option.replace(gpus=0))
        # The test, and any accelshard inside it, sees its own need and its own timeout.
        own = {RULES_VARIABLE: encode_rules(rules)}
        if assignment.timeout:
            own["TEST_TIMEOUT"] = str(assignment.timeout)
        super().__init__(command, settings, environ | own)

    def _await_turn(self) -> Hint:
        heading, assignment, shard = self._heading, self._assignment, self.settings.shard
        if self.settings.pool.state_dir == heading.state_dir:
            self._require_shared_pool()
        hint = Hint(run=heading.run, seconds=assignment.milliseconds.get(shard, 0) / 1000)
        if self._is_retry:
            return hint.replace(rank=assignment.rank, reserve=EVERYTHING)
        rank = QueueOrder(heading, assignment, self._journal).await_rank()
        return hint.replace(rank=rank, reserve=assignment.reserves.get(shard, 0))

    def _require_shared_pool(self) -> None:
        if os.fstat(self._journal.state().fd).st_dev != self._heading.state_device:
            raise Error(
                f"this test has a private {self._heading.state_dir}, so it cannot see any lease",
                "let its sandbox or container share that folder",
            )

    def _start_clock(self) -> TimeLimit:
        self._journal.add(Start(test=self._label, shard=self.settings.shard))
        self._started, self._log_start = host_time(), log_length()
        processes.keep_continuing()  # a test may stop its whole process group, and so its clock
        self._limit = TimeLimit(self._assignment.timeout or float("inf"), self._heading.grace)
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
        may_retry = self._heading.retry_oom and self.lease.could_be_alone
        self.must_retry = may_retry and deserves_retry(self.lease, judgement)
        return outcome.replace(shortage=shortage.words, room=shortage.room)

    def finish(self, status: int, leaks: int = 0) -> Outcome:
        seconds, has_own_report = host_time() - self._started, xml_report.has_report(self.settings)
        outcome = super().finish(status, leaks)
        was_cancelled = self._supervisor.close()
        self.must_retry &= not (was_cancelled or self._limit.is_exceeded)
        timed = placed(outcome, self.lease).replace(
            test=self._label,
            shard=self.settings.shard,
            result=TIMEOUT if self._limit.is_exceeded else outcome.result,
            is_final=False,  # Bazel has the last word
            seconds=round(seconds, 3),
            waited=round(self._started - self._came, 3),
            ended=self._started + seconds,
        )
        self._journal.add(timed)
        if self._limit.is_exceeded:  # the user's own wrapper may have been stopped with the test
            os.killpg(0, processes.signal.SIGCONT)
        if self._heading.writes_xml and not (has_own_report or self.must_retry):
            try:
                xml_report.write_report(self.settings, timed, self._assignment.timeout)
            except (OSError, Error):
                pass  # Bazel then writes its own
        return timed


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
