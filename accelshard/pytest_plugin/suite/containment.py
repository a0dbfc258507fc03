"""Keeping one case's trouble from the next: judging a worker after a failure, and ending a hang."""

from __future__ import annotations

import signal
import time
from functools import partial
from typing import Any

from accelshard.base import processes
from accelshard.base.errors import Error, counted, duration, some
from accelshard.devices.users import device_users
from accelshard.pytest_plugin.suite.collection import node_id_of
from accelshard.pytest_plugin.suite.health import Health
from accelshard.pytest_plugin.suite.mask_check import Masks
from accelshard.pytest_plugin.suite.nodes import Node, Nodes
from accelshard.pytest_plugin.suite.policy import Policy
from accelshard.pytest_plugin.suite.run import Run
from accelshard.pytest_plugin.suite.termination import INTERRUPTING, KILLING, TERMINATING

FIRST_NAMED, NAMED_AGAIN = 120.0, 300.0  # seconds, of a case that has no deadline
_SECONDS_TO_LEAVE = 60.0  # for a worker that is not sound
_SLOWER_STARTS = 10  # than the collector's, as when many workers share few cores


class Containment:
    def __init__(self, run: Run, nodes: Nodes, policy: Policy, health: Health) -> None:
        self._run, self._nodes, self._policy, self._health = run, nodes, policy, health
        self._moved_masks: dict[str, None] = {}  # the cases that did
        self._has_blamed_suite = False  # for its masks, so that no case is blamed too
        self.is_interrupted = False

    def check_masks(self, node: Node, changed: Masks, culprit: str) -> None:
        """Raise Error if all of a worker's cases would use devices outside its lease."""
        if outside := self._outside_lease(node, changed):
            self._has_blamed_suite = True
            raise Error(
                f"{culprit} {outside}",
                "remove the code that picks devices, since each worker is shown only its own",
            )
        for name in changed:
            self._run.say(f"warning: the suite changes {name}, so cases may see too few devices")
        # What suits one worker's lease may not suit the next's.
        self._policy.awaits_all_workers |= bool(changed) and not node.is_in_case

    def note_masks(self, node: Node, case: str, changed: Masks) -> None:
        if self._outside_lease(node, changed):
            self._moved_masks[case] = None

    def _outside_lease(self, node: Node, changed: Masks) -> str:
        if not changed:
            return ""
        masks = {name: text for name, text in (node.masks | changed).items() if text is not None}
        try:
            shown = {device.id for device in self._run.pool.shown_by(masks)}
        except Error:  # nobody can tell which it shows
            shown = {""}
        if shown <= {device.id for device in node.devices}:
            return ""
        edits = (f"unsets {n}" if v is None else f"sets {n}={v}" for n, v in changed.items())
        titles = ", ".join(device.title for device in node.devices) or "no device"
        return f"{' and '.join(edits)} in {node.name}, whose lease is of {titles}"

    def begin_case(self, node: Node, now: float) -> None:
        node.is_in_case, node.busy_since, node.named_at = True, now, -float("inf")
        node.may_be_victim = bool(node.doubts) or self._health.has_lost(node.lease)

    def inspect(self, node: Node, case: str, findings: dict[str, Any]) -> None:
        """Judge what a worker has found of its state after a case, and resume or replace it."""
        trouble, has_failed = "", "spoilt" in findings
        # Engines and caches keep their memory until the process ends.
        if node.is_short_of_memory and not findings.get("fails_when_new"):
            trouble = "is short of device memory"
        if self._outside_lease(node, findings.get("left_masks", {})):
            trouble = "left its mask outside the lease"
        if has_failed and (left := device_users(node.family.of_case(), node.devices)):
            trouble = f"left {processes.describe(left)} on its devices"
            node.termination.end_processes(left, time.monotonic())  # or its clean-up waits for them
        if spoilt := findings.get("spoilt"):
            trouble = f"has a spoilt context ({spoilt})"
        if trouble:
            self._run.say(f"{node.name} is replaced: after {case}, it {trouble}")
            self._dismiss(node, has_fault=bool(spoilt))
        if has_failed and self._health.can_check(node.lease) and not trouble:
            if self._health.hurry():
                self._health.after_check(partial(self._resume, node))
                return
            node.doubts += 1
            self._health.after_check(lambda: setattr(node, "doubts", node.doubts - 1))
        self._resume(node)

    def _resume(self, node: Node) -> None:
        if not self._health.has_lost(node.lease):  # or else it is about to be dismissed
            node.command("resume")

    def _dismiss(self, node: Node, has_fault: bool) -> None:
        node.is_dismissed, node.has_fault = True, has_fault
        if not node.is_in_case:
            node.busy_since = time.monotonic()
        node.command("stop")
        self._policy.retire(node.worker)

    def review(self, now: float) -> None:
        for node in list(self._nodes.live.values()):
            sent = node.worker.queue.sent
            case = node_id_of(sent[0].name) if node.is_in_case and sent else ""
            node.show_case(case)
            if node.worker.is_ready and not node.has_fault and self._health.has_lost(node.lease):
                self._dismiss(node, has_fault=True)
            if node.ending or node.is_debugging:
                continue
            if not (node.deadline or node.worker.is_ready):
                self._limit_start(node)
            elif node.has_fault and not node.deadline:
                node.deadline = now + _SECONDS_TO_LEAVE
                node.limit = f"{duration(_SECONDS_TO_LEAVE)} that a worker with a fault is given"
            # An event that waits to be handled may be the case's end.
            if node.deadline and now > node.deadline and not node.has_pending_events:
                node.is_overdue = True
                node.end(f"outlasted the {node.limit}, and was ended", TERMINATING)
                self._policy.retire(node.worker)
            elif not node.deadline and (case or node.is_dismissed or not node.worker.is_ready):
                self._name_if_long(node, case, now)

    def _limit_start(self, node: Node) -> None:
        """Give a starting worker a deadline, since an import may hang on a wedged device."""
        timeout, cost = self._run.settings.case_timeout, self._policy.cost
        if timeout and cost.fixed and not self._run.takes_turns:
            usual = cost.fixed + cost.of_files(cost.by_file)
            seconds = timeout + _SECONDS_TO_LEAVE + _SLOWER_STARTS * usual
            node.deadline = node.began + seconds
            node.limit = f"{duration(seconds)} that a worker is given to start"

    def _name_if_long(self, node: Node, case: str, now: float) -> None:
        since = node.busy_since or node.began
        if now > max(since + FIRST_NAMED, node.named_at + NAMED_AGAIN):
            node.named_at = now
            task = "cleaning up" if node.worker.is_ready else "collecting"
            subject = f"{case} has run" if case else f"{node.name} has been {task}"
            place = self._run.describe(node.devices)
            self._run.say(f"{subject} for {duration(now - since)} on {place}")

    def interrupt(self, number: int) -> None:
        """End every worker. Ctrl-C lets fixtures be torn down, and a second signal does not."""
        name = signal.Signals(number).name
        steps = INTERRUPTING if number == signal.SIGINT else TERMINATING
        steps, self.is_interrupted = KILLING if self.is_interrupted else steps, True
        for node in self._nodes.live.values():
            is_deaf = steps is INTERRUPTING and self._run.takes_turns and not node.worker.is_ready
            reason = f"was still running when {name} stopped the run"
            node.end(reason, TERMINATING if is_deaf else steps)

    def remarks(self) -> list[str]:
        if self._has_blamed_suite or not (cases := sorted(self._moved_masks)):
            return []
        return [
            f"warning: {counted(len(cases), 'case')} pointed the mask outside the lease, and so "
            f"may have used another test's devices: {some(cases, 5)}"
        ]
