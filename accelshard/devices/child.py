"""Calling a vendor's library in a child process, since those libraries hang, crash and print."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Callable

from accelshard.base import children
from accelshard.base.record import Record
from accelshard.base.statedir import keep_trying

TIME_LIMIT = 20
_TICK = 0.25


class Reply(Record):
    line: str = ""
    crash: str = ""  # how it ended, and its last words


def ask(
    function: Callable[[str], None],
    argument: str,
    *,
    environ: dict[str, str] | None = None,
    patience: float = TIME_LIMIT,
    beat: Callable[[], None] = lambda: None,
) -> Reply | None:
    """`function` must call `reply`. `beat` is called often. None if time ran out."""
    child = subprocess.Popen(
        children.command(function, argument),
        env=environ,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )
    assert child.stdout
    assert child.stderr
    output = noise = b""
    has_ended = False
    with child.stdout, child.stderr:
        for pipe in (child.stdout, child.stderr):
            os.set_blocking(pipe.fileno(), False)
        # Ticks are counted, not time, so that a wrapper that was stopped does not blame the driver.
        for _ in range(round(min(patience, TIME_LIMIT) / _TICK)):
            has_ended = keep_trying(lambda: child.poll() is not None, _TICK)
            output += child.stdout.read() or b""
            noise += child.stderr.read() or b""
            if has_ended:
                break
            beat()
    if not has_ended:
        child.kill()  # and no wait: it may be stuck in the driver for good
        return None
    if child.returncode or not output.endswith(b"\n"):
        words = noise.decode(errors="replace").strip().rpartition("\n")[2] or "no message"
        return Reply(crash=f"crashed with status {child.returncode}: {words}")
    return Reply(line=output[:-1].decode())


def reply(find_answer: Callable[[], Record]) -> None:
    """The child's side."""
    with open(os.dup(1), "w") as output:
        os.dup2(2, 1)  # the libraries print
        print(find_answer().encode(), file=output)
    os._exit(0)  # a library's exit handlers can hang too
