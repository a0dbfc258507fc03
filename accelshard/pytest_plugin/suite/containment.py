"""Keeping one case's trouble from the next: judging a worker after a failure, and ending a hang."""

from __future__ import annotations

import signal
from functools import partial
from typing import Any

from accelshard.base import processes
from accelshard.base.errors import Error, counted, duration, some
from accelshard.devices.users import device_users
from accelshard.pytest_plugin.suite.collection import node_id_of
from accelshard.pytest_plugin.suite.health import Health
from accelshard.pytest_plugin.suite.nodes import Node, Nodes
from accelshard.pytest_plugin.suite.policy import Policy
from accelshard.pytest_plugin.suite.run import Run
from accelshard.pytest_plugin.suite.self_check import Masks
from accelshard.pytest_plugin.suite.termination import INTERRUPTING, KILLING, TERMINATING

FIRST_NAMED, NAMED_AGAIN = 120.0, 300.0  # seconds, of a case that has no deadline
_SECONDS_TO_LEAVE = 60.0  # for a worker that is not sound


class Containment:
    def __init__(self, run: Run, nodes: Nodes, policy: Policy, health: Health) -> None:
        self._run, self._nodes, self._policy, self._health = run, nodes, policy, health
        self._moved_masks: dict[str, None] = {}  # the cases that did
        self._has_seen_masks_change = self.is_interrupted = False

    def check_masks(self, node: Node, changed: Masks) -> None:
        """Raise Error if a worker, once it has collected, would use devices outside its lease."""
        if outside := self._outside_lease(node, changed):
            raise Error(
                f"a conftest or a test file {outside}",
                "remove the code that picks devices, since each worker is shown only its own",
            )
        for name in changed:
            self._run.say(f"warning: the suite changes {name}, so cases may see too few devices")
        # What suits one worker's lease may not suit the next's.
        self._policy.awaits_all_workers |= bool(changed) and not self._has_seen_masks_change
        self._has_seen_masks_change |= bool(changed)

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
        node.is_in_case, node.case_began, node.named_at = True, now, now + FIRST_NAMED
        node.may_be_victim = bool(node.doubts) or self._health.has_lost(node.lease)

    def inspect(self, node: Node, case: str, findings: dict[str, Any], has_failed: bool) -> None:
        """The worker waits for this answer: to go on, or to make way for a new one."""
        trouble = ""
        if self._outside_lease(node, findings.get("masks", {})):
            self._moved_masks[case] = None
            trouble = "left its mask outside the lease" * findings["has_left_masks"]
        if spoilt := findings.get("spoilt"):
            trouble = f"has a spoilt context ({spoilt})"
        elif "spoilt" in findings and (left := device_users(node.family.of_case(), node.devices)):
            trouble = f"left {processes.describe(left)} on its devices"
        if trouble:
            self._run.say(f"{node.name} is replaced: after {case}, it {trouble}")
            self._dismiss(node, is_excused=has_failed)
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

    def _dismiss(self, node: Node, is_excused: bool) -> None:
        node.is_dismissed, node.is_excused = True, is_excused
        node.command("stop")
        self._policy.retire(node.worker)

    def review(self, now: float) -> None:
        for node in list(self._nodes.live.values()):
            sent = node.worker.queue.sent
            case = node_id_of(sent[0].name) if node.is_in_case and sent else ""
            node.show_case(case)
            if node.worker.is_ready and not node.is_dismissed and self._health.has_lost(node.lease):
                self._dismiss(node, is_excused=True)
            if node.ending or node.is_debugging:
                continue
            if node.is_excused and not node.deadline:
                node.deadline = now + _SECONDS_TO_LEAVE
                node.limit = f"{duration(_SECONDS_TO_LEAVE)} that a worker with a fault is given"
            # An event that waits to be handled may be the case's end.
            if node.deadline and now > node.deadline and node.is_heard_out:
                node.is_overdue = True
                node.end(f"outlasted the {node.limit}, and was ended", TERMINATING)
                self._policy.retire(node.worker)
            elif case and not node.deadline and now > node.named_at:
                node.named_at = now + NAMED_AGAIN
                self._run.say(
                    f"{case} has run for {duration(now - node.case_began)} on "
                    f"{self._run.describe(node.devices)}; --case-timeout would end a hang"
                )

    def interrupt(self, number: int) -> None:
        """End every worker. Ctrl-C lets fixtures be torn down, and a second signal does not."""
        name = signal.Signals(number).name
        steps = INTERRUPTING if number == signal.SIGINT else TERMINATING
        steps, self.is_interrupted = KILLING if self.is_interrupted else steps, True
        for node in self._nodes.live.values():
            node.end(f"was still running when {name} stopped the run", steps)

    def remarks(self) -> list[str]:
        if not (cases := sorted(self._moved_masks)):
            return []
        return [
            f"warning: {counted(len(cases), 'case')} pointed the mask outside the lease, and so "
            f"may have used another test's devices: {some(cases, 5)}"
        ]
