"""The cases that the run must account for, and which group of workers each is queued for."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, cast

import pytest

from accelshard.pool.fit import Misfit
from accelshard.pytest_plugin.cases.keep_together import is_declared_dependency, may_be_dependency
from accelshard.pytest_plugin.recording import recorded_durations
from accelshard.pytest_plugin.suite.collection import (
    CollectedCase,
    Collection,
    node_id_of,
)
from accelshard.pytest_plugin.suite.first_try import DEVICES, MEMORY, Assignment
from accelshard.pytest_plugin.suite.groups import Group, Role
from accelshard.pytest_plugin.suite.nodes import Node
from accelshard.pytest_plugin.suite.part import Part
from accelshard.pytest_plugin.suite.queues import QueuedCase
from accelshard.pytest_plugin.suite.run import Run
from accelshard.results.estimates import Estimates
from accelshard.results.outcome import CPU, Outcome
from accelshard.shards.split import blocks_of


class Attempt(NamedTuple):
    """One try at a case that has ended, with the reports that are held back."""

    node: Node
    reports: list[pytest.TestReport]  # none if the worker did not have the case
    wants: str  # what another try should give it, if there is to be one
    measures: Outcome = Outcome()


@dataclass(eq=False, slots=True, kw_only=True)
class SuiteCase(QueuedCase):
    collected: CollectedCase
    group: Group
    misfit: Misfit | None = None  # why it is only to be skipped
    tied: list[SuiteCase] = field(default_factory=list)  # all of which move if one does
    is_confirmed: bool = True  # if not, the last collection may not have it
    is_open: bool = True
    has_started: bool = False  # as far as pytest's main process was told
    has_met_loss: bool = False  # it was queued again since its device was lost
    attempt: Attempt | None = None  # which has ended, and is held back
    earlier: Attempt | None = None  # after which it was moved
    out_of_memory: list[pytest.TestReport] | None = None  # the reports before --retry-oom's try

    @property
    def is_dependent(self) -> bool:
        """Whether it may need another case to have run in its process, or another may need it."""
        return len(self.tied) > 1 and any(map(may_be_dependency, self.collected.case.keep_together))


class Registry:
    def __init__(self, run: Run) -> None:
        self.cases: dict[str, SuiteCase] = {}
        self.seen_with = 0  # the number of devices that the suite was collected with
        self.was_seen_whole = False
        self._run, self._groups = run, run.groups
        self._unit = run.config.option.accelshard_shard_by
        self._recorded = recorded_durations(run.config)
        self.part = Part(run, self._recorded)
        self._estimates = Estimates.load(run.estimates)

    def guess(self, last: Collection) -> None:
        """Queue what an earlier run collected, so that workers can start at once."""
        cases = []
        for place, each in enumerate(last.cases):
            group = self._groups.for_case(each.requirements)
            if isinstance(group, Group) and not (each.is_dropped or each.case.keep_together):
                cases.append(self._add(each, place, group, is_confirmed=False))
        self._queue_by_group(cases)

    def enter(self, collection: Collection, collector: Group, is_final: bool) -> list[SuiteCase]:
        """Make this the suite. Gives the cases that no worker can be sent, to be reported."""
        self.seen_with, self.was_seen_whole = collector.count, bool(collector.need.exclusive)
        found = {each.case.name: (place, each) for place, each in enumerate(collection.cases)}
        own = self.part.adopt(collection, is_final)
        found = {name: its for name, its in found.items() if name in own}
        stale = []
        for name, case in self.cases.items():
            if name in found and _identity(found[name][1]) == _identity(case.collected):
                case.place, case.collected = found.pop(name)
                case.is_confirmed = True
            elif case.is_open:
                stale.append(case)
        self.withdraw(stale)
        fresh: list[SuiteCase] = []
        unsendable: list[SuiteCase] = []
        for place, each in found.values():
            verdict = self._groups.for_case(each.requirements)
            if isinstance(verdict, Misfit):
                # The collector skips it, so that the suite's hooks see that.
                case = self._add(each, place, collector, misfit=verdict)
                (unsendable if each.is_dropped or each.requirements.mistake else fresh).append(case)
            elif not each.is_dropped:
                # Only a worker with fewer devices can tell that its parameters depend on them.
                is_sure = is_final or verdict.count < collector.count or not each.fingerprint
                is_sure |= bool(each.case.keep_together)
                fresh.append(self._add(each, place, verdict, is_confirmed=is_sure))
        self._join_tied([case for case in fresh if not case.misfit])
        self._queue_by_group(fresh)
        return unsendable

    def _add(
        self,
        each: CollectedCase,
        place: int,
        group: Group,
        misfit: Misfit | None = None,
        is_confirmed: bool = True,
    ) -> SuiteCase:
        name = each.case.name
        self.cases[name] = SuiteCase(
            *(name, each.path, place, name, None, each.case.fixtures),
            collected=each,
            group=group,
            misfit=misfit,
            is_confirmed=is_confirmed,
        )
        return self.cases[name]

    def withdraw(self, cases: list[SuiteCase]) -> None:
        self._unqueue(cases)
        for case in cases:
            case.is_open = False
            if self.cases.get(case.name) is case:
                del self.cases[case.name]

    def _unqueue(self, cases: list[SuiteCase]) -> None:
        for group in {case.group for case in cases}:
            group.queues.remove(set(cases))

    def _join_tied(self, cases: list[SuiteCase]) -> None:
        """Put tied cases in one group. Those only kept within a file or a class may be parted."""
        for block in self._blocks(cases, "case", lambda key: not key.startswith("within ")):
            groups = list(dict.fromkeys(case.group for case in block))
            # They are parted if no one worker can serve them all, as when they name two vendors.
            if len(groups) > 1 and isinstance(group := self._groups.for_all_of(groups), Group):
                for case in block:
                    case.group = group

    def _queue_by_group(self, cases: list[SuiteCase]) -> None:
        by_group = defaultdict(list)
        for case in cases:
            by_group[case.group].append(case)
        for group, its_cases in by_group.items():
            runnable = [case for case in its_cases if not case.misfit]
            for block in self._blocks(runnable, "case", lambda key: "within xdist's" not in key):
                for case in block:
                    case.tied = block
            self.queue(its_cases, group)

    def queue(self, cases: list[SuiteCase], base: Group) -> None:
        """Queue cases for a group or, if they are known to need more memory, for a part of it."""
        archs = {device.kind for device in base.candidates} or {CPU}
        parts: dict[Group, list[QueuedCase]] = defaultdict(list)
        for block in self._blocks(cases, self._unit, bool):
            names = [node_id_of(case.name) for case in block if not case.misfit]
            peak = max((self._estimates.peaks(n, archs).get("", 0) for n in names), default=0)
            role = Role.ORDINARY
            if any(case.collected.requirements.is_fresh and not case.misfit for case in block):
                role = Role.FRESH
            elif not (base.is_serial or self._run.failed_first.isdisjoint(names)):
                role = Role.FAILED_FIRST
            elif peak and any(self._estimates.is_guess(name, archs) for name in names):
                role = Role.GUESSES
            group = self._groups.part_of(base, peak, role)
            for case in block:
                node_id = node_id_of(case.name)
                learned = self._estimates.seconds(node_id, archs).get("")
                case.estimate = 0 if case.misfit else learned or self._recorded.get(node_id)
                case.group, case.block = group, block[0].name
                group.longest = max(group.longest, case.estimate or 0)
            parts[group] += block
        for group, its_cases in parts.items():
            group.queues.add(its_cases)

    @staticmethod
    def _blocks(
        cases: list[SuiteCase], unit: str, is_binding: Callable[[str], bool]
    ) -> Iterator[list[SuiteCase]]:
        by_name, described = {}, []
        for case in cases:
            keys = tuple(filter(is_binding, case.collected.case.keep_together))
            if keys or unit in ("file", "class"):
                by_name[case.name] = case
                described.append(case.collected.case._replace(keep_together=keys))
            else:
                yield [case]
        for block in blocks_of(described, unit):
            yield [by_name[each.name] for each in block]

    def take_queued(self, group: Group) -> list[SuiteCase]:
        cases = cast(list[SuiteCase], list(group.queues))
        self._unqueue(cases)
        return cases

    def assignment(self, case: SuiteCase) -> Assignment:
        collected, group = case.collected, case.group
        known = Assignment(case.name, collected.path, collected.repeat)
        if case.misfit:
            return known._replace(misfit=case.misfit.replace(devices=None).encode())
        wider, whole = self._groups.wider(group, False), self._groups.wider(group, True)
        is_known = case.is_confirmed and wider and wider.count <= self.seen_with
        shares_process = any(map(is_declared_dependency, collected.case.keep_together))
        return known._replace(
            fingerprint=collected.fingerprint,
            may_differ=not wider or collected.requirements.has_stated_need,
            may_want=(DEVICES,) * bool(wider) + (MEMORY,) * bool(whole) if group.count else (),
            skips=collected.skips if is_known else (),
            is_fresh=bool(collected.requirements.is_fresh and not shares_process),
            tie=case.tied[0].name if len(case.tied) > 1 else "",
            requirements=() if case.is_confirmed else tuple(collected.requirements),
        )

    def sizes(self) -> Counter[Group]:
        return Counter(case.group for case in self.cases.values() if not case.misfit)

    def names(self, cases: Iterable[SuiteCase]) -> list[str]:
        return [node_id_of(case.name) for case in sorted(cases, key=lambda case: case.place)]


def _identity(each: CollectedCase) -> tuple[object, ...]:
    return each.path, each.requirements, each.fingerprint, each.case.keep_together, each.is_dropped
