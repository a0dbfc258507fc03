"""Publishes a plan for the wrappers."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

import filelock

from accelshard.base.errors import Error, say
from accelshard.base.run_folder import removing
from accelshard.bazel import flags
from accelshard.bazel.driver import clock
from accelshard.bazel.driver.events import Events
from accelshard.bazel.driver.plan import Plan
from accelshard.bazel.host import Host
from accelshard.memory.sampling import sampling
from accelshard.pool.ledger import LEASE, NESTED, NESTED_TICKET, TICKET, Ledger
from accelshard.wrapper import plan_file
from accelshard.wrapper.shared_journal import SharedJournal

_GRACE = "15"  # Bazel's default
_SAMPLES = "accelshard-memory"


def samples_folder(request: Events) -> Path:
    """Give the sampler's folder. It is beside the plan, where every sandbox can read."""
    return request.output_base / _SAMPLES


@contextmanager
def published(plan: Plan, request: Events, host: Host, writes_xml: bool) -> Iterator[SharedJournal]:
    """Publish the plan for a run. An output base has one plan, as it has one Bazel command."""
    file, samples = request.output_base / plan_file.NAME, samples_folder(request)
    lock, pool = Path(f"{file}.lock"), host.settings.pool
    devices = {device.id: device for fit in {s.fit for s in plan.steps} for device in fit.devices}
    with ExitStack() as stack:
        try:
            shared = SharedJournal(pool.state_dir, run := _run_name(request.output_base))
            stack.enter_context(_lock(lock))
            # filelock notices that its file has gone, and locks a new one.
            stack.enter_context(removing(file, samples, *map(Path, shared.paths), lock))
            shared.clear()  # of what a run left when its host went down
            shutil.rmtree(samples, ignore_errors=True)
            heading = plan_file.Heading(
                run=run,
                recorded_run=pool.run,
                place=pool.place,
                grace=_integer(request.value("local_termination_grace_seconds") or _GRACE),
                samples=stack.enter_context(sampling(list(devices.values()), pool, samples)),
                retry_oom=host.settings.retry_oom,
                variables=host.inherited(flags.inherited_variables()),
                state_dir=pool.state_dir,
                state_device=os.fstat(shared.state().fd).st_dev,
                most_deferred=plan.most_deferred,
                writes_xml=writes_xml and not plan.on_bazels_clock,
            )
            file.write_bytes(plan_file.encode(heading, _assignments(plan, request)))
        except OSError as error:
            raise Error(
                f"cannot write the plan to {file}: {error.strerror}",
                "run accelshard where Bazel's server runs, as the same user",
            ) from None
        stack.callback(_sweep, shared)
        yield shared


def _integer(text: str) -> int:
    """Read a number that Bazel has found valid. As in Java, 0x10 and #10 are 16, and 010 is 8."""
    return int(re.sub(r"^([+-]?)0(?=\d)", r"\g<1>0o", text).replace("#", "0x"), 0)


def _sweep(shared: SharedJournal) -> None:
    """Remove the entries of wrappers that Bazel has killed, as any reader of the ledger does."""
    with suppress(OSError, Error):
        for kind in (LEASE, TICKET, NESTED, NESTED_TICKET):
            Ledger(shared.state()).live(kind)


def _lock(file: Path) -> AbstractContextManager[object]:
    lock = filelock.FileLock(file)
    try:
        return lock.acquire(blocking=False)
    except filelock.Timeout:
        say("waiting for another `accelshard bazel` in this workspace")
        return lock.acquire()


def _run_name(output_base: Path) -> str:
    """Name the run by its output base's inode: containers in one pool may have the same paths."""
    found = output_base.stat()
    return hashlib.sha256(f"{found.st_dev}:{found.st_ino}".encode()).hexdigest()[:12]


def _assignments(plan: Plan, request: Events) -> dict[str, plan_file.Assignment]:
    limits = {} if plan.on_bazels_clock else clock.timeouts(request)
    return {
        step.target.label: plan_file.Assignment(
            rules=step.fit.rules,
            slots_per_device=step.fit.slots_per_device,
            is_hidden=step.fit.is_hidden,
            timeout=limits.get(step.target.timeout, 0),
            rank=rank,
            leaders=leaders,
            whole_devices=step.whole_devices,
            milliseconds={shard: round(1000 * each) for shard, each in step.seconds.items()},
            reserves=step.reserves,
        )
        for rank, (step, leaders) in enumerate(zip(plan.steps, plan.leaders(), strict=True))
    }
