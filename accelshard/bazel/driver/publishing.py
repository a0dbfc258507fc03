"""Publishes a plan for the wrappers, which then time the tests in Bazel's place."""

from __future__ import annotations

import hashlib
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

import filelock

from accelshard.base.errors import Error, say
from accelshard.bazel.driver.events import Events
from accelshard.bazel.driver.plan import Plan
from accelshard.memory.sampling import sampling
from accelshard.wrapper import plan_file
from accelshard.wrapper.settings import Settings
from accelshard.wrapper.shared_journal import SharedJournal

_TIMEOUTS = {"short": 60, "moderate": 300, "long": 900, "eternal": 3600}
_GRACE = 15
_SAMPLES = "accelshard-memory"
_TIME_TO_WAIT = 1_000_000


def timeouts(request: Events) -> dict[str, int]:
    """Give each category's timeout. --test_timeout has one for all, or four; -1 is the default."""
    given = [int(word) for word in request.value("test_timeout").split(",") if word.strip()]
    stated = given if len(given) == len(_TIMEOUTS) else (given or [0]) * len(_TIMEOUTS)
    return {
        category: seconds if seconds > 0 else default
        for (category, default), seconds in zip(_TIMEOUTS.items(), stated, strict=False)
    }


def timeout_flag(request: Events) -> str:
    """Pad --test_timeout, which runs during waits. Adding keeps the true value in the cache key."""
    padded = (min(seconds + _TIME_TO_WAIT, 2**31 - 1) for seconds in timeouts(request).values())
    return f"--test_timeout={','.join(map(str, padded))}"


@contextmanager
def published(plan: Plan, request: Events, settings: Settings) -> Iterator[SharedJournal]:
    """Publish the plan for a run. An output base has one plan, as it has one Bazel command."""
    file = request.output_base / plan_file.NAME
    with ExitStack() as stack:
        try:
            stack.enter_context(_lock(file))
            heading = plan_file.Heading(
                run=_run_name(request.output_base),
                recorded_run=settings.pool.run,
                place=settings.pool.place,
                grace=int(request.value("local_termination_grace_seconds") or _GRACE),
                samples=stack.enter_context(_sampling(plan, request, settings)),
                retry_oom=settings.retry_oom,
            )
            file.write_bytes(plan_file.encode(heading, _assignments(plan, request)))
        except OSError as error:
            raise Error(
                f"cannot write the plan to {file}: {error.strerror}",
                "run accelshard where Bazel's server runs, as the same user",
            ) from None
        stack.callback(file.unlink, missing_ok=True)
        shared = SharedJournal(settings.pool.state_dir, heading.run)
        shared.clear()  # of what a run that was killed left
        stack.callback(shared.clear)
        yield shared


def _lock(file: Path) -> AbstractContextManager[object]:
    lock = filelock.FileLock(f"{file}.lock")
    try:
        return lock.acquire(blocking=False)
    except filelock.Timeout:
        say("waiting for another `accelshard bazel` in this workspace")
        return lock.acquire()


@contextmanager
def _sampling(plan: Plan, request: Events, settings: Settings) -> Iterator[str]:
    """Sample device memory into a folder beside the plan, where every sandbox can read."""
    folder = request.output_base / _SAMPLES
    kinds = {step.fit for step in plan.steps}
    devices = {device.id: device for kind in kinds for device in kind.devices}
    shutil.rmtree(folder, ignore_errors=True)
    try:
        with sampling(list(devices.values()), settings.pool, folder) as samples:
            yield samples
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _run_name(output_base: Path) -> str:
    """Name the run by its output base's inode: containers in one pool may have the same paths."""
    found = output_base.stat()
    return hashlib.sha256(f"{found.st_dev}:{found.st_ino}".encode()).hexdigest()[:12]


def _assignments(plan: Plan, request: Events) -> dict[str, plan_file.Assignment]:
    limits = timeouts(request)
    return {
        step.target.label: plan_file.Assignment(
            rules=step.fit.rules,
            slots_per_device=step.fit.slots_per_device,
            timeout=limits.get(step.target.timeout, 0),  # Bazel will refuse any other word
            rank=rank,
            leaders=leaders,
            milliseconds={shard: round(1000 * each) for shard, each in step.seconds.items()},
            reserves=step.reserves,
        )
        for rank, (step, leaders) in enumerate(zip(plan.steps, plan.leaders(), strict=True))
    }
