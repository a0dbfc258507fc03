"""The pytest worker policy, driven by pretended workers on a pretended clock."""

import heapq
import itertools
from collections import Counter, defaultdict
from typing import NamedTuple

from accelshard.devices.simulation import simulate
from accelshard.needs import ALL, WHOLE, Need
from accelshard.pool.placement import place, ticket_for
from accelshard.pytest_plugin.suite.groups import Group
from accelshard.pytest_plugin.suite.policy import Policy, StartCost, Worker
from accelshard.pytest_plugin.suite.queues import QueuedCase

SLOT, HALF = Need(), Need(memory_share=WHOLE // 2)
PAIR, FOUR = Need(gpus=2, exclusive=True), Need(gpus=4, exclusive=True)
_REVIEW_SECONDS, _EXIT_SECONDS = 0.25, 0.1


class Fake(NamedTuple):
    """A case."""

    file: str
    seconds: float
    need: Need = SLOT
    estimate: float | None = None
    block: str = ""
    fixtures: tuple = ()
    skips: bool = False  # unless it has every device
    crashes: bool = False


class Ran(NamedTuple):
    number: int  # of the case
    worker: Worker
    start: float
    end: float


class FakeRun:
    """Four devices. The run begins as its collector starts."""

    def __init__(self, cases, cap, start=0.5, per_file=0.0, slots=4):
        self.cases, self.cap, self.now = cases, cap, 0.0
        self.ran, self.started, self.retired = [], {}, {}  # the last two give times, by worker
        self.held = Counter()  # by others on the host
        self._devices, self._slots = simulate("4xh100"), slots
        self._events, self._order, self._running = [], itertools.count(), set()
        self._groups = {need: self._group(need) for need in dict.fromkeys(c.need for c in cases)}
        self.default = self._groups.setdefault(SLOT, self._group(SLOT))
        self.serial = self._group(Need(gpus=ALL), is_serial=True)
        self.serial.must_collect = True
        self.policy = Policy([self.serial, *self._groups.values()], cap, self)
        self._cost = StartCost(start, {case.file: per_file for case in cases})
        self._is_queued = False

    def _group(self, need, **fields):
        need = need.replace(slots_per_device=self._slots)
        return Group(need, ticket_for(need, self._devices), self._devices, **fields)

    def after(self, seconds, action, *arguments):
        heapq.heappush(self._events, (self.now + seconds, next(self._order), action, arguments))

    def queue_cases(self):
        """Called before `play`, this stands for an earlier run's collection."""
        self._is_queued, self.policy.cost = True, self._cost
        queued = defaultdict(list)
        for number, case in enumerate(self.cases):
            block = case.block or str(number)
            fields = str(number), case.file, number, block, case.estimate, case.fixtures
            queued[group := self._groups[case.need]].append(QueuedCase(*fields))
            group.longest = max(group.longest, case.estimate or 0)
        for group, cases in queued.items():
            group.queues.add(cases)
        return self

    def play(self, unasked=0):
        self.policy.review(self.now, {self.default: unasked})
        while self.policy.workers or self.policy.has_work:
            assert self.now < 5000, "the run never ends"
            if self._events and self._events[0][0] <= self.now + _REVIEW_SECONDS:
                self.now, _, action, arguments = heapq.heappop(self._events)
                action(*arguments)
            else:
                self.now += _REVIEW_SECONDS
            self.policy.review(self.now)
        return self

    def cases_of(self, worker):
        return [each.number for each in self.ran if each.worker is worker]

    # What the policy asks for.

    def lease(self, group, _rank):
        loads = sum((Counter(worker.shares) for worker in self.policy.workers), self.held)
        chosen = place(group.ticket, self._devices, loads)
        return Worker(group, group.ticket.shares_on(chosen)) if chosen else None

    def start(self, worker):
        self.started[worker] = self.now
        files = self._cost.by_file if worker.queue.files is None else worker.queue.files
        self.after(self._cost.fixed + self._cost.of_files(files), self._ready, worker)

    def send(self, worker, _cases):
        self.after(0, self._go_on, worker)

    def shut_down(self, worker):
        self.retired[worker] = self.now
        self.after(0, self._go_on, worker)

    # What a worker does.

    def _ready(self, worker):
        worker.is_ready = True
        if worker.is_collector:
            self.serial.must_collect = False
            if not self._is_queued:
                self.queue_cases()
        self._go_on(worker)

    def _go_on(self, worker):
        if worker in self._running or not worker.is_ready:
            return
        if worker.queue.sent:
            self._running.add(worker)
            case = self.cases[worker.queue.sent[0].place]
            assert worker.queue.files is None or case.file in worker.queue.files
            skips = case.skips and not worker.group.is_serial
            self.after(0.001 if skips else case.seconds, self._end, worker, skips, self.now)
        elif worker.is_leaving:
            self._running.add(worker)
            self.after(_EXIT_SECONDS, self.policy.remove, worker)

    def _end(self, worker, skips, began):
        number = worker.queue.sent[0].place
        if not skips:
            self.ran.append(Ran(number, worker, began, self.now))
        if self.cases[number].crashes and not skips:
            self.policy.retire(worker)
            worker.queue.sent.popleft()
            self.policy.remove(worker)
            return
        if len(worker.queue.sent) == 1:
            worker.is_asking = True
            self.policy.feed(worker, self.now)
        case = worker.group.queues.finish(worker.queue, self.now - began, self.now)
        if skips:
            self.serial.queues.add([case])
        worker.is_asking = False
        self._running.remove(worker)
        self.policy.feed(worker, self.now)
        self._go_on(worker)
