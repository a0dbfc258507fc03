"""Cancelling a run. The signal becomes an exception, so that each step tidies up as it unwinds."""

from __future__ import annotations

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager

from accelshard.base.errors import Error

_INTERRUPTED = 8  # Bazel's own status
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Cancelled(BaseException):
    """The user has asked for an end. It is no Error, since some steps carry on after those."""


@contextmanager
def cancellable() -> Iterator[None]:
    """Turn a cancel into an Error, once all that is inside has unwound."""
    owner = os.getpid()

    def cancel(*_: object) -> None:
        if os.getpid() != owner:  # a fork that has yet to become Bazel
            os._exit(_INTERRUPTED)
        for number in before:  # a second signal must not cut the tidying short
            signal.signal(number, signal.SIG_IGN)
        raise Cancelled

    heeded = [number for number in _SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.getsignal(number) for number in heeded}
    try:
        for number in heeded:
            signal.signal(number, cancel)
        yield
    except Cancelled:
        raise Error("interrupted", "run it again for a result", _INTERRUPTED) from None
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
