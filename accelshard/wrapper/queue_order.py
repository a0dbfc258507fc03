"""When a planned test joins the queue, and at what rank.

Tests that take whole devices should go first, since shares have to drain for them. But Bazel starts
tests in a race, and much out of order if it has yet to build or analyse them.
"""

from __future__ import annotations

from accelshard.base.errors import Error
from accelshard.base.statedir import host_time, pause
from accelshard.needs import WHOLE
from accelshard.pool.ledger import LEASE, NESTED, NESTED_TICKET, TICKET, Entry, Ledger
from accelshard.wrapper.plan_file import Assignment, Heading
from accelshard.wrapper.shared_journal import Arrival, SharedJournal

_LULL, _LONGEST_GATHERING = 1.0, 5.0
_LOOK_INTERVAL = 0.1
_DEFERRED = 1 << 24  # added to a rank, it is past every other


class QueueOrder:
    def __init__(self, heading: Heading, assignment: Assignment, journal: SharedJournal) -> None:
        self._heading, self._assignment, self._journal = heading, assignment, journal

    def await_rank(self) -> int:
        assignment = self._assignment
        self._journal.add(Arrival(rank=assignment.rank, time=host_time()))
        while assignment.leaders and self._should_await_wider_tests():
            pause(_LOOK_INTERVAL)
        # At the end of a run the narrowest go first, since they need the fewest devices to drain.
        return assignment.rank + _DEFERRED * assignment.whole_devices * self._should_defer()

    def _should_await_wider_tests(self) -> bool:
        """Wait for wider tests to queue first. Cached ones never arrive, so stop at a lull."""
        arrivals, now = self._journal.arrivals(), host_time()
        if not arrivals or now > min(
            arrivals[0].time + _LONGEST_GATHERING, arrivals[-1].time + _LULL
        ):
            return False
        # It takes a wrapper a moment more to join the queue.
        queued = {arrival.rank for arrival in arrivals if arrival.time < now - _LOOK_INTERVAL}
        return not (queued >= set(range(self._assignment.leaders)) or self._have_shares_begun())

    def _should_defer(self) -> bool:
        """Say whether a wide test has come so late that it goes last, when devices drain anyway."""
        most = self._heading.most_deferred
        if not (most and self._assignment.whole_devices and self._have_shares_begun()):
            return False
        return sum(ticket.rank >= _DEFERRED for ticket in self._own(TICKET, NESTED_TICKET)) < most

    def _have_shares_begun(self) -> bool:
        return any(min(lease.shares.values()) < WHOLE for lease in self._own(LEASE, NESTED))

    def _own(self, *kinds: str) -> list[Entry]:
        try:
            ledger = Ledger(self._journal.state())
            entries = [entry for kind in kinds for entry in ledger.live(kind).values()]
        except (OSError, Error):
            return []  # the request for a lease will say what is wrong
        return [entry for entry in entries if entry.run == self._heading.run and entry.shares]
