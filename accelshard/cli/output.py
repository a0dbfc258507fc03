"""Standard output that waits for a slow reader, and fails in one line when it is full or closed."""

from __future__ import annotations

import errno
import io
import sys
from typing import Any

from accelshard.base.errors import Error, write_whole

CLOSED = OSError(errno.EBADF, "it is closed")


def unwritable(error: OSError) -> Error:
    return Error(f"cannot write to standard output: {error.strerror}", "send it somewhere else")


class _Stream(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            write_whole(self.fileno(), bytes(data))
        except OSError as error:
            if self.fileno() == 1:  # of stderr, there is nowhere to complain
                raise unwritable(error) from None
        return len(data)


class _Closed(io.RawIOBase):
    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        if data:
            raise unwritable(CLOSED)
        return 0


def guard_streams() -> None:
    sys.stdout = _guarded(1, sys.stdout) if sys.stdout else _text(_Closed(), "utf-8", "replace")
    sys.stderr = _guarded(2, sys.stderr) if sys.stderr else _text(io.BytesIO(), "utf-8", "replace")


def _guarded(descriptor: int, original: Any) -> io.TextIOWrapper:
    return _text(_Stream(descriptor, "w", closefd=False), original.encoding, original.errors)


def _text(raw: Any, encoding: str, errors: str) -> io.TextIOWrapper:
    # With no buffer, nothing is left to fail again as Python exits.
    return io.TextIOWrapper(raw, encoding, errors, write_through=True)
