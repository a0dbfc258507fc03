"""What the top process of a sharded run keeps beside its shards: a folder, and copies of output."""

from __future__ import annotations

import os
import select
import shutil
import signal
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from accelshard.base import processes
from accelshard.base.errors import Error, write_whole


def fill_closed_streams() -> None:
    """Otherwise the next file to be opened would become a shard's stdin or stdout."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


@contextmanager
def folder() -> Iterator[Path]:
    """It is removed even if this process is killed, once its forks have ended too."""
    try:
        path = Path(tempfile.mkdtemp(prefix="accelshard-"))
    except OSError as error:
        raise Error(f"cannot make a folder: {error.strerror}", "set TMPDIR") from None
    watched, held = os.pipe()

    def sweep() -> None:
        for descriptor in (0, 1, 2, held):
            os.close(descriptor)
        os.read(watched, 1)
        shutil.rmtree(path, ignore_errors=True)

    sweeper = 0
    try:
        sweeper = _fork_helper(sweep)
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)
        if sweeper:
            processes.send(sweeper, signal.SIGKILL)
            _wait_for(sweeper)
        os.close(watched)
        os.close(held)


@contextmanager
def copying_output(log: Path) -> Iterator[None]:
    """What is written to stdout and stderr, unless it is for a terminal, also goes to `log`."""
    streams = [stream for stream in (1, 2) if not os.isatty(stream)]
    originals = {stream: os.dup(stream) for stream in streams}
    # One pipe for two streams that lead to one place, so that their order is kept.
    is_one = len(streams) == 2 and os.path.sameopenfile(1, 2)
    pipes = {stream: os.pipe() for stream in (streams[:1] if is_one else streams)}

    def copy() -> None:
        for _, inlet in pipes.values():
            os.close(inlet)
        _copy({outlet: stream for stream, (outlet, _) in pipes.items()}, log)

    copier = _fork_helper(copy)
    for stream in streams:
        _, inlet = pipes[1] if is_one else pipes[stream]
        os.dup2(inlet, stream)
    for pipe in pipes.values():
        for end in pipe:
            os.close(end)
    try:
        yield
    finally:
        for stream, original in originals.items():
            os.dup2(original, stream)
            os.close(original)
        has_failed = _wait_for(copier)
    if has_failed:
        raise Error("the shard's output could not be written whole", "free some disk space")


def _copy(streams: dict[int, int], log: Path) -> None:
    failure = None
    with log.open("ab", buffering=0) as file:
        while streams:
            for outlet in select.select(list(streams), [], [])[0]:
                if not (chunk := os.read(outlet, 1 << 16)):
                    del streams[outlet]
                    continue
                with suppress(OSError):
                    file.write(chunk)
                try:
                    write_whole(streams[outlet], chunk)
                except BrokenPipeError:
                    pass  # the reader chose to leave
                except OSError as error:
                    failure = error
    if failure:
        raise failure


def _fork_helper(work: Callable[[], None]) -> int:
    """A child that outlasts a cancel, and ends by itself."""
    held_back = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        if not (pid := os.fork()):
            status = 1
            try:
                work()
                status = 0
            finally:
                os._exit(status)
        return pid
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, held_back)


def _wait_for(pid: int) -> int:
    try:
        return os.waitpid(pid, 0)[1]
    except ChildProcessError:  # the caller ignores SIGCHLD
        return 0
