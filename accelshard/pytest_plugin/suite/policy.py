"""Which worker starts, runs a case, waits or retires. There is no I/O here, and no clock.

1. Groups get workers in the order of their rank, as seats and room on the devices allow.
2. A worker is added only if it will take over more work than its start costs.
3. A worker keeps running its group's cases until none is left for it.
4. A serial group's worker then stays for the cases that may yet come, unless it is in the way.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Protocol

from accelshard.needs import WHOLE
from accelshard.pool.placement import place
from accelshard.pool.schedule import Lease, loads_of, precedence
from accelshard.pytest_plugin.suite.groups import Group, Role
from accelshard.pytest_plugin.suite.queues import QueuedCase, WorkerQueue
from accelshard.results import periods

_SECONDS_FOR_SPARE_FILES = 1.0  # which a worker collects so that it can steal their cases
_NEARLY_FULL = 0.99  # since slots are rounded down
# Where groups are hindered in different ways, the first of these counts.
_CAUSES = (
    periods.OTHER_RUNS,
    periods.DEVICES_FULL,
    periods.JOB_LIMIT,
    periods.NO_ROOM,
    periods.SERIAL,
    periods.TIED,
    periods.STARTING,
)


@dataclass(eq=False)
class Worker:
    group: Group
    shares: dict[str, int]
    queue: WorkerQueue = field(default_factory=lambda: WorkerQueue(0))
    is_collector: bool = False  # it says what the suite is
    is_ready: bool = False  # it has collected
    is_asking: bool = False  # its running case is ending, and it must know the next
    is_leaving: bool = False

    @property
    def is_idle(self) -> bool:
        is_staying = self.group.is_serial and self.is_ready and not self.is_leaving
        return is_staying and not (self.queue.sent or self.group.queues)


@dataclass
class StartCost:
    """What a worker takes to start, in seconds."""

    fixed: float = 0.0
    by_file: dict[str, float] = field(default_factory=dict)

    def of_files(self, files: Iterable[str]) -> float:
        return sum(self.by_file.get(file, 0) for file in files)


class Executor(Protocol):
    """What carries out the policy's decisions."""

    def lease(self, group: Group, rank: int) -> Worker | None:
        """Give a worker that has its devices, or else keep the group's place in the queue."""

    def start(self, worker: Worker) -> None: ...

    def send(self, worker: Worker, cases: list[QueuedCase]) -> None:
        """Send a worker cases. With none, let it end its running one without knowing the next."""

    def shut_down(self, worker: Worker) -> None:
        """Let it exit once it has run all that it was sent."""


class Policy:
    def __init__(self, groups: list[Group], cap: int, executor: Executor) -> None:
        self.workers: list[Worker] = []
        self.cost = StartCost()
        self.expects_more = False  # cases that have ended may yet be queued again
        self.awaits_all_workers = False  # the next case waits until those that start are ready
        self._groups, self._cap, self._executor = groups, cap, executor
        self._causes: set[str] = set()  # why the last review started no more workers

    @property
    def has_work(self) -> bool:
        return any(group.queues or group.must_collect for group in self._groups)

    @property
    def hindrance(self) -> str:
        """The main reason that no more cases are running, as the cause of a period."""
        if not self.has_work:
            return (
                periods.LAST_TESTS if any(w.queue.sent for w in self.workers) else periods.CLOSING
            )
        if any(not (worker.is_ready or worker.is_leaving) for worker in self.workers):
            return periods.STARTING
        return next((cause for cause in _CAUSES if cause in self._causes), periods.NO_ROOM)

    def review(self, now: float, unasked: dict[Group, int] | None = None) -> None:
        """Start the workers that are wanted, and `unasked` ones, which have no cases yet."""
        promised: list[Worker] = []  # those whose room is being freed
        longest = max(group.longest for group in self._groups)
        self._causes = set()
        for rank, group in enumerate(sorted(self._groups, key=lambda g: _rank(g, longest))):
            added: list[Worker] = []
            seats = self._free_seats(group, [*self._staying(), *promised])
            for _ in range(
                min(seats, (unasked or {}).get(group) or self._wanted(group, now, seats))
            ):
                present = [*self.workers, *promised]
                if self._free_seats(group, present) and _room(group, present) is not None:
                    if not (worker := self._executor.lease(group, rank)):
                        self._causes.add(periods.OTHER_RUNS)
                        break
                    self.workers.append(worker)
                    added.append(worker)
                elif (shares := _room(group, [*self._staying(), *promised])) is not None:
                    self._causes.add(periods.STARTING)  # one worker is giving way to another
                    self._make_room(group, promised)
                    promised.append(Worker(group, shares))
            self._start(group, added, now)
        self.feed_all(now)

    def _staying(self) -> list[Worker]:
        gone_soon = (w for w in self.workers if w.is_idle or (w.is_leaving and not w.queue.sent))
        return list(set(self.workers).difference(gone_soon))

    def _free_seats(self, group: Group, workers: list[Worker]) -> int:
        """Count the workers that a group may add. A serial one's are outside the cap."""
        if group.is_serial:
            return int(not any(worker.group is group for worker in workers))
        return self._cap - sum(not worker.group.is_serial for worker in workers)

    def _wanted(self, group: Group, now: float, most: int) -> int:
        queues = group.queues
        if self._lacks_collector(group):
            return 1
        if not queues:
            return 0
        staying = self._staying()
        if not most or _room(group, staying) is None:
            self._causes.add(_obstacle(group, staying, has_seat=bool(most)))
            return 0
        if group.is_single_use:
            return len({case.block for case in queues.unassigned})
        files = {case.file for case in queues}
        start = self.cost.fixed + self.cost.of_files(files) / (len(queues.members) + most)
        wanted = queues.helpers_wanted(start, now, most)
        if wanted and queues.has_work_for(WorkerQueue(now + start), now):
            return wanted
        self._causes.add(periods.TIED if wanted else periods.STARTING)
        return int(queues.has_orphans())

    def _lacks_collector(self, group: Group) -> bool:
        collectors = (w for w in self.workers if w.is_collector and not w.is_ready)
        return group.must_collect and not any(collectors)

    def _make_room(self, group: Group, promised: list[Worker]) -> None:
        idle = [worker for worker in self.workers if worker.is_idle]
        if _room(group, [*idle, *self._staying(), *promised]) is None:
            for worker in idle:
                self.retire(worker)

    def _start(self, group: Group, workers: list[Worker], now: float) -> None:
        queues = group.queues
        queues.members += [worker.queue for worker in workers]
        for worker in workers:
            worker.queue.free_at = now + self.cost.fixed
        for worker in workers:
            if self._lacks_collector(group):
                worker.is_collector = True
                worker.queue.free_at += self.cost.of_files(self.cost.by_file)
            elif queues:
                queues.refill(worker.queue, now, 1 if group.is_single_use else None)
                worker.queue.files = self._files_for(worker)
        for worker in workers:
            self._executor.start(worker)

    def _files_for(self, worker: Worker) -> set[str] | None:
        group, own = worker.group, worker.queue.waiting
        if any(case.needs_all_files for case in own):
            return None
        if group.is_single_use:
            return {case.file for case in own}
        if group.is_serial and group.share < WHOLE:  # any case that has yet to end may come
            files = {case.file for other in self._groups for case in other.queues}
            return files.union(case.file for other in self.workers for case in other.queue.sent)
        files, all_files = {case.file for case in own}, {case.file for case in group.queues}
        are_cheap = self.cost.of_files(all_files - files) <= _SECONDS_FOR_SPARE_FILES
        return all_files if are_cheap or not own else files

    def feed_all(self, now: float) -> None:
        for worker in sorted(self.workers, key=lambda worker: not worker.group.is_serial):
            self.feed(worker, now)

    def feed(self, worker: Worker, now: float) -> None:
        if worker.is_leaving or not worker.is_ready:
            return
        group, queue = worker.group, worker.queue
        wants_one = len(queue.sent) <= worker.is_asking
        was_asking, worker.is_asking = worker.is_asking and wants_one, False
        has_seat = self._has_seat(worker)
        cases = group.queues.next_batch(queue, now, wants_one) if has_seat else []
        if cases:
            self.awaits_all_workers = False
            self._executor.send(worker, cases)
        if cases or not has_seat or not wants_one:
            is_done = not (group.is_serial or group.queues)
        else:
            is_done = not self._may_get_more(worker)
        if is_done or (cases and group.is_single_use):
            self.retire(worker)
        elif was_asking and not cases:
            self._executor.send(worker, [])

    def _has_seat(self, worker: Worker) -> bool:
        """Say whether it may run a case. Serial cases go first, since they cannot be shared out."""
        if self.awaits_all_workers and not all(w.is_ready or w.is_leaving for w in self.workers):
            return False
        busy = [other for other in self.workers if other.queue.sent and other is not worker]
        if worker.group.is_serial:
            return len(busy) < self._cap and not any(other.group.is_serial for other in busy)
        serial = [other for other in self.workers if other.group.is_serial and other.is_ready]
        is_kept = any(o.queue.sent or (o.group.queues and not o.is_leaving) for o in serial)
        return sum(not other.group.is_serial for other in busy) + is_kept < self._cap

    def _may_get_more(self, worker: Worker) -> bool:
        if not worker.group.is_serial:  # one that was started unasked waits to hear of the suite
            is_collecting = any(other.is_collector and not other.is_ready for other in self.workers)
            return is_collecting and worker.queue.files is None and not worker.queue.has_run
        others_run = any(other.queue.sent for other in self.workers if other is not worker)
        return not worker.group.queues and (others_run or self.has_work or self.expects_more)

    def retire(self, worker: Worker) -> None:
        if not worker.is_leaving:
            worker.is_leaving = True
            if owed := worker.group.queues.close(worker.queue):
                self._executor.send(worker, owed)
            self._executor.shut_down(worker)

    def remove(self, worker: Worker) -> None:
        """Forget a worker that has gone. What it was sent, and did not run, goes to another."""
        self.retire(worker)
        self.workers.remove(worker)
        worker.group.queues.add(list(worker.queue.sent))


def _rank(group: Group, longest: float) -> tuple[int, tuple[int, float, int]]:
    """Give the key by which groups get workers, lowest first."""
    if group.must_collect or group.role is Role.FAILED_FIRST:
        return -1 - group.must_collect, precedence(group.ticket, 0)
    if group.role is Role.OUT_OF_MEMORY or (group.is_serial and group.share == WHOLE):
        return 1, precedence(group.ticket, 0)  # more may come, and each start would stop the rest
    # Among cases of about one length, large shares go first, since small ones fill their gaps.
    seconds = float("inf") if group.is_serial else min(2 * group.longest, longest)
    return 0, precedence(group.ticket, seconds)


def _obstacle(group: Group, workers: list[Worker], has_seat: bool) -> str:
    """Say what keeps a group from having another worker beside these."""
    leased = sum(share for worker in workers for share in worker.shares.values())
    if group.candidates and leased > _NEARLY_FULL * WHOLE * len(group.candidates):
        return periods.DEVICES_FULL
    if has_seat:
        return periods.NO_ROOM
    return periods.SERIAL if group.is_serial else periods.JOB_LIMIT


def _room(group: Group, workers: list[Worker]) -> dict[str, int] | None:
    """Give the shares that another of the group's workers could have beside these, if any."""
    if not group.ticket:
        return {}
    loads = loads_of([Lease(shares=worker.shares) for worker in workers])
    chosen = place(group.ticket, group.candidates, loads)
    return group.ticket.shares_on(chosen) if chosen else None
