"""What the end of a worker means: for its case, for its group and for the run."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import Any, cast

import pytest

from accelshard.base.errors import counted, outcome
from accelshard.pytest_plugin.suite.collection import node_id_of
from accelshard.pytest_plugin.suite.groups import Group
from accelshard.pytest_plugin.suite.nodes import Node
from accelshard.pytest_plugin.suite.outcomes import Outcomes
from accelshard.pytest_plugin.suite.registry import Registry
from accelshard.pytest_plugin.suite.run import Run
from accelshard.pytest_plugin.worker_exit import fault_in

_MOST_FALSE_STARTS = 3


class Exits:
    def __init__(
        self, run: Run, session: pytest.Session, registry: Registry, outcomes: Outcomes
    ) -> None:
        self._run, self._session = run, session
        self._registry, self._outcomes = registry, outcomes
        self._crashes = 0
        self._down: list[tuple[Node, str | None]] = []  # of which plugins have yet to hear
        self._is_collector_down = False
        self._false_starts: Counter[Group] = Counter()  # in a row
        # A group's failures to start count once one of its workers has shown that it can.
        self._untold: dict[Group, list[tuple[str, str]]] = defaultdict(list)
        self._have_started: set[Group] = set()

    def ready(self, group: Group) -> None:
        self._have_started.add(group)
        self._false_starts[group] = 0
        self._tell(group)

    def _tell(self, group: Group) -> None:
        for name, text in self._untold.pop(group, ()):
            self._run.fail(name, text)

    def is_failing(self, group: Group) -> bool:
        return self._false_starts[group] >= _MOST_FALSE_STARTS

    def _note_down(self, node: Node, error: str | None) -> None:
        """Tell plugins of a worker's end, the collector's first: they take it for the suite's."""
        is_collector = node.worker.is_collector and not node.is_tentative
        self._down.insert(0 if is_collector else len(self._down), (node, error))
        self._is_collector_down |= is_collector
        if self._is_collector_down:
            self.announce()

    def announce(self) -> None:
        while self._down:
            node, error = self._down.pop(0)
            self._run.config.hook.pytest_testnodedown(node=node.xdist_node, error=error)

    # These three give what to end the run with, if anything.

    def errordown(self, node: Node, error: str) -> BaseException | None:
        """Note a lost worker. Give its usage error, as when only its plugins can refuse --pdb."""
        node.error = node.error or error
        kind, _, message = error.rstrip().rpartition("\n")[2].partition(": ")
        if kind != "pytest.UsageError" or node.worker.is_ready or not _speaks_for_run(node):
            return None
        node.has_exited = True
        return pytest.UsageError(message)

    def exits(self, node: Node, reason: str, status: int) -> BaseException | None:
        """Handle a worker's pytest.exit. In a case, 0 becomes 1, or it would hide the rest."""
        node.error = f"pytest.exit: {reason}"
        if not _speaks_for_run(node):
            return None
        node.has_exited = bool(status) or not node.is_in_case
        return pytest.exit.Exception(reason, status if node.has_exited else 1)

    def finished(self, node: Node) -> BaseException | None:
        self._note_down(node, None)
        session, output = self._session, cast(dict[str, Any], node.xdist_node.workeroutput)
        status = output["exitstatus"]
        if status == pytest.ExitCode.USAGE_ERROR:
            unsaid = [f"{node.name} refused the arguments; add --collect-only to see why"]
            node.error = "; ".join(messages := output.get("usage_error", unsaid))
            node.has_exited = _speaks_for_run(node)
            return pytest.UsageError(*messages) if node.has_exited else None
        if not _speaks_for_run(node):
            return None
        if status == pytest.ExitCode.INTERNAL_ERROR:
            return pytest.exit.Exception(f"internal error in {node.name}: {node.error}", status)
        if reason := output.get("shouldfail"):
            session.shouldfail = session.shouldfail or reason
        elif (reason := output.get("shouldstop")) or status == pytest.ExitCode.INTERRUPTED:
            session.shouldstop = reason or f"{node.name} was interrupted"
        return None

    def gone(self, node: Node, status: int | None) -> bool:
        """Handle the end of a worker and of all that used its devices. Say whether it failed."""
        worker, has_finished = node.worker, hasattr(node.xdist_node, "workeroutput")
        group, queue = worker.group, worker.queue
        how = node.error or "pytest ended" if has_finished else _death(status, node.error)
        if node.xdist_node and not has_finished:
            self._note_down(node, how)
        if node.is_overdue and not worker.is_ready:
            how = f"it {node.ending}{node.post_mortem.text([])}"
        elif node.ending or (node.is_excused and not node.is_in_case):
            return self._ended_by_us(node)
        has_crashed = (node.is_in_case or not has_finished) and not node.has_exited
        fault = fault_in(node.exit_file, status, node.has_run)
        stacks = node.post_mortem.text([]) if has_crashed or fault else ""
        if node.is_tentative and not worker.is_ready:
            return True
        if not (worker.is_ready or node.has_exited):
            self._false_starts[group] += 1
            text = f"a worker on {group.describe()} ended before any case: {how}"
            self._untold[group].append((node.name, text))
            if _speaks_for_run(node) or group in self._have_started:
                self._tell(group)
        elif (
            has_crashed
            and queue.sent
            and (node.is_in_case or not (queue.has_run or node.has_fault))
        ):
            text = f"worker {node.name!r} crashed while running {node_id_of(queue.sent[0].name)!r}"
            self._outcomes.crash(node, f"{text}: {how}")
        elif has_crashed:
            text = f"a worker on {group.describe()} ended after its last case: {how}{stacks}"
            self._run.fail(node.name, text)
        elif fault and worker.is_ready:
            text = f"a worker failed as it was ending: {fault} {node.error}{stacks}"
            self._run.fail(node.name, text)
        self._crashes += has_crashed
        limit = self._run.config.option.maxworkerrestart
        if limit is not None and self._crashes > int(limit):
            crashed = counted(self._crashes, "worker")
            self._session.shouldfail = f"{crashed} crashed, and --max-worker-restart is {limit}"
        return has_crashed or bool(fault)

    def _ended_by_us(self, node: Node) -> bool:
        if node.is_in_case and (sent := node.worker.queue.sent):
            text = f"accelshard: {node_id_of(sent[0].name)} {node.ending}"
            self._outcomes.crash(node, text, may_rerun=False)
            return True
        if node.worker.is_collector and not node.worker.is_ready:
            self._run.fail(node.name, f"collection {node.ending}{node.post_mortem.text([])}")
        if has_failed := node.is_overdue and not node.is_excused:
            text = f"after its last case, a worker {node.ending}{node.post_mortem.text([])}"
            self._run.fail(node.name, text)
        return has_failed

    def give_up_on(self, group: Group) -> None:
        """Deal with the cases of a group whose workers do not start."""
        groups = self._run.groups
        # A conftest may refuse to start with fewer devices than plain pytest would show it.
        has_too_few = group.base is groups.default or not group.count
        if (
            has_too_few
            and group not in self._have_started
            and (wider := groups.wider(group, False))
        ):
            cause = "".join(text.strip().splitlines()[-1] for _, text in self._untold[group][:1])
            self._run.say(
                f"warning: no worker starts on {group.describe()}, so its cases run one at a time "
                f"with every device: {cause}"
            )
            self._registry.queue(self._registry.take_queued(group), wider)
        else:
            self._tell(group)
            self._outcomes.abandon(group, f"no worker could start on {group.describe()}")


def _speaks_for_run(node: Node) -> bool:
    """Say whether a worker's end may stop the run. One that has yet to collect may lack devices."""
    return node.worker.is_ready or (node.worker.is_collector and not node.is_tentative)


def _death(status: int | None, error: str) -> str:
    """Describe how a worker died. xdist's `error` is the traceback, if Python lived to send one."""
    if status is None or "\n" in error or error.startswith("pytest.exit"):
        return error
    return outcome(status) if status else "exit 0"
