"""Starting a test as a shell would have, and ending as it did."""

from __future__ import annotations

import errno
import fcntl
import os
import sys

from accelshard.base.errors import CANNOT_RUN, NOT_FOUND, Error, say
from accelshard.base.processes import signal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

_LEASE_DESCRIPTOR = 100  # above those that scripts redirect by number


def original_environment() -> dict[str, str]:
    """Give the environment that this process was started with: Python adds LC_CTYPE to its own."""
    with open("/proc/self/environ", "rb") as file:
        pairs = [entry.partition("=") for entry in os.fsdecode(file.read()).split("\0")]
    return {name: value for name, equals, value in pairs if name and equals}


def find_program(name: str, environ: dict[str, str]) -> str:
    """Find a program as a shell would. Call it before the wait, so that a typo fails at once."""
    folders = environ.get("PATH", os.defpath).split(":")
    paths = [name] if "/" in name else [os.path.join(folder or ".", name) for folder in folders]
    if name == "pytest":  # an IDE or a CI script may call us by path, in an inactive environment
        ours = (sys.argv[0], os.path.realpath(sys.argv[0]), sys.executable)
        paths += [os.path.join(os.path.dirname(os.path.abspath(each)), name) for each in ours]
    refused = ""
    for path in paths:
        if os.path.isfile(path) and os.access(path, os.X_OK):
            return path
        if os.path.isfile(path) or (path == name and os.path.exists(path)):
            refused = refused or path
    if refused:
        raise Error(f"cannot run {refused}: not an executable file", "try chmod +x", CANNOT_RUN)
    where = "" if "/" in name else " on PATH"
    raise Error(f"{name!r} was not found{where}", "check its spelling and its folder", NOT_FOUND)


def become(
    program: str, command: list[str], environ: dict[str, str], lease: int | None
) -> NoReturn:
    """Replace this forked process with the test."""
    status = CANNOT_RUN
    try:
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores these two, whatever it got
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        if lease is not None:
            # The test holds the lease too, so that it outlives a wrapper that is killed.
            lowest = min(_LEASE_DESCRIPTOR, os.sysconf("SC_OPEN_MAX") // 2)
            fcntl.fcntl(lease, fcntl.F_DUPFD, lowest)
        try:
            os.execve(program, command, environ)
        except OSError as error:
            if error.errno != errno.ENOEXEC or _is_binary(program):
                raise
            os.execve("/bin/sh", ["/bin/sh", program, *command[1:]], environ)
    except FileNotFoundError:
        say(f"cannot run {program}: its interpreter was not found; check its #! line and line ends")
        status = NOT_FOUND
    except OSError as error:
        say(f"cannot run {program}: {error.strerror}")
    finally:
        os._exit(status)


def _is_binary(path: str) -> bool:
    with open(path, "rb") as file:
        return b"\0" in file.readline(256)


def exit_like(status: int) -> NoReturn:
    """Exit with `status` or, if it is negative, die by that signal."""
    if status < 0:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours would overwrite the test's core
        if -status not in (signal.SIGKILL, 32, 33):  # no handler can be set for these
            signal.signal(-status, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        os.kill(os.getpid(), -status)
        status = 128 - status  # a container's first process survives that
    os._exit(status)  # tearing the interpreter down would only delay the next test
