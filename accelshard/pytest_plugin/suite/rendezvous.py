"""Ports on which a worker's ranks can meet, without meeting another worker's."""

from __future__ import annotations

import random
import socket
from contextlib import ExitStack, suppress

from accelshard.pytest_driver.worker_defaults import PORTS

# Below the ephemeral ports and PyTorch's defaults. Suites count upwards from their own.
_BLOCKS = range(20000, 29000, 16)
_OFFSETS = dict(zip(PORTS, (0, 8), strict=True))
# As the main process's hooks see them, so that a `setdefault` there is not taken for a choice.
PLACEHOLDERS = dict.fromkeys(_OFFSETS, "29500")


class Ports:
    """A block of ports that no other worker of any run has, until `close`."""

    def __init__(self) -> None:
        self.variables: dict[str, str] = {}  # none if no block is free
        # At random, so that a block whose connections are still closing is seldom the next.
        start = random.SystemRandom().randrange(len(_BLOCKS))
        for first in (*_BLOCKS[start:], *_BLOCKS[:start]):
            with suppress(OSError), ExitStack() as stack:
                # An abstract name is shared by just those who share the ports.
                stack.enter_context(socket.socket(socket.AF_UNIX)).bind(f"\0accelshard-{first}")
                for offset in _OFFSETS.values():
                    with socket.socket() as probe:
                        probe.bind(("", first + offset))
                self.variables = {name: str(first + offset) for name, offset in _OFFSETS.items()}
                self._lock = stack.pop_all()
                break

    def close(self) -> None:
        if self.variables:
            self._lock.close()
