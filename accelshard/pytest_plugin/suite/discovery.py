"""Finding out what the suite is: with which devices, what runs meanwhile, and what is said."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import cast

import pytest

from accelshard.base.errors import counted
from accelshard.pool.capacity import cores
from accelshard.pool.fit import HARDWARE
from accelshard.pool.placement import widest
from accelshard.pytest_driver.first_lease import collection_need, narrowed_to_room
from accelshard.pytest_plugin.suite.collection import Collection, LastCollection
from accelshard.pytest_plugin.suite.first_try import SPEAKS_OF_MEMORY
from accelshard.pytest_plugin.suite.groups import Group, Role, has_more
from accelshard.pytest_plugin.suite.leasing import Leasing
from accelshard.pytest_plugin.suite.nodes import Node, Nodes
from accelshard.pytest_plugin.suite.outcomes import Outcomes
from accelshard.pytest_plugin.suite.policy import Policy, StartCost
from accelshard.pytest_plugin.suite.registry import Registry, SuiteCase
from accelshard.pytest_plugin.suite.run import Run
from accelshard.results.journal import LeftOut

# A suite is slow if its imports take this long, and longer than pytest took to start on this host.
_SLOW_SECONDS = 0.5


class Discovery:
    def __init__(
        self, run: Run, registry: Registry, outcomes: Outcomes, policy: Policy, leasing: Leasing
    ) -> None:
        self.collection: Collection | None = None
        self._run, self._registry, self._outcomes = run, registry, outcomes
        self._policy, self._leasing = policy, leasing
        settings, config = run.settings, run.config
        self._devices = run.groups.devices if settings.need().count else []
        self._need = collection_need(settings, run.pool, self._devices)
        self._full = self._first = run.groups.for_collection(self._need)
        self._full.must_collect = True
        self._others_files: list[str] | None = None
        self._asking: list[Node] = []
        self._reports: list[pytest.CollectReport] = []
        self._may_start_narrow = not run.is_part
        if self._need.count and not (settings.require_all or run.is_part):
            leasing.note_neighbours()
        # A worker that is up runs its cases, so none starts before the order of cases is known.
        is_ordered = run.read_failures() or run.takes_turns
        self._may_start_early = not (is_ordered or any("::" in a for a in config.args))
        self._last = LastCollection(config, settings, run.estimates)
        self._last_seen = self._last.load() if self._may_start_early and not run.is_part else None
        if self._last_seen:
            policy.cost = _start_cost(*self._last_seen)
            registry.guess(self._last_seen[0])

    def unasked_workers(self, nodes: Nodes, now: float) -> dict[Group, int]:
        """Count the workers to start, for the run's own need, while a slow suite is collected."""
        run, default = self._run, self._run.groups.default
        collector = next((node for node in nodes.live.values() if node.worker.is_collector), None)
        if self.collection or not isinstance(default, Group):
            return {}
        if not collector and self._may_start_narrow:
            need = narrowed_to_room(self._need, run.pool, self._devices, run.first_lease)
            self._first.must_collect = False
            self._first = run.groups.for_collection(need)
            self._first.must_collect = True
        is_wanted = self._may_start_early and not (self._last_seen or run.config.option.keyword)
        if not (is_wanted and collector and self._is_slow(collector, now)):
            return {}
        # The suite may need other workers than these, so they must not slow the collector down.
        busy = sum(node.wants_a_core for node in nodes.live.values())
        count = cores(run.settings.pool.sysroot) - busy
        if all(map(os.path.isfile, run.config.args)):  # which may well hold only a few cases
            count = min(count, len(run.config.args) - len(default.queues.members))
        return {default: max(0, count)}

    def _is_slow(self, collector: Node, now: float) -> bool:
        imports = self._run.import_seconds + now - (collector.collecting_since or now)
        return imports > max(_SLOW_SECONDS, self._run.start_seconds)

    def is_tentative(self, group: Group) -> bool:
        """Say whether a collector has only the devices that had room, so that another follows."""
        return self._may_start_narrow and group is not self._full

    def wait_for_all_devices(self) -> None:
        self._may_start_narrow = self._first.must_collect = False
        self._full.must_collect = True

    def tell_others_files(self, node: Node, text: str) -> None:
        """Name to a worker the files of snapshot tests that this run leaves out, once known."""
        self._asking.append(node)
        if text:  # from the collector
            collection = Collection.decode(text)
            own = self._registry.part.names_in(collection)
            cases = [each for each in collection.cases if each.case.uses_snapshots]
            own_files = {each.path for each in cases if each.case.name in own}
            self._others_files = sorted({each.path for each in cases} - own_files)
        self._answer()

    def _answer(self) -> None:
        while self._others_files is not None and self._asking:
            self._asking.pop().command("resume", others_files=self._others_files)

    def enter(self, node: Node, text: str, now: float) -> None:
        group, collection = node.worker.group, Collection.decode(text)
        self._others_files = self._others_files or []
        self._answer()
        skips = [r.longrepr[2] for r in node.collect_reports if type(r.longrepr) is tuple]
        if group is self._full and any(map(SPEAKS_OF_MEMORY.search, skips)):
            self._full = self._run.groups.wider(group, True) or group
        elif group is self._full and self._may_start_early and self._is_slow(node, now):
            self._last.store(text, now - node.began)
        is_final = group is self._full or not (node.is_tentative or self._need.count == group.count)
        group.must_collect, self._may_start_narrow = False, False
        self._full.must_collect = not is_final
        if is_final or not self._run.is_part:
            is_first, self.collection, self._seen_by = not self.collection, collection, group
            self._reports = node.collect_reports
            self._policy.cost = _start_cost(collection, now - node.began)
            self._register(is_final, is_first)

    def _register(self, is_final: bool, is_first: bool = False) -> None:
        assert self.collection
        unsendable = self._registry.enter(self.collection, self._seen_by, is_final)
        if is_first:
            self._say_plan()
        for case in unsendable:
            assert case.misfit
            self._outcomes.refuse(case, case.misfit)
        for case in [case for case in self._registry.cases.values() if case.attempt]:
            self._outcomes.settle(case)
        if is_final:
            self._report_collectors()

    def _say_plan(self) -> None:
        run, sizes = self._run, self._registry.sizes()
        if most := max(map(run.seats, sizes), default=0):
            source = run.cap.source if most == run.cap.number else "the room on the devices"
            cases = counted(len(self._registry.cases), "case")
            run.say(f"{cases}; up to {counted(most, 'worker')}, set by {source}")
        for group in sorted(sizes, key=lambda g: -g.count * g.share) if len(sizes) > 1 else ():
            fresh = ", each in a fresh process" * (group.role is Role.FRESH)
            run.say(f"  {counted(sizes[group], 'case')} on {group.describe()}{fresh}")

    def is_part(self, files: set[str] | None) -> bool:
        """Say whether a worker that collects these files leaves any out."""
        return bool(files and not (self.collection and files >= self.collection.seconds.keys()))

    def stop_waiting(self) -> bool:
        """At the end, do without the devices that a plain `exec` has held since the run began."""
        groups, workers = self._run.groups, self._policy.workers
        is_running = any(w.queue.sent or not (w.group.is_serial or w.is_leaving) for w in workers)
        is_begun = self.collection or not self._may_start_narrow
        if is_running or not is_begun or any(g.queues and not g.is_serial for g in groups.all):
            return False
        for group in groups.all:
            if group.is_serial and group.role is not Role.OUT_OF_MEMORY:
                count = self._leasing.count_without_long_held(group)
                have_skipped = all(cast(SuiteCase, case).earlier for case in group.queues)
                if count < group.count and (count or have_skipped):
                    self._narrow(group, count)
                    return True
        return False

    def _narrow(self, group: Group, count: int) -> None:
        narrower = self._run.groups.for_need(group.need.replace(gpus=count), is_serial=True)
        assert isinstance(narrower, Group)
        was_to_collect, group.must_collect, moving = group.must_collect, False, []
        if was_to_collect and count > self._registry.seen_with:
            narrower.must_collect = True
        elif was_to_collect:
            self._register(is_final=True)
        self._leasing.leave_other_queues()
        for case in self._registry.take_queued(group):
            if case.earlier and case.earlier.wants:
                self._outcomes.missed.add(case)
            if not case.earlier or has_more(narrower, case.earlier.node.worker.group):
                moving.append(case)
            else:
                self._outcomes.conclude(case)
        self._registry.queue(moving, narrower)

    def _report_collectors(self) -> None:
        run, reports, self._reports = self._run, self._reports, []
        with_needs = self.collection.skipped_with_needs if self.collection else []
        for report in reports:
            if report.nodeid in with_needs:
                reason = "it skips itself even with every device, and has cases that state needs"
                run.journaling.add(LeftOut(tests=(report.nodeid,), cause=HARDWARE, reason=reason))
            if report.nodeid in with_needs and run.settings.require_all:
                run.fail(
                    report.nodeid, f"{reason}, and --require-all is set: {report.longreprtext}"
                )
            else:
                run.config.hook.pytest_collectreport(report=report)

    def close(self, was_stopped: bool) -> None:
        """Report errors in collecting and, after a whole suite, each [[need]] that matched none."""
        self._report_collectors()
        config, rules = self._run.config, self._run.settings.rules
        is_part = was_stopped or config.option.file_or_dir or config.getoption("lf", False)
        in_use = set(self.collection.needs_in_use if self.collection else ())
        for number, rule in () if is_part else enumerate(rules.case_needs):
            if number not in in_use:
                names = ", ".join([*rule.cases, *rule.markers])
                self._run.say(f"warning: {rules.path}: the [[need]] for {names} matches no case")

    def remarks(self) -> Iterator[str]:
        count = self._need.count
        yield from self._leasing.remarks(
            len(self._outcomes.missed), self._registry.seen_with == count
        )
        usable = widest([device for device in self._devices if device.usable])
        if 0 < count <= (most := self._run.settings.max_gpus) < usable:
            yield (
                f"--max-gpus {most}: the suite was collected, and skips were tried again, with "
                f"{count} of {usable} devices. Cases that need more, and state no count, "
                "did not run"
            )
        for device in self._devices:
            if device.faulty:
                yield f"warning: {device.title} was left out as faulty: {device.reason}"

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        has_cases = self._run.is_part and self.collection and self.collection.cases
        if has_cases and session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
            session.exitstatus = pytest.ExitCode.OK  # they are in other shards, or have passed


def _start_cost(collection: Collection, seconds: float) -> StartCost:
    """Estimate a worker's start. The slowest file is taken to have paid for common imports."""
    by_file = dict(sorted(collection.seconds.items(), key=lambda pair: pair[1])[:-1])
    return StartCost(max(0, seconds - sum(by_file.values())), by_file)
