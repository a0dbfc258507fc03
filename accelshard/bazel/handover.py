"""Handing a plan to the wrappers, and with it the job of timing the tests."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from accelshard.bazel.events import Events
from accelshard.bazel.plan import Plan
from accelshard.errors import Error, say
from accelshard.run import plan_file
from accelshard.run.logbook import Logbook

_TIMEOUTS = {"short": 60, "moderate": 300, "long": 900, "eternal": 3600}
_GRACE = 15
_TIME_TO_WAIT = 1_000_000


def timeouts(request: Events) -> dict[str, int]:
    """By category, as Bazel reads --test_timeout: one for all, or four, where -1 is the default."""
    given = [int(word) for word in request.value("test_timeout").split(",") if word.strip()]
    stated = given if len(given) == len(_TIMEOUTS) else (given or [0]) * len(_TIMEOUTS)
    return {
        category: seconds if seconds > 0 else default
        for (category, default), seconds in zip(_TIMEOUTS.items(), stated, strict=False)
    }


def timeout_flag(request: Events) -> str:
    """Bazel's clock runs while a test waits. Adding keeps the true timeout in the cache key."""
    padded = (min(seconds + _TIME_TO_WAIT, 2**31 - 1) for seconds in timeouts(request).values())
    return f"--test_timeout={','.join(map(str, padded))}"


@contextmanager
def published(plan: Plan, request: Events, state_dir: str) -> Iterator[Logbook]:
    """There is one plan for an output base, as there is one Bazel command."""
    file = request.output_base / plan_file.NAME
    lock = filelock.FileLock(f"{file}.lock")
    try:
        run = _run_name(request.output_base)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            say("waiting for another `accelshard bazel` in this workspace")
            lock.acquire()
        file.write_bytes(_encode(plan, request, run))
    except OSError as error:
        raise Error(
            f"cannot write the plan to {file}: {error.strerror}",
            "run accelshard where Bazel's server runs, as the same user",
        ) from None
    logbook = Logbook(state_dir, run)
    try:
        logbook.clear()  # of what a run that was killed left
        yield logbook
    finally:
        logbook.clear()
        file.unlink(missing_ok=True)
        lock.release()


def _run_name(output_base: Path) -> str:
    """Containers that share a pool may well have the same paths."""
    found = output_base.stat()
    return hashlib.sha256(f"{found.st_dev}:{found.st_ino}".encode()).hexdigest()[:12]


def _encode(plan: Plan, request: Events, run: str) -> bytes:
    limits = timeouts(request)
    assignments = {
        step.target.label: plan_file.Assignment(
            rules=step.fit.rules,
            slots_per_device=step.fit.slots_per_device,
            timeout=limits.get(step.target.timeout, 0),  # Bazel will refuse any other word
            rank=rank,
            leaders=leaders,
            milliseconds={shard: round(1000 * each) for shard, each in step.seconds.items()},
        )
        for rank, (step, leaders) in enumerate(zip(plan.steps, plan.leaders(), strict=True))
    }
    grace = int(request.value("local_termination_grace_seconds") or _GRACE)
    return plan_file.encode(plan_file.Heading(run=run, grace=grace), assignments)
