"""Starting a run's sampler, and ending it. The run never waits for it."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from accelshard.base import children
from accelshard.base.errors import say
from accelshard.devices import Device
from accelshard.memory import sampler
from accelshard.memory.trace import ASKS, TRACE
from accelshard.pool import PoolSettings


@contextmanager
def sampling(
    devices: list[Device], pool: PoolSettings, folder: Path, main: int = 0
) -> Iterator[str]:
    """Run a sampler in a new `folder`. Gives the folder's name, or "" if none is running.

    `main` is the pid of pytest's main process, which is measured although it has no lease.
    """
    child = None
    try:
        if devices:
            child = _start(devices, pool, folder, main)
    except OSError as error:
        say(f"warning: memory is not measured: cannot start the sampler: {error.strerror}")
    try:
        yield str(folder) if child else ""
    finally:
        if child:
            child.kill()
            with suppress(subprocess.TimeoutExpired):  # it may be stuck in the driver for good
                child.wait(0.2)


def _start(
    devices: list[Device], pool: PoolSettings, folder: Path, main: int
) -> subprocess.Popen[bytes]:
    folder.mkdir(0o700)
    (folder / TRACE).touch()
    os.mkfifo(folder / ASKS)
    lines = [device.encode() for device in devices]
    arguments = str(folder), pool.state_dir, pool.sysroot, os.getpid(), main, lines
    return children.start(sampler.run, *arguments, background=True)
