"""Which crew gets a worker next, and who is retired to make room for it.

The order is the scheduler's. A crew's seniors are the workers of crews before it, and its own.
"""

from __future__ import annotations

import os
import time
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Protocol

from accelshard.base.errors import Error
from accelshard.devices import Device
from accelshard.needs import WHOLE
from accelshard.pool import GaveUpError, Hint, Pool, Waiter
from accelshard.pool.held import HeldLease
from accelshard.pool.placement import Ticket, best_of, place
from accelshard.pytest_plugin.suite.crews import Crew, Crews, Worker
from accelshard.results import history


class Employer(Protocol):
    def next_label(self) -> str: ...
    def hire(self, crew: Crew, lease: HeldLease | None) -> None: ...
    def abandon(self, crew: Crew, reason: str) -> None: ...
    def say(self, text: str) -> None: ...


class Staffing:
    def __init__(self, pool: Pool, crews: Crews, cap: int, employer: Employer) -> None:
        self._pool, self._crews, self._cap, self._employer = pool, crews, cap, employer
        self._run = os.urandom(6).hex()
        self._waiters: dict[Crew, Waiter] = {}
        self._idle_since: float | None = None
        # Of one review: the workers for which room is being made.
        self._promised: list[dict[str, int]] = []

    def review(self, wanted: Callable[[Crew], int]) -> None:
        """Raises Error once the run has been without a worker for longer than --wait."""
        ranked = sorted(self._crews.all, key=lambda crew: crew.precedence)
        self._promised = []
        try:
            for rank, crew in enumerate(ranked):
                if not (wanted(crew) and self._staff(crew, ranked[: rank + 1], wanted)):
                    self._leave_queue(crew)
            self._mind_the_wait()
        except OSError as error:
            raise self._pool.ledger.state.unusable(error) from None

    def leave_queues(self) -> None:
        for crew in list(self._waiters):
            self._leave_queue(crew)

    def _leave_queue(self, crew: Crew) -> None:
        if waiter := self._waiters.pop(crew, None):
            waiter.leave()

    def _staff(self, crew: Crew, up_to_it: list[Crew], wanted: Callable[[Crew], int]) -> bool:
        """Gives whether the crew keeps a place in the pool's queue."""
        devices = self._pool.devices() if crew.ticket else []
        try:
            ticket = self._pool.ticket(crew.need, devices, crew.reserve) if crew.ticket else None
        except Error as error:  # a device was lost during the run
            if not crew.workers:
                self._employer.abandon(crew, error.cause)
            return False
        hint = Hint(run=self._run, rank=len(up_to_it), reserve=crew.reserve)
        while not self._promised and self._hire(crew, ticket, devices, hint):
            if not wanted(crew):
                return False

        seniors = [worker.shares for each in up_to_it for worker in each.workers] + self._promised
        if not self._has_room(ticket, devices, seniors):
            return False  # in the queue, it would keep devices from others for this run's sake
        neighbours = []
        if ticket:
            waiter = self._waiter(crew, hint)
            waiter.look(devices)
            waiter.keep_place()
            ours = {worker.lease.own.name for worker in self._crews.workers if worker.lease}
            neighbours = [lease.shares for lease in waiter.leases() if lease.name not in ours]
        juniors = [w for w in self._crews.workers if w.crew not in up_to_it and not w.is_leaving]
        for _ in range(min(crew.vacancies, self._cap - len(seniors))):
            staying = _loads([*neighbours, *seniors])
            if (shares := _clear_a_place(ticket, devices, staying, juniors)) is None:
                break
            seniors.append(shares)
            self._promised.append(shares)
            while len(seniors) + len(juniors) > self._cap:
                juniors.pop().retire()
        return bool(ticket)

    def _hire(self, crew: Crew, ticket: Ticket | None, devices: list[Device], hint: Hint) -> bool:
        workers = self._crews.workers
        if not self._has_room(ticket, devices, [worker.shares for worker in workers]):
            return False
        lease = None
        if ticket:
            # Inside another lease, one worker is always let in, and more only if they fit.
            lease = self._waiter(crew, hint).attempt(devices, only_if_free=bool(workers))
            if not lease:
                return False
            self._leave_queue(crew)
        self._employer.hire(crew, lease)
        return True

    def _has_room(
        self, ticket: Ticket | None, devices: list[Device], taken: list[dict[str, int]]
    ) -> bool:
        return len(taken) < self._cap and (
            not ticket or bool(place(ticket, devices, _loads(taken)))
        )

    def _waiter(self, crew: Crew, hint: Hint) -> Waiter:
        if crew not in self._waiters:
            self._waiters[crew] = Waiter(self._pool, crew.need, "", hint, for_worker=True)
        self._waiters[crew].label = self._employer.next_label()
        return self._waiters[crew]

    def _mind_the_wait(self) -> None:
        if self._crews.workers or not self._waiters:
            self._idle_since = None
            return
        waiter = next(iter(self._waiters.values()))
        now = time.monotonic()
        if now - (self._idle_since or now) >= self._pool.settings.wait:
            history.record_wait(error := GaveUpError(self._pool, waiter))
            raise error
        if not self._idle_since:
            self._idle_since = now
            self._employer.say(waiter.describe())


def _loads(shares: Iterable[dict[str, int]]) -> dict[str, int]:
    loads: Counter[str] = Counter()
    for each in shares:
        loads.update(each)
    return loads


def _clear_a_place(
    ticket: Ticket | None, devices: list[Device], staying: dict[str, int], juniors: list[Worker]
) -> dict[str, int] | None:
    """Retire the fewest juniors that let the ticket in. None if that would not be enough."""
    if not ticket:
        return {}

    def loads_now() -> dict[str, int]:
        return _loads([staying, *(worker.shares for worker in juniors)])

    def fits(device: Device, loads: dict[str, int]) -> bool:
        return loads.get(device.id, 0) + ticket.acceptable[device.id] <= WHOLE

    possible = [device for device in ticket.candidates(devices) if fits(device, staying)]
    chosen = place(ticket, devices, loads_now()) or best_of(ticket.count, possible, loads_now())
    for device in chosen:
        while not fits(device, loads_now()):
            last_hired = [worker for worker in juniors if device.id in worker.shares][-1]
            juniors.remove(last_hired)
            last_hired.retire()
    return ticket.shares_on(chosen) if chosen else None
