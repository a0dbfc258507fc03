"""Which earlier results `--resume` may rely on. There is no I/O here."""

from __future__ import annotations

from collections.abc import Iterator

from accelshard.base.errors import counted
from accelshard.results.job import Job
from accelshard.results.job_faults import JobFaults
from accelshard.results.merged import Key, Merged
from accelshard.results.origin import Hardware, Origin
from accelshard.results.sessions import Result, Session, sessions_of


class Reuse:
    def __init__(
        self, jobs: list[Job], origin: Origin, hardware: Hardware, position: tuple[int, int]
    ) -> None:
        self._origin, self._hardware, self._position = origin, hardware, position
        self._foreign = {job: why for job in jobs if (why := _difference(job, origin))}
        self._merged = merged = Merged([job for job in jobs if job not in self._foreign])
        self._faults = JobFaults(merged)
        self._owed = {key for keys in self._faults.owed.values() for key in keys}
        self._unlike = {session: self._difference_of(session) for session in merged.sessions}
        self.failures = {
            key.test
            for key, case in merged.cases.items()
            if case.standing.is_failure and not key.turn
        }
        self.must_pass = {
            t for t in self.failures if not merged.cases[Key(0, t)].standing.is_unexpected_pass
        }
        # The split may have changed since, with the durations file or the hardware.
        own = [session for session in merged.sessions if session.job.position == position]
        self.selected_before = {test for session in own for test in session.journal.selected or ()}

    def _difference_of(self, session: Session) -> str:
        return session.origin.difference_in_environment(self._origin) if session.origin else ""

    def result_for(
        self, test: str, fingerprint: str, uses_snapshots: bool = False
    ) -> Result | None:
        """Give an earlier result that may stand for a case, if there is one.

        `fingerprint` tells the case from another of its name, as on a host with more devices.
        """
        case = self._merged.cases.get(key := Key(0, test))
        if not case or test in self.failures or key in self._owed:
            return None
        for result in case.results:
            session, outcome = result.session, result.outcome
            is_doubtful = session.job in self._faults.outside or bool(self._unlike[session])
            # Unused snapshots are found only at a run's end, and fail it as any case would.
            is_doubtful = is_doubtful or (uses_snapshots and session.job.status != 0)
            if not (is_doubtful or result.lack or outcome.has_failed):
                had_as_much = session.hardware and session.hardware.includes(self._hardware)
                if outcome.fingerprint == fingerprint and (result.has_passed or had_as_much):
                    return result
        return None

    def remarks(self) -> Iterator[str]:
        """Say which journals are of no use, and why."""
        for why in dict.fromkeys(self._foreign.values()):
            journals = counted([*self._foreign.values()].count(why), "journal")
            yield (
                f"--resume ignores {journals}: that run and this one have {why}. "
                "`accelshard merge` will refuse to mix them"
            )
        for why in filter(None, dict.fromkeys(self._unlike.values())):
            yield f"--resume reuses nothing from a run with {why}"
        for job in (job for job in self._faults.owed if job.overlaps(self._position)):
            yield f"--resume reuses nothing from {job}, which failed outside any case"


def _difference(job: Job, origin: Origin) -> str:
    theirs = (each.origin for each in sessions_of(job) if each.origin and not each.is_retry)
    return next(filter(None, (each.difference(origin) for each in theirs)), "")
