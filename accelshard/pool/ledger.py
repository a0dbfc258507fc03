"""The record of who holds and who waits.

An entry is a FIFO, `KIND.STAMP.RANDOM`, beside a description, `KIND.STAMP.RANDOM.info`. It lives
while some process has the FIFO open for writing. So the kernel alone says who is alive, in any
sandbox, and the hang-up that ends an entry wakes whoever waits for it, even after a SIGKILL.

Every user can read a description. A label that may hold a secret is kept apart, in
`KIND.STAMP.RANDOM.label`, which only its owner can read.
"""

from __future__ import annotations

import os
import stat
import time

from accelshard.base.record import Record
from accelshard.base.statedir import SECRET_MODE, StateDir, host_time
from accelshard.needs import WHOLE
from accelshard.pool.slots import MAX_SLOT, SlotLock

FORMAT = 1
LEASE = "lease"
TICKET = "ticket"  # a place in the queue
NESTED = "nested"  # a run inside a lease; it takes none of the host's capacity
NESTED_TICKET = "nested-ticket"
SLOWEST_BEAT = 8.0
_OVERDUE = 3.0  # a waiter this late was stopped, and is passed over
_RETRIES = 3
_STAMP_DIGITS = 20
_ABANDONED_NS = 60 * 10**9


class Entry(Record):
    """The stored form of a lease or a ticket. Release 0.1.0 knows the keys up to `parent`."""

    format: int = 0
    label: str = "a test that this release cannot identify"
    uid: int = -1
    pid: int = 0
    pid_namespace: int = 0
    since: float = 0.0  # by the wall clock, so only for people to read
    count: int = 0
    shares: dict[str, int] = {}  # by device: held by a lease, or acceptable to a ticket
    simulated: bool = False
    parent: str = ""  # the outermost lease around a nested entry
    inside: str = ""  # the innermost that has a share to offer
    sized: bool = False  # whether a nested entry takes from that share
    ends: float = float("inf")  # by its estimate, in `host_time`
    slot: int | None = None
    worker: int | None = None  # the pid that the lease is for, if not `pid`; 0 until it starts
    has_private_label: bool = False
    # The fields below mean what they do in a Ticket.
    arrival: int = 0  # of a lease that waited
    run: str = ""
    rank: int = 0
    seconds: float = 0.0
    backfills: bool = False  # never read here; release 0.2.0 keeps less for a ticket without it

    @staticmethod
    def parse(text: str) -> Entry:
        """Parse an entry. One that cannot be read, perhaps a later release's, has no shares."""
        try:
            entry = Entry.decode(text[:-1])
        except ValueError:
            return Entry()
        is_sound = (
            text.endswith("\n")
            and entry.format == FORMAT
            and all(0 < share <= WHOLE for share in entry.shares.values())
            and 0 <= entry.since < 2**33
            and 0 <= entry.uid < 2**32
            and 0 <= (entry.slot or 0) < MAX_SLOT
        )
        return entry if is_sound else Entry()

    @property
    def user(self) -> str:
        return user_name(self.uid)

    def shares_of(self, device_ids: list[str]) -> dict[str, int]:
        """Give its shares or, if they are unknown, all of `device_ids`: the only safe guess."""
        if not self.shares:
            return dict.fromkeys(device_ids, WHOLE)
        return self.shares


class _PrivateLabel(Record):
    label: str = ""
    case: str = ""  # that a pytest worker is running


def user_name(uid: int) -> str:
    import pwd

    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def stamp_of(name: str) -> int:
    """Give the timestamp in an entry's name, or 0 for a name that is none of ours."""
    digits = name.partition(".")[2][:_STAMP_DIGITS]
    return int(digits) if digits.isdecimal() and digits.startswith("0") else 0


def is_overdue(ticket: os.stat_result | None) -> bool:
    """Say whether a waiter has missed the heartbeat that it promised."""
    if ticket is None:
        return True
    # A new ticket has only the wall clock's date. So has one of release 0.1.0, which would starve.
    has_one_date = ticket.st_atime_ns == ticket.st_mtime_ns
    left = ticket.st_mtime - time.time() if has_one_date else ticket.st_atime - host_time()
    return not -_OVERDUE < left < 2 * SLOWEST_BEAT


def has_writer(fifo: int) -> bool:
    try:
        return bool(os.read(fifo, 1 << 16))  # bytes are litter; the next look will tell
    except BlockingIOError:
        return True


def pid_namespace() -> int:
    return os.stat("/proc/self/ns/pid").st_ino


class Listing:
    """The state directory's names at one moment."""

    def __init__(self, state: StateDir) -> None:
        self._state = state
        self._files = state.names()
        # A long queue is nearly all of them, and is passed over once rather than for each kind.
        self._not_tickets = [name for name in self._files if not name.startswith("ticket.")]
        self._by_kind: dict[str, list[str]] = {}

    def names(self, kind: str) -> list[str]:
        """List the entries of one kind, alive or not, oldest first."""
        if kind not in self._by_kind:
            prefix = f"{kind}."
            among = self._files if kind == TICKET else self._not_tickets
            files = [name for name in among if name.startswith(prefix)]
            length = len(prefix) + _STAMP_DIGITS + 9
            names = {name for name in files if len(name) == length}
            if len(files) != 2 * len(names):  # there are drafts, leftovers or private labels
                self._remove_abandoned([file for file in files if file[:length] not in names])
            self._by_kind[kind] = sorted(names)
        return self._by_kind[kind]

    def _remove_abandoned(self, files: list[str]) -> None:
        for file in files:
            if 0 < stamp_of(file) < time.time_ns() - _ABANDONED_NS:
                self._state.remove(file)

    def next_stamp(self) -> int:
        """Give a timestamp later than every entry's, even if the clock stepped back."""
        stamp = time.time_ns()
        for kind in (LEASE, TICKET, NESTED, NESTED_TICKET):
            newest = next(filter(None, map(stamp_of, reversed(self.names(kind)))), 0)
            stamp = max(stamp, newest + 1)
        return stamp


class Ledger:
    def __init__(self, state: StateDir) -> None:
        self.state = state

    def listing(self) -> Listing:
        return Listing(self.state)

    def watch(self, name: str) -> int | None:
        """Open a descriptor that hangs up when the entry ends, or give None if it has ended."""
        try:
            fifo = self.state.open(name)
        except OSError as error:
            found = self.state.stat(name)
            if found and stat.S_ISFIFO(found.st_mode) and not isinstance(error, FileNotFoundError):
                if isinstance(error, PermissionError):
                    return None  # every real entry is readable by all
                raise
            return None
        if stat.S_ISFIFO(os.fstat(fifo).st_mode):
            if has_writer(fifo):
                return fifo
            for file in (name, f"{name}.info", f"{name}.label"):
                self.state.remove(file)
        os.close(fifo)
        return None

    def read(self, name: str) -> Entry | None:
        """Give a live entry, with its private label if this user can read that, or None."""
        # In this order, since a description goes only after its entry has ended.
        text = self.state.read(f"{name}.info")
        if (fifo := self.watch(name)) is None:
            return None
        os.close(fifo)
        entry = Entry.parse(text or self.state.read(f"{name}.info"))
        if entry.has_private_label and (label := self._private_label(name).label):
            return entry.replace(label=label)
        return entry

    def _private_label(self, name: str) -> _PrivateLabel:
        try:
            return _PrivateLabel.decode(self.state.read(f"{name}.label"))
        except ValueError:
            return _PrivateLabel()

    def running_case(self, name: str) -> str:
        """Give the case that runs under a lease, if there is one and this user may know it."""
        return self._private_label(name).case

    def live(self, kind: str) -> dict[str, Entry]:
        return {name: entry for name in self.listing().names(kind) if (entry := self.read(name))}

    def publish(self, kind: str, entry: Entry, stamp: int, private_label: str = "") -> OwnEntry:
        name = f"{kind}.{stamp:0{_STAMP_DIGITS}}.{os.urandom(4).hex()}"
        entry = entry.replace(
            format=FORMAT,
            uid=os.geteuid(),
            pid=os.getpid(),
            pid_namespace=pid_namespace(),
            since=time.time(),
        )
        if private_label and private_label != entry.label:
            entry = entry.replace(has_private_label=True)
        for _ in range(_RETRIES):
            try:
                return OwnEntry(self, name, entry, private_label)
            except FileNotFoundError:  # the directory, or a draft, was deleted under us
                self.state.reattach()
        return OwnEntry(self, name, entry, private_label)


class OwnEntry:
    """An entry that this process keeps alive."""

    def __init__(self, ledger: Ledger, name: str, entry: Entry, private_label: str) -> None:
        self.name = name
        self.entry = entry
        self.private_label = private_label
        self.began = host_time()
        self._ledger = ledger
        self.state = ledger.state
        self._text = entry.encode() + "\n"
        self._describe()
        self.fd = self._create_fifo()
        self._slot_lock = self._lock_slot()

    def _lock_slot(self) -> SlotLock | None:
        slot, device_ids = self.entry.slot, list(self.entry.shares)
        return None if slot is None else SlotLock(self.state, slot, device_ids)

    def name_worker(self, pid: int) -> None:
        """Tell samplers whose memory is this lease's."""
        self.entry = self.entry.replace(worker=pid)
        self._text = self.entry.encode() + "\n"

    def write_private_label(self, case: str = "") -> None:
        text = _PrivateLabel(label=self.private_label, case=case).encode()
        self.state.write(f"{self.name}.label", text, SECRET_MODE)

    def _describe(self) -> None:
        if self.entry.has_private_label:
            self.write_private_label()
        self.state.write(f"{self.name}.info", self._text, 0o644)

    def _create_fifo(self) -> int:
        # Under its real name it must have a writer from the start, or be swept as dead.
        draft = f"{self.name}.{os.urandom(4).hex()}"
        os.mkfifo(draft, 0o600, dir_fd=self.state.fd)
        fifo = self.state.open(draft, os.O_RDWR)
        self._identity = os.fstat(fifo)
        if not stat.S_ISFIFO(self._identity.st_mode):
            raise PermissionError(0, f"{draft} was replaced")
        os.fchmod(fifo, 0o644)
        self.state.rename(draft, self.name)
        return fifo

    def is_published(self) -> bool:
        try:
            return os.path.samestat(os.lstat(f"{self.state.path}/{self.name}"), self._identity)
        except OSError:
            return False

    def renew(self) -> None:
        """Publish again whatever was deleted or overwritten."""
        published = self.is_published()
        if not published:
            self.state.reattach()
        if self.state.read(f"{self.name}.info") != self._text:
            self._describe()
        if not published:
            old, self.fd = self.fd, self._create_fifo()
            os.close(old)
            # Take the slot lock again, since the directory may have been replaced.
            old_lock, self._slot_lock = self._slot_lock, self._lock_slot()
            if old_lock:
                old_lock.release()

    def beat(self, interval: float) -> None:
        """Date a ticket to its next heartbeat, on both clocks: release 0.1.0 reads the wall's."""
        os.utime(self.fd, (host_time() + interval, time.time() + interval))

    def close(self) -> None:
        """Close the entry. It lasts while another process, such as the test, still has it open."""
        if self._slot_lock:
            self._slot_lock.release()
        os.close(self.fd)
        self._ledger.read(self.name)  # which sweeps it, if it has ended
