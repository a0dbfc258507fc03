"""A bounded record of what this host's pool has done: a line a record, in files by kind and user.

Every user can read `KIND.UID.public`, so it has no arguments and no node ids, which may be secrets.
A record that has any is also stored whole in `private.KIND.UID`, which only its owner can read.
Nothing in either is trusted, and no test's result depends on them.
"""

from __future__ import annotations

import os
import time

from accelshard.base.record import Record
from accelshard.base.statedir import SECRET_MODE, StateDir, host_time
from accelshard.needs import WHOLE
from accelshard.pool import GaveUpError
from accelshard.pool.held import HeldLease
from accelshard.results.outcome import Outcome

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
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
    """Identify the working directory by its inode, since containers may have the same paths."""
    try:
        here = os.stat(".")
    except OSError:
        return ""
    return f"{here.st_dev:x}.{here.st_ino:x}"


class PastLease(Record):
    """A lease that has ended. Release 701dc07 knows the keys up to `simulated`."""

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
    id: str = ""  # in any record that has a private copy, the same in both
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
    id: str = ""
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
    review: str = ""  # these three are encoded
    left_out: tuple[str, ...] = ()
    needed_more: tuple[str, ...] = ()
    status: int | None = None  # until it has ended
    id: str = ""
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
    id: str = ""
    uid: int = -1

    def cases(self) -> list[PastCase]:
        return [PastCase.decode(line) for line in self.notable]

    def is_sound(self) -> bool:
        return _are_times(self.seconds) and all(case.is_sound() for case in self.cases())


Past = PastLease | PastWait | PastRun | PastCases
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
    _store(lease.own.state, past, past.replace(label=lease.own.private_label or past.label))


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
    _store(pool.ledger.state, past, past.replace(label=waiter.private_label or past.label))


def append(state: StateDir, record: Past) -> None:
    """Store a record. Every user sees its label, but only this one what names any test."""
    public = record
    if isinstance(record, PastRun):
        public = record.replace(review="", left_out=(), needed_more=())
    elif isinstance(record, PastCases):
        public = record.replace(notable=())
    _store(state, public, record)


def _store(state: StateDir, public: Past, whole: Past) -> None:
    name = f"{_FILES[type(whole)]}.{os.geteuid()}"
    if has_secrets := public != whole:
        public = public.replace(id=os.urandom(8).hex())
        _append_line(state, f"private.{name}", whole.replace(id=public.id), SECRET_MODE)
    is_first = _append_line(state, f"{name}.public", public, 0o644)
    # Most records are of Bazel's tests, which should pay for one stat rather than eight opens.
    earlier = state.stat(name)
    if is_first or has_secrets or (earlier and earlier.st_mode & 0o077):
        _hide_earlier_releases_files(state)


def _append_line(state: StateDir, name: str, record: Past, mode: int) -> bool:
    """Append a record to a file, and say whether it is the file's first."""
    line = f"\n{record.replace(format=FORMAT).encode()}"  # first, to end a line that was cut short
    try:
        with open(state.open_own(name, mode), "ab", buffering=0) as file:
            file.write(line.encode())
            size = file.tell()
            current = state.stat(name)
            if size > MAX_FILE_BYTES and current and current.st_size >= size:
                state.rename(name, f"{name}.old")
            return size == len(line)
    except OSError:
        return False  # a test's result matters more than its record


def _hide_earlier_releases_files(state: StateDir) -> None:
    """Make `KIND.UID` private. Up to release 0.2.0 it held whole records, readable by all.

    Those releases make that file readable again whenever they write, so we add nothing to it.
    """
    for kind in _FILES.values():
        for suffix in ("", ".old"):
            state.make_private(f"{kind}.{os.geteuid()}{suffix}")


def read(state: StateDir, kind: type[Kind]) -> list[Kind]:
    """Give every user's records, each as whole as this user may read it."""
    whole = {(each.uid, each.id): each for each in _read(state, kind, f"private.{_FILES[kind]}.")}
    public = _read(state, kind, f"{_FILES[kind]}.")
    return [whole.get((each.uid, each.id), each) for each in public]


def leases_since(state: StateDir, moment: float) -> list[PastLease]:
    """Give the leases that ended after a moment, without reading all of a long history."""
    return _read(state, PastLease, f"{_FILES[PastLease]}.", lambda lease: lease.ended > moment)


def _read(
    state: StateDir,
    kind: type[Kind],
    prefix: str,
    is_recent: Callable[[Kind], bool] = lambda _: True,
) -> list[Kind]:
    records: list[Kind] = []
    for name in state.names():
        if name.startswith(prefix) and (file := state.stat(name)):
            newest_first = []
            for line in reversed(state.read(name, limit=2 * MAX_FILE_BYTES).splitlines()):
                try:
                    record = kind.decode(line)
                    if record.format == FORMAT and record.is_sound():
                        if not is_recent(record):
                            break
                        newest_first.append(record.replace(uid=file.st_uid))
                except ValueError:
                    continue
            records += reversed(newest_first)
    return records
