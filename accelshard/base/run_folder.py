"""The private folder in which a run keeps its journals and its other working files."""

from __future__ import annotations

import os
import shutil
import signal
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from accelshard.base import processes
from accelshard.base.errors import Error


def fill_closed_streams() -> None:
    """Open /dev/null on closed standard streams, or our next file would become a child's stream."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


@contextmanager
def run_folder() -> Iterator[Path]:
    """Make the folder. It is removed even if this process is killed, once its forks have ended."""
    try:
        path = Path(tempfile.mkdtemp(prefix="accelshard-"))
    except OSError as error:
        raise Error(f"cannot make a folder: {error.strerror}", "set TMPDIR") from None
    with removing(path):
        yield path


@contextmanager
def removing(*paths: Path) -> Iterator[int]:
    """Remove files or folders at the end, even after a SIGKILL. Give the pid of the remover."""
    watched, held = os.pipe()

    def remove() -> None:
        for path in paths:
            with suppress(OSError):
                shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink()

    def remove_when_orphaned() -> None:
        os.setsid()  # out of reach of a SIGKILL to the whole group
        # It must not keep a lease alive, or a pipe that the caller reads to its end.
        os.dup2(watched, 0)
        os.closerange(1, max(map(int, os.listdir("/proc/self/fd"))) + 1)
        os.read(0, 1)
        remove()

    owner, remover = os.getpid(), 0
    try:
        with suppress(OSError):  # with no room for a process, the run matters more
            remover = processes.fork_helper(remove_when_orphaned)
        yield remover
    finally:
        if os.getpid() == owner:
            remove()
            if remover:
                processes.send(remover, signal.SIGKILL)
                processes.wait_for(remover)
        os.close(watched)
        os.close(held)
