"""One attempt at a test, in steps: lease, prepare, launch and finish."""

from __future__ import annotations

from accelshard.base.errors import say
from accelshard.base.statedir import host_time
from accelshard.pool import NO_HINT, Hint
from accelshard.pool.held import HeldLease
from accelshard.results import history
from accelshard.results.outcome import Outcome
from accelshard.rules import RULES_VARIABLE, encode_rules
from accelshard.wrapper import launch, plugin_offer
from accelshard.wrapper.environment import lease_variables
from accelshard.wrapper.job_folder import JobFolder
from accelshard.wrapper.leasing import take_lease
from accelshard.wrapper.settings import Settings
from accelshard.wrapper.supervise import Supervisor, TimeLimit

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from accelshard.wrapper.memory_watch import MemoryWatch


class Attempt:
    """One run of a test. `run` takes every step, and `pytest --accelshard` takes them singly."""

    def __init__(self, command: list[str], settings: Settings, environ: dict[str, str]) -> None:
        self.command, self.settings, self.environ = command, settings, environ
        self.lease: HeldLease | None = None
        self._watch: MemoryWatch | None = None

    def run(self, admit: Callable[[], None]) -> Outcome:
        """Run the test. `admit` is called after the wait, and may raise Error to prevent that."""
        command, rules = self.command, self.settings.rules
        # First, so that a refusal does not wait.
        program = launch.find_program(command[0], self.environ)
        environ = rules.masks | self.environ
        if rules.path and rules.exclusions:
            environ[RULES_VARIABLE] = encode_rules(rules)
        self.take_lease()
        admit()
        offered = _offer_exclusions(self.settings, self.lease, command, environ)
        is_excluding = offered is not None
        expects_pytest = plugin_offer.expects_pytest(command, environ, is_excluding)
        environ |= self.prepare(environ, expects_pytest)
        environ |= offered or {}
        environ |= plugin_offer.plugin_variables(command, environ, is_excluding)
        command = plugin_offer.with_plugin(command, environ)
        limit = self._start_clock()
        self._supervisor = Supervisor()
        if not self.fork(self._supervisor):
            launch.become(program, command, environ, self.lease.own.fd if self.lease else None)
        return self.supervise(self._supervisor, limit)

    def take_lease(self) -> None:
        self.lease = take_lease(self.command, self.settings, self._await_turn)

    def prepare(self, environ: dict[str, str], expects_pytest: bool) -> dict[str, str]:
        """Get ready to watch the test. Give the variables to add to `environ`."""
        settings, need, self._began = self.settings, self.settings.need(), host_time()
        if settings.owns_shard:
            from accelshard.wrapper.bazel_shard import BazelShard

            self._folder: JobFolder = BazelShard(settings, environ, expects_pytest)
        else:
            self._folder = JobFolder(settings, environ, expects_pytest)
        if self.lease and settings.measures(need):
            from accelshard.wrapper.memory_watch import MemoryWatch

            self._watch = MemoryWatch(self.lease, settings, environ)
        return lease_variables(need, self.lease, self._folder.settings, environ)

    def fork(self, supervisor: Supervisor) -> int:
        # The lease's name is in ACCELSHARD_LEASE, which every process of the test inherits.
        return supervisor.fork(bool(self.lease), mark=self.lease.own.name if self.lease else "")

    def supervise(self, supervisor: Supervisor, limit: TimeLimit | None = None) -> Outcome:
        return self.finish(*supervisor.wait(self.lease, limit, self._folder.guard))

    def finish(self, status: int, leaks: int = 0) -> Outcome:
        """Judge the test that has ended, and free its lease."""
        outcome = self._judge_memory(Outcome.of_exit(self._folder.finish(status), leaks))
        if self.lease:
            history.release(self.lease, outcome)
        if results_file := self.settings.results_file:
            from accelshard.wrapper.results_entries import keep_attempt

            keep_attempt(results_file, self.settings.need(), self.lease, self._began)
        return outcome

    # What a test of `accelshard bazel test` does otherwise.

    def _await_turn(self) -> Hint:
        return NO_HINT

    def _start_clock(self) -> TimeLimit | None:
        return None

    def _judge_memory(self, outcome: Outcome) -> Outcome:
        return self._watch.finish(outcome)[0] if self._watch else outcome


def _offer_exclusions(
    settings: Settings, lease: HeldLease | None, command: list[str], environ: dict[str, str]
) -> dict[str, str] | None:
    """Give the variables that exclude cases in each framework, or None if none is excluded."""
    # Frameworks assign cases to shards after filtering, so different filters would lose some.
    is_sharded = settings.total_shards not in ("", "1")
    devices = []
    if lease:
        devices = lease.candidates if is_sharded else lease.devices
    matching = settings.rules.exclusions_for(settings.target, devices)
    if not (exclusions := [exclusion for exclusion in matching if exclusion.cases]):
        return None
    from accelshard.rules import frameworks

    for line in frameworks.describe_offer(exclusions, command):
        say(line)
    return frameworks.exclusion_variables(exclusions, environ)
