"""The part of a host's history that a report is about."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace

from accelshard.errors import Error
from accelshard.pool import history
from accelshard.pool.history import PastLease, PastRun, PastWait, Roster
from accelshard.statedir import StateDir

Event = PastLease | PastWait | PastRun


def _start(event: Event) -> float:
    return event.started


@dataclass(frozen=True)
class Past:
    """Each list is in order of starting."""

    leases: list[PastLease]
    waits: list[PastWait]
    runs: list[PastRun]
    rosters: dict[str, list[Roster]]  # by lease

    @staticmethod
    def read(state: StateDir) -> Past:
        rosters = defaultdict(list)
        for roster in history.read(state, Roster):
            rosters[roster.lease].append(roster)
        ends_last = sorted(history.read(state, PastRun), key=lambda run: run.status is not None)
        last_words = {(run.uid, run.run): run for run in ends_last}
        return Past(
            leases=sorted(history.read(state, PastLease), key=_start),
            waits=sorted(history.read(state, PastWait), key=_start),
            runs=sorted(last_words.values(), key=_start),
            rosters=dict(rosters),
        )

    @property
    def events(self) -> list[Event]:
        events: list[Event] = [*self.runs, *self.leases, *self.waits]
        return sorted(events, key=_start)

    def only(self, is_wanted: Callable[[Event], bool]) -> Past:
        return replace(
            self,
            leases=[lease for lease in self.leases if is_wanted(lease)],
            waits=[wait for wait in self.waits if is_wanted(wait)],
            runs=[run for run in self.runs if is_wanted(run)],
        )

    def of_run(self, name: str) -> Past:
        narrowed = self.only(lambda event: bool(name) and event.run == name)
        if not narrowed.events:
            raise Error(
                f"--run: {name[:80]!r} is not in this host's history",
                "give `last`, or a run that `accelshard report` lists",
            )
        return narrowed

    def of_last_run_here(self) -> Past:
        """By its folder too, since the jobs of a CI host are often all one user's."""
        here = os.geteuid(), history.current_place()
        starts: dict[str, float] = {}
        for event in self.events:
            if event.run and (event.uid, event.place) == here:
                starts.setdefault(event.run, event.started)
        if not starts:
            raise Error(
                "--run last: you have started no run in this folder",
                "go to where it was started, or give a run that `accelshard report` lists; "
                "for tests that plain Bazel ran, use --user and --since",
            )
        return self.of_run(max(starts, key=starts.__getitem__))
