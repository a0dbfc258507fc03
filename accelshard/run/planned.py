"""The wrapper's part in a run of `accelshard bazel test`."""

from __future__ import annotations

from accelshard.estimates.outcome import CPU, Outcome
from accelshard.needs.need import Need
from accelshard.pool.pool import HeldLease, Hint
from accelshard.rules.rules import RULES_VARIABLE, decode_rules, encode_rules
from accelshard.run import plan_file
from accelshard.run.logbook import Arrival, Logbook
from accelshard.run.settings import Settings
from accelshard.run.supervise import TimeLimit
from accelshard.statedir import host_time, pause

# A leader that is cached or not built yet does not come, so it is awaited only while others do.
_LULL, _LONGEST_GATHERING = 1.0, 5.0
_LOOK_INTERVAL = 0.1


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
        self.settings = settings.replace(rules=rules, option=settings.option.over(slots))
        # The test, and any accelshard inside it, sees its own need and its own timeout.
        self.variables = {
            RULES_VARIABLE: encode_rules(rules),
            "TEST_TIMEOUT": str(self._assignment.timeout),
        }

    def line_up(self) -> Hint:
        """A run's first tests come in a race, and ranks order only those that have come."""
        assignment = self._assignment
        self._logbook.add(Arrival(rank=assignment.rank, time=host_time()))
        while assignment.leaders and self._should_await_leaders():
            pause(_LOOK_INTERVAL)
        seconds = assignment.milliseconds.get(self._shard, 0) / 1000
        return Hint(run=self._heading.run, rank=assignment.rank, seconds=seconds)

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
        return TimeLimit(self._assignment.timeout, self._heading.grace)

    def finish(self, lease: HeldLease | None, status: int, timed_out: bool) -> None:
        outcome = Outcome(
            test=self._label,
            shard=self._shard,
            arch=(lease.devices[0].arch or lease.devices[0].vendor) if lease else CPU,
            seconds=round(host_time() - self._started, 3),
            waited=round(self._started - self._came, 3),
            status=status,
            timed_out=timed_out,
        )
        self._logbook.add(outcome)
