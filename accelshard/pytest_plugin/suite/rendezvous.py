"""Ports on which a worker's ranks can meet, without meeting another worker's."""

from __future__ import annotations

import random
import socket
from contextlib import suppress

from accelshard.base.errors import Error

# Below the ephemeral ports and PyTorch's defaults. Suites count upwards from their own.
_BLOCKS = range(20000, 29000, 16)
_OFFSETS = {"MASTER_PORT": 0, "PET_MASTER_PORT": 8}  # for torch.distributed, and for torchrun


class Ports:
    """A block of ports that no other worker of any run has, until `close`."""

    def __init__(self) -> None:
        # At random, so that a block whose connections are still closing is seldom the next.
        for first in random.SystemRandom().sample(_BLOCKS, len(_BLOCKS)):
            self._lock = socket.socket(socket.AF_UNIX)
            with suppress(OSError):
                # An abstract name is shared by just those who share the ports.
                self._lock.bind(f"\0accelshard-port-{first}")
                for offset in _OFFSETS.values():
                    with socket.socket() as probe:
                        probe.bind(("", first + offset))
                self.variables = {name: str(first + offset) for name, offset in _OFFSETS.items()}
                return
            self.close()
        cause = f"no port from {_BLOCKS.start} to {_BLOCKS.stop} is free for a worker"
        raise Error(cause, "run fewer workers at once")

    def close(self) -> None:
        self._lock.close()
