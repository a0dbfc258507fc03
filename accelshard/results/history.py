"""A bounded record of what this host's pool has done: a line a record, in two files a kind a user.

Every user can read it, and nothing in it is trusted. No test's result depends on it.
"""

from __future__ import annotations

import os
import time

from accelshard.base.record import Record
from accelshard.base.statedir import StateDir, host_time
from accelshard.needs.need import WHOLE
from accelshard.pool.held import HeldLease
from accelshard.pool.pool import GaveUpError
from accelshard.results.outcome import Outcome

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import TypeVar

    Kind = TypeVar("Kind", "PastLease", "PastWait", "PastRun", "PastCases")

FORMAT = 1
MAX_FILE_BYTES = 4 << 20


def _are_times(*seconds: float) -> bool:
    return all(0 <= each < 2**33 for each in seconds)


def _are_amounts(*numbers: int) -> bool:
    return all(0 <= each < 2**63 for each in numbers)


def new_run_name() -> str:
    return os.urandom(4).hex()


def current_place() -> str:
    """The working directory, but not by its path: containers may well have the same paths."""
    try:
        here = os.stat(".")
    except OSError:
        return ""
    return f"{here.st_dev:x}.{here.st_ino:x}"


class PastLease(Record):
    """Release 701dc07 knows the keys up to `simulated`."""

    format: int = 0
    label: str = ""
    started: float = 0.0
    ended: float = 0.0
    waited: float = 0.0
    status: int = 0  # negative: the signal that killed it
    leaks: int = 0
    shares: dict[str, int] = {}
    titles: tuple[str, ...] = ()  # of the devices in `shares`
    simulated: bool = False
    peak: int | None = None  # bytes, on any one device
    name: str = ""  # in the ledger
    run: str = ""
    place: str = ""
    candidates: int = 0  # the devices that it might have got
    device_bytes: int = 0  # of its smallest device
    leased_bytes: int = 0  # on the device where it had least
    is_sized: bool = False
    uid: int = -1  # not stored in any record: it is the file's owner

    def is_sound(self) -> bool:
        return (
            0 < self.started <= self.ended
            and _are_times(self.ended, self.waited)
            and _are_amounts(self.peak or 0, self.candidates, self.device_bytes, self.leased_bytes)
            and 0 < len(self.shares) == len(self.titles)
            and all(0 < share <= WHOLE for share in self.shares.values())
        )


class PastWait(Record):
    """A request that gave up."""

    format: int = 0
    label: str = ""
    started: float = 0.0
    ended: float = 0.0
    count: int = 0  # of devices
    run: str = ""
    place: str = ""
    uid: int = -1

    def is_sound(self) -> bool:
        return 0 < self.started <= self.ended and _are_times(self.ended)


class PastRun(Record):
    """A run of a front end. It is recorded as it starts, and again as it ends."""

    format: int = 0
    label: str = ""
    started: float = 0.0
    ended: float = 0.0
    run: str = ""
    place: str = ""
    review: str = ""  # encoded
    status: int | None = None  # until it has ended
    uid: int = -1

    def is_sound(self) -> bool:
        return 0 < self.started <= self.ended and _are_times(self.ended)


class PastCase(Record):
    test: str = ""
    ended: float = 0.0
    seconds: float = 0.0
    result: str = "passed"  # or failed, or skipped
    peak: int = 0

    def is_sound(self) -> bool:
        return _are_times(self.ended, self.seconds) and _are_amounts(self.peak)


class PastCases(Record):
    """The cases that one pytest ran under one lease."""

    format: int = 0
    lease: str = ""
    count: int = 0
    seconds: float = 0.0
    notable: tuple[str, ...] = ()  # encoded
    failed_elsewhere: bool = False  # its pytest failed, but only on other leases
    uid: int = -1

    def cases(self) -> list[PastCase]:
        return [PastCase.decode(line) for line in self.notable]

    def is_sound(self) -> bool:
        return _are_times(self.seconds) and all(case.is_sound() for case in self.cases())


_FILES = {PastLease: "history", PastWait: "waits", PastRun: "runs", PastCases: "cases"}


def release(lease: HeldLease, outcome: Outcome) -> None:
    """Free a lease, and record how its test ended."""
    lease.release(outcome.has_failed)
    if lease.is_nested:  # its time is part of the lease around it
        return
    entry, devices = lease.own.entry, lease.devices
    past = PastLease(
        label=entry.label,
        started=entry.since,
        ended=entry.since + (host_time() - lease.own.began),  # the wall clock may have been set
        waited=round(lease.waited, 3),
        status=outcome.status,
        leaks=outcome.leaks,
        shares=entry.shares,
        titles=tuple(f"{device.title} {device.name}" for device in devices),
        simulated=entry.simulated,
        peak=outcome.peak if outcome.is_measured and outcome.peak else None,
        name=lease.own.name,
        run=lease.run,
        place=lease.place,
        candidates=len(lease.candidates),
        device_bytes=lease.smallest_device.memory_bytes,
        leased_bytes=min(d.memory_bytes * entry.shares[d.id] // WHOLE for d in devices),
        is_sized=lease.is_sized,
    )
    append(lease.own.state, past)


def record_wait(error: GaveUpError) -> None:
    pool, waiter, now = error.pool, error.waiter, time.time()
    past = PastWait(
        label=waiter.label,
        started=now - waiter.waited,
        ended=now,
        count=waiter.count,
        run=pool.run,
        place=pool.place,
    )
    append(pool.ledger.state, past)


def append(state: StateDir, record: PastLease | PastWait | PastRun | PastCases) -> None:
    name = f"{_FILES[type(record)]}.{os.geteuid()}"
    line = record.replace(format=FORMAT).encode()
    try:
        with open(state.open_own(name, 0o644), "ab", buffering=0) as file:
            file.write(f"\n{line}".encode())  # first, to end a line that was cut short
            size = file.tell()
            current = state.stat(name)
            if size > MAX_FILE_BYTES and current and current.st_size >= size:
                state.rename(name, f"{name}.old")
    except OSError:
        pass  # a test's result matters more than its record


def read(state: StateDir, kind: type[Kind]) -> list[Kind]:
    """Every user's."""
    records = []
    for name in state.names():
        if name.startswith(f"{_FILES[kind]}.") and (file := state.stat(name)):
            for line in state.read(name, limit=2 * MAX_FILE_BYTES).splitlines():
                try:
                    record = kind.decode(line)
                    if record.format == FORMAT and record.is_sound():
                        records.append(record.replace(uid=file.st_uid))
                except ValueError:
                    continue
    return records
