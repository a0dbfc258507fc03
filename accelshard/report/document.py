"""The report as JSON. Its `runs` are leases."""

from __future__ import annotations

import json
from dataclasses import asdict

from accelshard.pool.ledger import user_name
from accelshard.report.latest_review import latest_review
from accelshard.report.usage import Interval, Summary, top
from accelshard.results.history import PastWait
from accelshard.results.omissions import Listed


def render(summary: Summary) -> str:
    leases = {
        "slowest": top(summary.leases, lambda each: each.seconds),
        "longest_waiting": summary.longest_waiting,
        "largest": top(summary.leases, lambda each: each.peak),
        "leaking": summary.leaking,
        "runs": summary.leases,
    }
    document = {
        "version": 1,
        "review": _review(summary),
        "left_out": list(map(_listed, summary.past.omissions.left_out)),
        "needed_more_devices": list(map(_listed, summary.past.omissions.needed_more)),
        "start": summary.start,
        "end": summary.end,
        "failures": summary.failures,
        "waited_seconds": summary.waited,
        "devices": [asdict(use) for use in summary.uses],
        **{name: [_lease(each) for each in listed] for name, listed in leases.items()},
        "gave_up": [_wait(wait) for wait in summary.past.waits],
    }
    return json.dumps(document, indent=2)


def _review(summary: Summary) -> dict[str, object] | None:
    if not (latest := latest_review(summary)):
        return None
    run, review = latest
    return {
        "run": run.run if run else None,
        "seconds": review.seconds,
        "lower_bound_seconds": review.bound,
        "limit": review.limit,
        "lost_seconds": review.lost,
        "remedy": review.remedy or None,
        "changes": review.changes,
    }


def _listed(group: Listed) -> dict[str, object]:
    return {"reason": group.reason, "count": group.count, "tests": group.tests}


def _lease(whole: Interval) -> dict[str, object]:
    lease = whole.lease
    return {
        "label": lease.label,
        "user": user_name(lease.uid),
        "run": lease.run or None,
        "started": lease.started,
        "seconds": whole.seconds,
        "waited_seconds": lease.waited,
        "status": lease.status,
        "failed": whole.has_failed,
        "leaks": lease.leaks,
        "peak_memory_bytes": whole.peak or None,
        "leased_memory_bytes": whole.leased_bytes or None,
        "devices": list(lease.shares),
        "simulated": lease.simulated,
        "cases": [_case(case) for case in whole.cases],
    }


def _case(case: Interval) -> dict[str, object]:
    return {
        "label": case.test,
        "started": case.started,
        "seconds": case.seconds,
        "result": case.result,
        "peak_memory_bytes": case.peak or None,
    }


def _wait(wait: PastWait) -> dict[str, object]:
    return {
        "label": wait.label,
        "user": user_name(wait.uid),
        "run": wait.run or None,
        "started": wait.started,
        "waited_seconds": wait.ended - wait.started,
        "gpus": wait.count,
    }
