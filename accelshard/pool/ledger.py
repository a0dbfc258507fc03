"""The record of who holds and who waits.

An entry is a FIFO, `KIND.TIME.RANDOM`, beside a description, `KIND.TIME.RANDOM.info`. It lives
while some process has the FIFO open for writing. So the kernel alone says who is alive, in any
sandbox, and the hang-up that ends an entry wakes whoever waits for it, even after a SIGKILL.
"""

from __future__ import annotations

import os
import stat
import time

from accelshard.needs.need import WHOLE
from accelshard.record import Record
from accelshard.statedir import StateDir

FORMAT = 1
LEASE = "lease"
TICKET = "ticket"  # a place in the queue
NESTED = "nested"  # a run inside a lease; it takes no capacity
_STAMP_DIGITS = 20
_ABANDONED_NS = 60 * 10**9


class Entry(Record):
    format: int = 0
    label: str = "a test that this release cannot identify"
    uid: int = -1
    pid: int = 0
    pid_namespace: int = 0
    since: float = 0.0
    count: int = 0
    shares: dict[str, int] = {}  # by device: held by a lease, or acceptable to a ticket
    simulated: bool = False
    parent: str = ""  # the lease that a nested entry is inside

    @staticmethod
    def parse(text: str) -> Entry:
        """An entry that cannot be read, perhaps a later release's, comes back with no shares."""
        try:
            entry = Entry.decode(text[:-1])
            valid = all(0 < share <= WHOLE for share in entry.shares.values())
        except ValueError:
            return Entry()
        sound = valid and text.endswith("\n") and entry.format == FORMAT
        return entry if sound and 0 <= entry.since < 2**33 and 0 <= entry.uid < 2**32 else Entry()

    def shares_of(self, device_ids: list[str]) -> dict[str, int]:
        """With no shares known, only assuming that it has all of `device_ids` is safe."""
        if not self.shares:
            return dict.fromkeys(device_ids, WHOLE)
        return self.shares


def total_loads(entries: list[Entry], device_ids: list[str]) -> dict[str, int]:
    loads: dict[str, int] = {}
    for entry in entries:
        for device, share in entry.shares_of(device_ids).items():
            loads[device] = loads.get(device, 0) + share
    return loads


def has_writer(fifo: int) -> bool:
    try:
        return bool(os.read(fifo, 1 << 16))  # bytes are litter; the next look will tell
    except BlockingIOError:
        return True


def pid_namespace() -> int:
    return os.stat("/proc/self/ns/pid").st_ino


class Ledger:
    def __init__(self, state: StateDir) -> None:
        self.state = state

    def names(self, kind: str) -> list[str]:
        """The entries of one kind, alive or not, oldest first."""
        prefix = f"{kind}."
        files = [name for name in self.state.names() if name.startswith(prefix)]
        length = len(prefix) + _STAMP_DIGITS + 9
        names = {name for name in files if len(name) == length}
        if len(files) != 2 * len(names):  # a wrapper is publishing, or was killed at it
            cutoff = f"{prefix}{time.time_ns() - _ABANDONED_NS:0{_STAMP_DIGITS}}"
            for file in files:
                if (
                    f"{prefix}0" < file < cutoff
                    and len(file) > length
                    and file[:length] not in names
                ):
                    self.state.remove(file)
        return sorted(names)

    def watch(self, name: str) -> int | None:
        """A descriptor that hangs up when the entry ends, or None if it has."""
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
            self.state.remove(name)
            self.state.remove(f"{name}.info")
        os.close(fifo)
        return None

    def read(self, name: str) -> Entry | None:
        """A live entry, or None."""
        # In this order, since a description goes only after its entry has ended.
        text = self.state.read(f"{name}.info")
        if (fifo := self.watch(name)) is None:
            return None
        os.close(fifo)
        return Entry.parse(text or self.state.read(f"{name}.info"))

    def live(self, kind: str) -> dict[str, Entry]:
        return {name: entry for name in self.names(kind) if (entry := self.read(name))}

    def loads_inside(self, parent: str) -> dict[str, int]:
        return total_loads([e for e in self.live(NESTED).values() if e.parent == parent], [])

    def publish(self, kind: str, entry: Entry) -> OwnEntry:
        name = f"{kind}.{time.time_ns():0{_STAMP_DIGITS}}.{os.urandom(4).hex()}"
        entry = entry.replace(
            format=FORMAT,
            uid=os.geteuid(),
            pid=os.getpid(),
            pid_namespace=pid_namespace(),
            since=time.time(),
        )
        return OwnEntry(self, name, entry)


class OwnEntry:
    """An entry that this process keeps alive."""

    def __init__(self, ledger: Ledger, name: str, entry: Entry) -> None:
        self.name = name
        self.entry = entry
        self._ledger = ledger
        self._state = ledger.state
        self._text = entry.encode() + "\n"
        self._describe()
        self.fd = self._create_fifo()

    def _describe(self) -> None:
        self._state.write(f"{self.name}.info", self._text, 0o644)

    def _create_fifo(self) -> int:
        # Under its real name it must have a writer from the start, or be swept as dead.
        draft = f"{self.name}.{os.urandom(4).hex()}"
        os.mkfifo(draft, 0o600, dir_fd=self._state.fd)
        fifo = self._state.open(draft, os.O_RDWR)
        self._identity = os.fstat(fifo)
        if not stat.S_ISFIFO(self._identity.st_mode):
            raise PermissionError(0, f"{draft} was replaced")
        os.fchmod(fifo, 0o644)
        self._state.rename(draft, self.name)
        return fifo

    def is_published(self) -> bool:
        try:
            return os.path.samestat(os.lstat(f"{self._state.path}/{self.name}"), self._identity)
        except OSError:
            return False

    def renew(self) -> None:
        """Publish again whatever was deleted or overwritten."""
        published = self.is_published()
        if not published:
            self._state.reattach()
        if self._state.read(f"{self.name}.info") != self._text:
            self._describe()
        if not published:
            old, self.fd = self.fd, self._create_fifo()
            os.close(old)

    def close(self) -> None:
        """Let go. The entry lasts while another process, such as the test, still has it open."""
        os.close(self.fd)
        self._ledger.read(self.name)  # which sweeps it, if it has ended
