"""The part of a host's history that a report is about."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace

from accelshard.base.errors import Error
from accelshard.base.statedir import StateDir
from accelshard.results import history
from accelshard.results.history import PastCases, PastLease, PastRun, PastWait
from accelshard.results.omissions import Omissions, stored_in

Event = PastLease | PastWait | PastRun


def _start(event: Event) -> float:
    return event.started


@dataclass(frozen=True)
class History:
    """The leases, waits and runs of a host, each in order of starting."""

    leases: list[PastLease]
    waits: list[PastWait]
    runs: list[PastRun]
    case_records: dict[str, list[PastCases]]  # by lease
    all_leases: list[PastLease]  # with those that the report is not about
    of_jobs: Omissions | None = None  # in a results folder, whose runs are parts of one

    @staticmethod
    def read(state: StateDir) -> History:
        case_records = defaultdict(list)
        for case_record in history.read(state, PastCases):
            case_records[case_record.lease].append(case_record)
        ends_last = sorted(history.read(state, PastRun), key=lambda run: run.status is not None)
        latest = {(run.uid, run.run): run for run in ends_last}
        leases = sorted(history.read(state, PastLease), key=_start)
        return History(
            leases=leases,
            all_leases=leases,
            waits=sorted(history.read(state, PastWait), key=_start),
            runs=sorted(latest.values(), key=_start),
            case_records=dict(case_records),
        )

    @property
    def events(self) -> list[Event]:
        events: list[Event] = [*self.runs, *self.leases, *self.waits]
        return sorted(events, key=_start)

    @property
    def omissions(self) -> Omissions:
        """Those of a results folder, or else of the run that ended last."""
        ended = [run for run in self.runs if run.status is not None]
        last = max(ended, key=lambda run: run.ended, default=PastRun())
        return self.of_jobs or stored_in(last)

    def only(self, is_wanted: Callable[[Event], bool]) -> History:
        return replace(
            self,
            leases=[lease for lease in self.leases if is_wanted(lease)],
            waits=[wait for wait in self.waits if is_wanted(wait)],
            runs=[run for run in self.runs if is_wanted(run)],
        )

    def of_run(self, name: str) -> History:
        narrowed = self.only(lambda event: bool(name) and event.run == name)
        if not narrowed.events:
            raise Error(
                f"--run: {name[:80]!r} is not in this host's history",
                "give `last`, or a run that `accelshard report` lists",
            )
        return narrowed

    def of_last_run_here(self) -> History:
        """Keep this user's last run in this folder, since a CI host's jobs often share a user."""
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
