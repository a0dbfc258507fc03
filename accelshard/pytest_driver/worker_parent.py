"""The parent of one pytest worker: it sets the environment, and clears the devices afterwards.

pytest's main process holds the lease, and frees it only when this process has ended. The worker has
no descriptor of it, which a server that is left running would inherit.
"""

from __future__ import annotations

import os
import signal
import sys

import accelshard
from accelshard.base.errors import Error, say
from accelshard.base.record import Record
from accelshard.base.statedir import StateDir
from accelshard.wrapper import launch
from accelshard.wrapper.inherited import InheritedLease
from accelshard.wrapper.supervise import Supervisor

PYTHONS_ARGUMENTS = "--python-arguments"  # execnet appends them to this process's own


class WorkerSettings(Record):
    python: str = ""
    variables: dict[str, str] = {}
    unset: tuple[str, ...] = ()
    state_dir: str = ""
    lease: str = ""  # its name in the ledger
    leaks_file: str = ""
    ignores_ctrl_c: bool = False  # until it runs a case, since that may be for another's debugger


class Leaks(Record):
    ended: int = 0
    left: tuple[str, ...] = ()  # the folders in /proc of those that use no device


def supervise_worker(settings_file: str) -> None:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # nothing to tidy, so no traceback
    with open(settings_file) as file:
        settings = WorkerSettings.decode(file.read())
    if settings.ignores_ctrl_c:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    main = os.getppid()
    start = sys.argv.index(PYTHONS_ARGUMENTS) + 1
    command = [settings.python, *sys.argv[start:]]
    inherited = launch.original_environment()
    environ = {k: v for k, v in inherited.items() if k not in settings.unset} | settings.variables
    try:
        has_lease = _hold(settings) is not None
        supervisor = Supervisor()
        if not supervisor.fork(has_lease):
            launch.become(settings.python, command, environ, None)
    except Error as error:
        say(str(error))
        launch.exit_like(error.status)
    status = supervisor.wait_for_test()
    lease = InheritedLease.of(environ) or InheritedLease()
    accelshard.library_path = tuple(sys.path)  # for the child that asks the driver
    ended = supervisor.end_device_users(lease.leased_devices())
    if os.getppid() != main:  # it was killed, so the run is over
        supervisor.end_rest()
    left = tuple(process.entry for process in supervisor.left_running())
    if (ended or left) and os.path.isdir(os.path.dirname(settings.leaks_file)):
        with open(settings.leaks_file, "w") as file:
            file.write(Leaks(ended=ended, left=left).encode())
    launch.exit_like(status)


def _hold(settings: WorkerSettings) -> int | None:
    """Open the lease, so that it lasts as long as the worker even if the main process is killed."""
    try:
        return (
            StateDir(settings.state_dir).open(settings.lease, os.O_RDWR) if settings.lease else None
        )
    except OSError:
        return None  # its files were deleted, and its holder is about to publish them again
