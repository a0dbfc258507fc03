"""Gathers what the review of a Bazel run needs: its neighbours, and what a test takes to start."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

from accelshard.base.errors import Error
from accelshard.base.statedir import StateDir, host_time
from accelshard.bazel.driver.events import Events
from accelshard.bazel.driver.survey import Survey
from accelshard.pool import PoolSettings
from accelshard.pool.ledger import LEASE, Ledger
from accelshard.results import history
from accelshard.results.changes import Overhead
from accelshard.results.journal import BAZEL_DRIVER
from accelshard.results.outcome import Outcome
from accelshard.results.periods import Capacity, Neighbour, neighbour, periods_of
from accelshard.results.review import Review, review


def review_run(outcomes: list[Outcome], survey: Survey, events: Events) -> Review:
    """Review the time in which any test ran or waited, since the bound knows nothing of builds."""
    steps = survey.plan.steps
    devices = {device.id for step in steps for device in step.fit.devices}
    capacity = Capacity(devices=len(devices), jobs=survey.limits.lower(survey.plan.jobs))
    began = min(each.ended - each.seconds - each.waited for each in outcomes)
    neighbours = _neighbours(survey.host.settings.pool, devices, began)
    serial = {step.target.label for step in steps if step.is_serial}
    periods = periods_of(outcomes, neighbours, capacity, serial)
    return review(outcomes, periods, capacity, BAZEL_DRIVER, partial(overhead_of, events.xml_files))


def _neighbours(pool: PoolSettings, devices: set[str], since: float) -> list[Neighbour]:
    if pool.within:  # the host's other leases take nothing from the one around the run
        return []
    now = host_time()
    lead = time.time() - now  # of the wall clock, by which leases are dated
    with suppress(OSError, Error):
        state = StateDir(pool.state_dir)
        past = [each for each in history.leases_since(state, since + lead) if each.run != pool.run]
        live = Ledger(state).live(LEASE).values()
        os.close(state.fd)
        return [
            *(neighbour(e.started - lead, e.ended - lead, e.shares, devices) for e in past),
            *(neighbour(entry.since - lead, now, entry.shares, devices) for entry in live),
        ]
    return []


def overhead_of(xml_files: dict[tuple[str, int], Path], outcome: Outcome) -> Overhead | None:
    """Take the time that a test spent outside its cases from its test.xml, if that lists any."""
    from accelshard.merging import junit  # few runs have a test to shard

    file = xml_files.get((outcome.test, int(outcome.shard.partition("/")[0] or 0)))
    with suppress(OSError):
        cases = [case.seconds for case in junit.outcomes_in(junit.read(file)[0])] if file else []
        # For a test that writes no file, one case stands for all of it.
        if len(cases) > 1 and sum(cases) <= outcome.seconds:
            return Overhead(start=outcome.seconds - sum(cases), longest_case=max(cases))
    return None
