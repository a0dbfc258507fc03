"""A second trace of each lease, which deleting files cannot remove.

systemd's RemoveIPC deletes a user's files in /dev/shm at logout, while their tests run on. So a
holder also read-locks one byte of the state directory itself for each of its devices. The byte's
offset gives the lease's slot and a digest of the device.
"""

from __future__ import annotations

import fcntl
import os
from itertools import pairwise

from accelshard.base.statedir import StateDir

MAX_SLOT = 1 << 30
_BYTES_PER_SLOT = 1 << 32
# The kind of lock that belongs to an open file, not to a process. Some Pythons lack their names.
_F_OFD_GETLK, _F_OFD_SETLK = 36, 37


def digest(device_id: str) -> int:
    # Even, so that the kernel never joins two locks into one.
    return 2 * (int.from_bytes(device_id.encode(errors="replace"), "big") % (2**31 - 1))


def _fcntl(descriptor: int, command: int, kind: int, start: int, length: int) -> tuple[int, int]:
    """Run a lock command, and give the kind and offset of the lock that the kernel answers with."""
    # A struct flock: two shorts, then the start, the length and a pid. `struct` is slow to import.
    lock = memoryview(bytearray(32))
    shorts, longs = lock.cast("h"), lock.cast("q")
    shorts[0], longs[1], longs[2] = kind, start, length
    try:
        lock[:] = fcntl.fcntl(descriptor, command, bytes(lock))
    except OSError:
        return fcntl.F_UNLCK, 0  # not every kernel has these locks, and the files are the rule
    return shorts[0], longs[1]


class SlotLock:
    def __init__(self, state: StateDir, slot: int, device_ids: list[str]) -> None:
        self._fd = state.open(".")
        for device in device_ids:
            offset = slot * _BYTES_PER_SLOT + digest(device)
            _fcntl(self._fd, _F_OFD_SETLK, fcntl.F_RDLCK, offset, 1)

    def release(self) -> None:
        _fcntl(self._fd, _F_OFD_SETLK, fcntl.F_UNLCK, 0, 0)  # a fork may have the descriptor too
        os.close(self._fd)


def locked_apart_from(state: StateDir, slots: set[int]) -> set[tuple[int, int]]:
    """Give the slot and the device digest of each lock that is not on one of `slots`."""
    edges = [-1, *sorted(slots), MAX_SLOT]
    gaps = [
        ((below + 1) * _BYTES_PER_SLOT, above * _BYTES_PER_SLOT) for below, above in pairwise(edges)
    ]
    found = set()
    while gaps:
        start, end = gaps.pop()
        if start < end:
            kind, offset = _fcntl(state.fd, _F_OFD_GETLK, fcntl.F_WRLCK, start, end - start)
            if kind != fcntl.F_UNLCK and offset >= start:
                found.add(divmod(offset, _BYTES_PER_SLOT))
                gaps += [(start, offset), (offset + 1, end)]
    return found
