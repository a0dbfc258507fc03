"""The run's dealings with the pool: its workers' leases, and the neighbours that it waits for."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator

from accelshard.needs import WHOLE
from accelshard.pool import GaveUpError, Hint, Waiter
from accelshard.pool.held import HeldLease
from accelshard.pool.ledger import Entry
from accelshard.pool.placement import with_room
from accelshard.pool.schedule import loads_of
from accelshard.pytest_driver.first_lease import count_with_room
from accelshard.pytest_plugin.suite.groups import Group
from accelshard.pytest_plugin.suite.health import Health
from accelshard.pytest_plugin.suite.run import Run
from accelshard.results import history


class Leasing:
    def __init__(self, run: Run, health: Health) -> None:
        self._run, self._pool, self._health = run, run.pool, health
        self._name = os.urandom(6).hex()
        self._waiters: dict[Group, Waiter] = {}
        self._refused: set[Group] = set()  # since the last call of `leave_other_queues`
        self._idle_since: float | None = None
        self._long_held: set[str] = set()  # leases
        self._done_without: dict[str, Entry] = {}  # by device

    def attempt(self, group: Group, rank: int, label: str, only_if_free: bool) -> HeldLease | None:
        """Give a lease, or keep a place in the queue. Raise Error if it can no longer fit."""
        hint = Hint(run=self._name, rank=rank + 1, reserve=group.reserve)
        if group not in self._waiters:
            self._waiters[group] = Waiter(self._pool, group.need, "", hint, for_worker=True)
        waiter = self._waiters[group]
        waiter.label = label
        devices = self._health.without_lost(self._pool.devices())
        if lease := waiter.attempt(devices, only_if_free=only_if_free):
            self._waiters.pop(group).leave()
        else:
            waiter.keep_place()
            self._refused.add(group)
        return lease

    def leave_other_queues(self) -> None:
        """Leave the queue for each group that was not refused a lease since the last call."""
        for group in self._waiters.keys() - self._refused:
            self._waiters.pop(group).leave()
        self._refused = set()

    def is_in_the_way(self, shares: dict[str, int]) -> bool:
        """Say whether anyone on the host waits for room on a device that has these shares."""
        if any(not group.is_serial for group in self._waiters):
            return True
        view = self._pool.view(self._run.groups.devices)
        loads = loads_of(view.leases())
        return any(
            loads.get(device, 0) + ticket.acceptable.get(device, 0) > WHOLE
            for ticket in view.tickets(view.listing.names(view.scope.ticket_kind))
            for device in shares
        )

    def enforce_wait_limit(self, is_running: bool) -> None:
        """Raise Error once nothing has run for longer than --wait."""
        if is_running or not self._waiters:
            self._idle_since = None
            return
        waiter, now = next(iter(self._waiters.values())), time.monotonic()
        if now - (self._idle_since or now) >= self._pool.settings.wait:
            history.record_wait(error := GaveUpError(self._pool, waiter))
            raise error
        if not self._idle_since:
            self._idle_since = now
            self._run.say(waiter.describe())

    # A plain `exec` may be somebody's shell, which ends when they go home.

    def note_neighbours(self) -> None:
        holders = self._pool.view(self._run.groups.devices).holders
        self._long_held = {
            name
            for name, entry in holders.items()
            if not (entry.run or entry.label.startswith(("//", "@")))  # a Bazel test does end
        }

    def count_without_long_held(self, group: Group) -> int:
        """Count the devices that a waiting group could have beside the earlier execs."""
        if not (group.ticket and self._long_held and group in self._waiters):
            return group.count
        view = self._pool.view(self._run.groups.devices)
        leases = [lease for lease in view.leases() if lease.name in self._long_held]
        count = count_with_room(group.ticket, group.candidates, leases)
        roomy = with_room(group.ticket, group.candidates, loads_of(leases))
        for device in group.candidates if count < group.count else ():
            if device not in roomy:
                holder = next(lease for lease in leases if device.id in lease.shares)
                self._done_without[device.title] = view.entries[holder.name]
        return count

    def remarks(self, retries: int, was_collected: bool) -> Iterator[str]:
        if held := self._done_without:
            devices = ", ".join(f"{title} by {e.label} ({e.user})" for title, e in held.items())
            unseen = "" if was_collected else ", and the suite was collected without it"
            yield (
                f"warning: held since this run began, and not waited for: {devices}. "
                f"{retries} {'retry' if retries == 1 else 'retries'} of skipped cases missed "
                f"it{unseen}; --require-all would wait"
            )
