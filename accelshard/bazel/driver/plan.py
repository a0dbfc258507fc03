"""Which targets run or are built on this host, in what order, and how many at once. No I/O."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property

from accelshard.bazel.driver.fit import SERIAL_TAGS, Fit, Fitter, Requirements, bears_on_need
from accelshard.bazel.driver.limits import NO_LIMITS, Limits
from accelshard.bazel.driver.targets import Target, Targets
from accelshard.bazel.host import Host, architectures
from accelshard.devices import Device
from accelshard.pool.capacity import tests_in_view
from accelshard.pool.fit import CHOICE, FAULT, HARDWARE, Misfit
from accelshard.pool.placement import Ticket, raised
from accelshard.pool.reserve import reserve_for
from accelshard.pool.schedule import precedence
from accelshard.results.estimates import Estimates
from accelshard.results.outcome import CPU
from accelshard.rules import Rules
from accelshard.rules.index import LabelIndex

# A test that has never run is taken to last a tenth of the timeout that its size implies.
_BY_SIZE = {"small": 6, "medium": 30, "large": 90, "enormous": 360}
_BY_TIMEOUT = {"short": 6, "moderate": 30, "long": 90, "eternal": 360}


@dataclass(frozen=True)
class Step:
    """One test of a plan, with what it gets and what it is expected to take."""

    target: Target
    fit: Fit
    seconds: dict[str, float]  # estimates, by shard
    peaks: dict[str, int]
    may_reserve: bool = True

    @cached_property
    def reserves(self) -> dict[str, int]:
        """The bytes to reserve, by shard, for shards expected to need more than a slot."""
        need, devices = self.fit.need, list(self.fit.devices)
        wanted = {shard: reserve_for(peak, need, devices) for shard, peak in self.peaks.items()}
        return {shard: reserve for shard, reserve in wanted.items() if reserve and self.may_reserve}

    @cached_property
    def ticket(self) -> Ticket | None:
        """The test's ticket, raised to the memory that its largest shard needs."""
        reserve = max(self.reserves.values(), default=0)
        return self.fit.ticket and raised(self.fit.ticket, list(self.fit.devices), reserve, {})

    @property
    def whole_devices(self) -> int:
        return -precedence(self.ticket, 0)[0]

    @property
    def is_serial(self) -> bool:
        return not SERIAL_TAGS.isdisjoint(self.target.tags)

    @property
    def expected_seconds(self) -> float:
        if self.seconds:
            return max(self.seconds.values())
        # The timeout says more, and the size decides between equals.
        return _BY_TIMEOUT.get(self.target.timeout, 0) + _BY_SIZE.get(self.target.size, 0) / 100


@dataclass(frozen=True)
class Plan:
    steps: list[Step]  # by rank
    left_out: dict[Misfit, list[str]]
    built: list[str]  # targets that are no tests
    not_built: list[str]
    jobs: int
    in_view: int  # how many tests Bazel starts at once; some may wait
    most_deferred: int  # of those, how many wide tests may wait without leaving devices idle
    requirements: dict[str, Requirements]  # of every test, by label
    ordinary: Ticket | None  # for a test that states no need
    on_bazels_clock: bool  # Bazel holds tests back, so a wrapper must not

    def leaders(self) -> list[int]:
        """Count, for each step in view, the earlier steps that take more whole devices."""
        counts = [0] * len(self.steps)
        first_ranks: dict[int, int] = {}
        for rank, step in enumerate(self.steps[: 0 if self.on_bazels_clock else self.in_view]):
            counts[rank] = first_ranks.setdefault(step.whole_devices, rank)
        return counts


def make_plan(
    host: Host,
    rules: Rules,
    selection: Targets,
    estimates: Estimates,
    limits: Limits = NO_LIMITS,
    on_bazels_clock: bool = False,
) -> Plan:
    """Plan which targets run or are built, and their order."""
    fitter = Fitter(host, on_bazels_clock)
    index = LabelIndex(target.label for target in selection.tests + selection.others)
    needs = _covering([rule.targets for rule in rules.needs], index)
    whole = [rule for rule in rules.exclusions if not rule.cases]
    exclusions = _covering([rule.targets for rule in whole], index)

    # Most tests are alike in all that matters, so each kind is judged once.
    matters = cache(bears_on_need)
    after_filters = cache(fitter.after_filters)
    archs_of: Callable[[Fit], tuple[str, ...]] = cache(
        lambda fit: architectures(list(fit.devices)) or (CPU,)
    )

    @cache
    def judged(
        tags: tuple[str, ...], env: tuple[tuple[str, str], ...], numbers: tuple[int, ...]
    ) -> tuple[Requirements, Fit | Misfit]:
        found = Requirements(tags, env, tuple(rules.needs[number] for number in numbers))
        return found, fitter.fit(found)

    def exclusion(label: str, devices: list[Device]) -> Misfit | None:
        covering = (whole[number] for number in exclusions.get(label, ()))
        rule = next((rule for rule in covering if rule.holds_on(devices)), None)
        return Misfit(cause=CHOICE, reason=f"excluded: {rule.reason}") if rule else None

    steps: list[Step] = []
    requirements: dict[str, Requirements] = {}
    left_out: dict[Misfit, list[str]] = {}
    for test in sorted(selection.tests, key=lambda test: test.label):
        tags, numbers = tuple(filter(matters, test.tags)), tuple(needs.get(test.label, ()))
        requirements[test.label], verdict = judged(tags, test.env, numbers)
        verdict = after_filters(test.tags, verdict)
        if isinstance(verdict, Fit) or verdict.cause == FAULT:
            verdict = exclusion(test.label, list(verdict.devices)) or verdict
        elif verdict.cause == HARDWARE:
            verdict = exclusion(test.label, host.devices) or verdict
        if isinstance(verdict, Fit):
            archs = archs_of(verdict)
            seconds = estimates.seconds(test.label, archs)
            peaks = estimates.peaks(test.label, archs)
            steps.append(Step(test, verdict, seconds, peaks, may_reserve=not on_bazels_clock))
        else:
            left_out.setdefault(verdict.replace(devices=()), []).append(test.label)
    steps.sort(key=lambda step: (step.is_serial, precedence(step.ticket, step.expected_seconds)))

    is_worth_building = cache(fitter.is_worth_building)
    built: list[str] = []
    not_built: list[str] = []
    for other in selection.others:
        if is_worth_building(other.tags) and not exclusion(other.label, host.devices):
            built.append(other.label)
        else:
            not_built.append(other.label)

    plain = fitter.fit(Requirements())
    ordinary = plain.ticket if isinstance(plain, Fit) else None
    if on_bazels_clock:
        jobs = host.jobs(ordinary, limits.test_jobs)
        concurrency = jobs, jobs, 0
    else:
        concurrency = _concurrency(host, steps, limits)
    return Plan(
        steps, left_out, built, not_built, *concurrency, requirements, ordinary, on_bazels_clock
    )


def _concurrency(host: Host, steps: list[Step], limits: Limits) -> tuple[int, int, int]:
    """Give how many tests may run at once, how many Bazel starts, and how many may be deferred."""
    kinds = dict.fromkeys(step.fit for step in steps)
    jobs = limits.test_jobs or host.rules.jobs
    if not jobs and all(kind.slots_per_device for kind in kinds):  # the preset's count, on any host
        jobs = host.preset.multi_gpu_jobs
    jobs = host.jobs(None, jobs)
    tickets = [kind.ticket for kind in kinds] + [step.ticket for step in steps if step.reserves]
    wide = sum(bool(step.whole_devices) for step in steps)
    in_view, room = tests_in_view(tickets, host.devices, jobs, wide)
    in_view = min(in_view, limits.test_jobs or in_view)
    # A test that waits uses up the user's resources, and its --wait.
    may_defer = not limits.charges and host.settings.pool.wait == float("inf")
    return jobs, in_view, max(limits.lower(in_view) - room, 0) if may_defer else 0


def _covering(rules: list[tuple[str, ...]], index: LabelIndex) -> dict[str, list[int]]:
    """Map each label to the numbers of the rules that cover it. A rule is a tuple of patterns."""
    numbers: dict[str, list[int]] = {}
    for number, patterns in enumerate(rules):
        for pattern in patterns:
            for label in index.matching(pattern):
                numbers.setdefault(label, []).append(number)
    return numbers
