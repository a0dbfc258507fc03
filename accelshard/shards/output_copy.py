"""Copies a lone shard's output to a file, from which a report can be made if the shard crashes."""

from __future__ import annotations

import os
import select
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from accelshard.base import processes
from accelshard.base.errors import Error, write_whole


@contextmanager
def copying_output(log: Path, follow: Callable[[bytes], None] | None) -> Iterator[None]:
    """Copy stdout and stderr, unless they are a terminal, to `log` and to `follow`."""
    streams = [stream for stream in (1, 2) if not os.isatty(stream)]
    originals = {stream: os.dup(stream) for stream in streams}
    # One pipe for two streams that lead to one place, so that their order is kept.
    is_one = len(streams) == 2 and os.path.sameopenfile(1, 2)
    pipes = {stream: os.pipe() for stream in (streams[:1] if is_one else streams)}

    def copy() -> None:
        for _, inlet in pipes.values():
            os.close(inlet)
        _copy({outlet: stream for stream, (outlet, _) in pipes.items()}, log, follow)

    copier = processes.fork_helper(copy)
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
        has_failed = processes.wait_for(copier)
    if has_failed:
        raise Error("the shard's output could not be written whole", "free some disk space")


def _copy(streams: dict[int, int], log: Path, follow: Callable[[bytes], None] | None) -> None:
    failure = None
    with log.open("ab", buffering=0) as file:
        while streams:
            for outlet in select.select(list(streams), [], [])[0]:
                if not (chunk := os.read(outlet, 1 << 16)):
                    del streams[outlet]
                    continue
                with suppress(OSError):
                    file.write(chunk)
                if follow:
                    follow(chunk)
                try:
                    write_whole(streams[outlet], chunk)
                except BrokenPipeError:
                    pass  # the reader chose to leave
                except OSError as error:
                    failure = error
    if failure:
        raise failure
