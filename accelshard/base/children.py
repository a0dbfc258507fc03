"""Runs one of our functions in a child process, on accelshard's own Python and packages.

Vendors' libraries hang, crash and print, and pytest's Python may lack our packages. The arguments
go to the child's standard input, and the result or Error comes back on its output, both as JSON.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import TypeVar

import accelshard
from accelshard.base import processes
from accelshard.base.errors import Error
from accelshard.base.statedir import keep_trying

Result = TypeVar("Result")

TIME_LIMIT = 20  # for a vendor's library
_TICK = 0.25
HOME = os.path.dirname(os.path.abspath(accelshard.__path__[0]))
_BOOTSTRAP = (
    "import importlib, sys; _, module, function, argument, paths, *_ = sys.argv; "
    "sys.path += paths.split('\\n'); "
    "getattr(importlib.import_module(module), function)(argument)"
)


class CrashError(Error):
    """A child ended without a reply."""

    def __init__(self, name: str, status: int, errors: bytes) -> None:
        words = errors.decode(errors="replace").strip().rpartition("\n")[2] or "no message"
        super().__init__(f"{name} failed in a child: {words}", "install accelshard again")
        self.description = f"crashed with status {status}: {words}"


def command(function: Callable[[str], None], argument: str) -> list[str]:
    """Give a command line that calls `function`, with none of the test's modules importable."""
    isolation = "-IS" if accelshard.library_path else "-I"
    python = accelshard.interpreter or sys.executable
    called = [function.__module__, function.__name__, argument]
    paths = "\n".join([HOME, *accelshard.library_path])
    return [python, isolation, "-c", _BOOTSTRAP, *called, paths]


def start(
    function: Callable[..., object],
    *arguments: object,
    environ: dict[str, str] | None = None,
    background: bool = False,
) -> subprocess.Popen[bytes]:
    """Start a child. One in the background has no output, and gets none of the test's signals."""
    output = subprocess.DEVNULL if background else subprocess.PIPE
    child = subprocess.Popen(
        command(_serve, function.__module__),
        env=environ,
        stdin=subprocess.PIPE,
        stdout=output,
        stderr=output,
        start_new_session=background,
    )
    assert child.stdin
    with suppress(BrokenPipeError), child.stdin:
        child.stdin.write(json.dumps([function.__name__, arguments]).encode())
    return child


def run(
    function: Callable[..., Result],
    *arguments: object,
    environ: dict[str, str] | None = None,
    time_limit: float = TIME_LIMIT,
    heartbeat: Callable[[], None] = lambda: None,
) -> Result:
    """Call `function` in a child. Raises its Error, CrashError or TimeoutError."""
    child = start(function, *arguments, environ=environ)
    assert child.stdout
    assert child.stderr
    received = {child.stdout: bytearray(), child.stderr: bytearray()}

    def has_ended() -> bool:
        status = child.poll()
        for pipe, data in received.items():
            os.set_blocking(pipe.fileno(), False)  # a process that it leaked may keep them open
            data += pipe.read() or b""
        return status is not None

    with child.stdout, child.stderr:
        while not keep_trying(has_ended, _TICK):
            heartbeat()
            # Count ticks, not time, so that a parent that was stopped does not blame the child.
            if (time_limit := time_limit - _TICK) <= 0:
                child.kill()  # and no wait: it may be stuck in a driver for good
                raise TimeoutError
    output, errors = map(bytes, received.values())
    if child.returncode or not output.endswith(b"\n"):
        raise CrashError(function.__name__, child.returncode, errors)
    reply = json.loads(output)
    if "cause" in reply:
        raise Error(reply["cause"], reply["fix"])
    result: Result = reply["result"]
    return result


def call(function: Callable[..., Result], *arguments: object) -> Result:
    """Call `function` where our packages can be imported: here if possible, or else in a child."""
    if not accelshard.interpreter:  # no wrapper lent us to this Python, so we are installed in it
        return function(*arguments)
    return run(function, *arguments, time_limit=float("inf"))


def _serve(module: str) -> None:
    # The kernel ends it with its parent, even if it hangs in a driver.
    processes.prctl(processes.PR_SET_PDEATHSIG, processes.signal.SIGKILL)
    name, arguments = json.load(sys.stdin)
    with open(os.dup(1), "w") as output:
        os.dup2(2, 1)  # what libraries print stays out of the reply
        try:
            reply = {"result": getattr(import_module(module), name)(*arguments)}
        except Error as error:
            reply = {"cause": error.cause, "fix": error.fix}
        print(json.dumps(reply), file=output)
    os._exit(0)  # a library's exit handlers can hang
