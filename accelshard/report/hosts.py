"""The history that results folders tell of, with each host's devices apart from the others'."""

from __future__ import annotations

from collections import defaultdict
from contextlib import suppress

from accelshard.needs import WHOLE
from accelshard.report.past import History
from accelshard.results.changes import decode_allocation
from accelshard.results.history import PastCases, PastLease, PastRun
from accelshard.results.job import Job
from accelshard.results.notable_cases import notable_cases
from accelshard.results.omissions import omissions_of
from accelshard.results.outcome import Allocation, Outcome
from accelshard.results.review import Review


def history_of(jobs: list[Job]) -> History:
    """`jobs` has earlier attempts first."""
    leases: list[PastLease] = []
    runs: dict[Job, PastRun] = {}
    cases: dict[str, list[PastCases]] = {}
    # Clocks may differ by any amount. So all jobs are drawn from the same moment, but for those
    # that came after another on their host, or after an earlier attempt.
    for job in jobs:
        before = (run.ended for other, run in runs.items() if _came_after(job, other))
        started = max([jobs[0].header.started, *before])
        lead = started - job.header.started + job.beginning.wall_clocks_lead
        ended = started
        for name, outcomes in _by_lease(job).items():
            lease = _lease(job, name, outcomes, lead)
            ended = max(ended, lease.ended)
            if lease.is_sound():  # not one on the CPU
                leases.append(lease)
                cases[name] = [notable_cases(name, outcomes, lead)] if outcomes[0].lease else []
        if (review := job.command.last(Review)) and review.is_sound():
            ended = max(ended, started + review.seconds)  # pytest goes on after its last case
        runs[job] = PastRun(
            label=str(job) if job.header.shard else f"the suite on {job.header.host}",
            started=started,
            ended=ended,
            run=job.header.run,
            review=review.encode() if review else "",
            status=job.status,
            uid=job.beginning.uid,
        )
    return History(
        leases=sorted(leases, key=lambda lease: lease.started),
        waits=[],
        runs=sorted(runs.values(), key=lambda run: run.started),
        case_records=cases,
        all_leases=[],
        of_jobs=omissions_of(jobs),
    )


def _came_after(job: Job, other: Job) -> bool:
    return job.follows(other) and (
        job.header.host == other.header.host or job.overlaps(other.position)
    )


def _by_lease(job: Job) -> dict[str, list[Outcome]]:
    by_lease = defaultdict(list)
    attempts = [each for journal in job.pytests or [job.command] for each in journal.attempts]
    for number, attempt in enumerate(attempts):
        by_lease[f"{job.beginning.id} {attempt.lease or number}"].append(attempt)
    return by_lease


def _lease(job: Job, name: str, outcomes: list[Outcome], lead: float) -> PastLease:
    first, allocation = outcomes[0], Allocation()
    with suppress(ValueError):
        allocation = decode_allocation(first.allocation)
    titles = tuple(f"{job.header.host}/{title}" for title in first.devices)
    label = first.test + (first.shard and f" (shard {first.shard})")
    has_failed = any(each.has_failed for each in outcomes) or not (first.test or job.status == 0)
    return PastLease(
        label=str(job) if first.lease or not first.test else label,
        started=lead + min(each.ended - each.seconds for each in outcomes),
        ended=lead + max(each.ended for each in outcomes),
        waited=first.waited,
        status=int(has_failed),
        shares=dict.fromkeys(titles, allocation.share or WHOLE),
        titles=tuple(f"{title} {first.arch}" for title in titles),
        peak=max((each.peak for each in outcomes if each.is_measured), default=None),
        name=name,
        run=job.header.run,
        device_bytes=allocation.device_bytes,
        leased_bytes=allocation.device_bytes * allocation.share // WHOLE,
        is_sized=allocation.is_sized,
        uid=job.beginning.uid,
    )
