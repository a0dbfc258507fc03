"""Which of a group's workers runs which case. There is no I/O here, and no clock.

1. A worker with an empty queue takes its fair part of the unassigned cases, in whole files.
2. When none is left, it steals the far end of the longest queue, if that saves time.
3. It is sent one case at a time, or a batch of quick ones.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

_GUESSED_SECONDS = 1.0
_WORTH_CUTTING_A_FILE = 0.5  # seconds saved, beyond what its fixtures take to build again
# Quick cases are sent to a worker in batches, from which no other worker can steal.
_MOST_SENT, _BATCH_SECONDS = 16, 0.1


@dataclass(eq=False, slots=True)
class QueuedCase:
    name: str
    file: str
    place: int  # in the order of collection
    block: str  # the cases of one block go to one worker
    estimate: float | None = None
    fixtures: tuple[str, ...] = ()  # those built once for a file or a class
    needs_all_files: bool = False  # a worker that collected only some did not have it


@dataclass(eq=False)
class WorkerQueue:
    """The cases that are set aside for one worker, and those that it has been sent."""

    free_at: float  # when it will have started, or when its running case began
    files: set[str] | None = None  # those that it collects, if not all
    sent: deque[QueuedCase] = field(default_factory=deque)  # the first is running
    waiting: deque[QueuedCase] = field(default_factory=deque)
    begun: set[str] = field(default_factory=set)  # blocks
    built: set[str] = field(default_factory=set)  # fixtures
    has_run: bool = False

    def can_run(self, block: list[QueuedCase]) -> bool:
        files = self.files
        return files is None or all(c.file in files and not c.needs_all_files for c in block)


class Queues:
    """A group's cases, in a queue for each worker, with work stealing."""

    def __init__(self) -> None:
        self.unassigned: list[QueuedCase] = []
        self.members: list[WorkerQueue] = []  # of the workers that take more cases
        self.guess = _GUESSED_SECONDS  # for a case that has no estimate
        self._timed, self._seconds = 0, 0.0
        self._setups: dict[str, float] = {}  # by file

    def __bool__(self) -> bool:
        return bool(self.unassigned) or any(member.waiting for member in self.members)

    def __iter__(self) -> Iterator[QueuedCase]:
        yield from self.unassigned
        for member in self.members:
            yield from member.waiting

    def add(self, cases: list[QueuedCase]) -> None:
        self.unassigned += cases
        known = [case.estimate for case in cases if case.estimate is not None]
        if known and not self._timed:
            self.guess = sum(known) / len(known)

    def remove(self, cases: set[QueuedCase]) -> None:
        self.unassigned = [case for case in self.unassigned if case not in cases]
        for member in self.members:
            member.waiting = deque(case for case in member.waiting if case not in cases)

    def refill(self, queue: WorkerQueue, now: float, most_blocks: int | None = None) -> bool:
        if self.unassigned and not queue.waiting:
            blocks = [block for block in _blocks(self.unassigned) if queue.can_run(block)]
            taken = blocks[:most_blocks] if most_blocks else self._fair_part(blocks)
            self._move([case for block in taken for case in block], queue)
        if not queue.waiting and queue.free_at > now:
            self._level(queue, now)
        if not queue.waiting:
            self._move(self._to_steal(queue, now), queue)
        return bool(queue.waiting)

    def next_batch(self, queue: WorkerQueue, now: float, wants_one: bool) -> list[QueuedCase]:
        """Give the cases to send now: one if it `wants_one`, and any that it will soon reach."""
        before = len(queue.sent)
        if not before:
            queue.free_at = now
        if wants_one and self.refill(queue, now):
            queue.sent.append(queue.waiting.popleft())
        if queue.has_run and 0 < len(queue.sent) <= _MOST_SENT // 2:
            room = _BATCH_SECONDS - self._length(queue.sent)
            while queue.waiting and len(queue.sent) < _MOST_SENT:
                if (room := room - self._length([queue.waiting[0]])) < 0:
                    break
                queue.sent.append(queue.waiting.popleft())
        batch = list(queue.sent)[before:]
        queue.begun.update(case.block for case in batch)
        return batch

    def finish(self, queue: WorkerQueue, seconds: float, now: float) -> QueuedCase:
        case = queue.sent.popleft()
        queue.free_at, queue.has_run = now, True
        if queue.built.issuperset(case.fixtures):
            self._timed += 1
            self._seconds += seconds
            self.guess = self._seconds / self._timed
        else:
            queue.built.update(case.fixtures)
            self._setups[case.file] = max(seconds, self._setups.get(case.file, 0))
        return case

    def close(self, queue: WorkerQueue) -> list[QueuedCase]:
        """Take back a worker's queue. Gives the cases that it must still be sent."""
        owed = [case for case in queue.waiting if case.block in queue.begun]
        queue.sent.extend(owed)
        self.unassigned += [case for case in queue.waiting if case.block not in queue.begun]
        queue.waiting.clear()
        self.members.remove(queue)
        return owed

    def has_orphans(self) -> bool:
        """Say whether there is a case that none of the workers has collected."""
        blocks = _blocks(self.unassigned)
        return not all(any(member.can_run(block) for member in self.members) for block in blocks)

    def helpers_wanted(self, start_seconds: float, now: float, most: int) -> int:
        """Count the new workers that would each take over more work than its start costs."""
        waiting = list(self)
        most = min(most, len({case.block for case in waiting}))
        seconds = self._length(waiting) + sum(self._backlog(each, now) for each in self.members)
        for added in range(most):
            if (count := len(self.members) + added) and seconds / count <= 2 * start_seconds:
                return added
            seconds += start_seconds
        return most

    def has_work_for(self, newcomer: WorkerQueue, now: float) -> bool:
        return bool(self.unassigned or self._to_steal(newcomer, now))

    def _move(self, cases: list[QueuedCase], queue: WorkerQueue) -> None:
        if cases:
            self.remove(set(cases))
            queue.waiting.extend(sorted(cases, key=lambda case: case.place))

    def _fair_part(self, blocks: list[list[QueuedCase]]) -> list[list[QueuedCase]]:
        if sum(not member.waiting for member in self.members) < 2:
            return blocks
        by_file: dict[str, list[QueuedCase]] = defaultdict(list)
        for block in blocks:
            by_file[block[0].file] += block
        room = self._length(self) / len(self.members)
        taken: list[list[QueuedCase]] = []
        for file in sorted(by_file.values(), key=self._length, reverse=True):
            if not taken or self._length(file) < 2 * room:
                taken.append(file)
                room -= self._length(file)
        return taken

    def _level(self, newcomer: WorkerQueue, now: float) -> None:
        """Relieve every long queue at once, if workers lack the files to steal freely later."""
        waiting = list(self)
        if all(member.can_run(waiting) for member in self.members):
            return
        ends = {each: self._end(each, now) for each in self.members}
        mean = sum(ends.values()) / len(ends)
        for owner in sorted(ends, key=lambda owner: -ends[owner]):
            if (surplus := min(ends[owner] - mean, mean - self._end(newcomer, now))) > 0:
                self._move(self._far_end(owner, newcomer, 2 * surplus, now), newcomer)

    def _end(self, queue: WorkerQueue, now: float) -> float:
        return self._backlog(queue, now) + self._length(queue.waiting)

    def _to_steal(self, thief: WorkerQueue, now: float) -> list[QueuedCase]:
        """Choose the cases that a worker had best take from another."""
        owners = [member for member in self.members if member.waiting]
        ends = {owner: self._end(owner, now) for owner in owners}
        # A case that is ending asks for the next, so a thief has only its start to wait for.
        delay = max(0, thief.free_at - now)
        for owner in sorted(owners, key=lambda owner: -ends[owner]):
            if cases := self._far_end(owner, thief, ends[owner] - delay, now):
                return cases
        return []

    def _far_end(
        self, owner: WorkerQueue, thief: WorkerQueue, lead: float, now: float
    ) -> list[QueuedCase]:
        taken: list[list[QueuedCase]] = []
        length = 0.0
        for block in reversed(_blocks(owner.waiting)):
            is_free = block[0].block not in owner.begun and thief.can_run(block)
            if is_free and 2 * length + self._length(block) < lead:
                taken.append(block)
                length += self._length(block)
        cases = [case for block in taken for case in block]
        files_kept = {case.file for case in {*owner.sent, *owner.waiting}.difference(cases)}
        whole_files = [b for b in taken if files_kept.isdisjoint(case.file for case in b)]
        # Until a file's fixtures have been built once, they may be all of its time so far.
        so_far = max(now - owner.free_at, self._length(list(owner.sent or owner.waiting)[:1]))
        built_again = {case.file for case in cases if case.fixtures} & files_kept
        cost = sum(self._setups.get(file, so_far) for file in built_again)
        if lead - length >= _WORTH_CUTTING_A_FILE + cost:
            return cases
        return [case for block in whole_files for case in block]

    def _length(self, cases: Iterable[QueuedCase]) -> float:
        return sum(self.guess if case.estimate is None else case.estimate for case in cases)

    def _backlog(self, queue: WorkerQueue, now: float) -> float:
        """Estimate the seconds until a worker has started, or has run what it was sent.

        A case that is overdue is expected to run on for as long as it is late.
        """
        if not queue.sent:
            return max(0, queue.free_at - now)
        running, *others = queue.sent
        return abs(self._length([running]) - (now - queue.free_at)) + self._length(others)


def _blocks(cases: Iterable[QueuedCase]) -> list[list[QueuedCase]]:
    blocks = defaultdict(list)
    for case in cases:
        blocks[case.block].append(case)
    return list(blocks.values())
