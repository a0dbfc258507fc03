"""`pytest --accelshard`, in which pytest is its own wrapper."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any, NoReturn

import pytest

from accelshard.base.errors import FAILED, Error, say
from accelshard.pool import TooFewDevicesError
from accelshard.pytest_plugin.leases import Renewer, set_environment
from accelshard.results.outcome import Outcome
from accelshard.wrapper import launch
from accelshard.wrapper.attempt import Attempt
from accelshard.wrapper.leasing import NoAcceleratorError
from accelshard.wrapper.settings import Settings
from accelshard.wrapper.supervise import Supervisor

_ATTEMPT = pytest.StashKey[Attempt]()


def lease_for_session(config: pytest.Config, settings: Settings) -> None:
    environ = dict(os.environ)
    # Stored, since collecting it as garbage in the child would end the parent's sampler.
    attempt = config.stash[_ATTEMPT] = Attempt(["pytest"], settings, environ)
    try:
        attempt.take_lease()
    except (TooFewDevicesError, NoAcceleratorError) as error:
        say(str(error))
        raise SystemExit(error.status) from None  # CI is promised 125, where pytest would give 4
    variables = attempt.prepare(environ, expects_pytest=True)
    if not _may_fork():
        config.pluginmanager.register(_InProcess(config, attempt))
    elif attempt.fork(supervisor := Supervisor()):
        # The parent judges the child, even after a crash.
        launch.exit_like(_status_of(lambda: attempt.supervise(supervisor)))
    set_environment(config, variables)


def _may_fork() -> bool:
    """Say whether pytest is the program. A caller of pytest.main would go on in the child."""
    program = Path(sys.argv[0])
    name = program.parent.name if program.name == "__main__.py" else program.name
    return name in ("pytest", "py.test") and threading.active_count() == 1


def _status_of(finish: Callable[[], Outcome]) -> int:
    try:
        return finish().status
    except Error as error:
        say(str(error))
        return error.status


class _InProcess:
    """Finishes the attempt on each way out that Python offers, where no parent can.

    A C library's call of exit(0) is not among them, and ends the run with 0 as under plain pytest.
    """

    def __init__(self, config: pytest.Config, attempt: Attempt) -> None:
        self._attempt, self._pid = attempt, os.getpid()
        self._renewer = Renewer([attempt.lease] if attempt.lease else [])
        self._has_session = False
        self._real_exit = os._exit
        self._patch = pytest.MonkeyPatch()
        self._patch.setattr(os, "_exit", self._exit)
        self._plugins = config.pluginmanager
        config.add_cleanup(self._finish_with_no_session)

    def _finish(self, status: int) -> int:
        self._patch.undo()
        self._renewer.stop()
        return _status_of(lambda: self._attempt.finish(status))

    def _exit(self, status: int) -> NoReturn:
        try:
            if os.getpid() == self._pid and status == 0:
                if capture := self._plugins.get_plugin("capturemanager"):
                    capture.suspend_global_capture()  # or nobody would see the reason
                status = self._finish(status)
        finally:
            self._real_exit(status)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_cmdline_main(self) -> Generator[None, Any, None]:
        self._has_session = True
        result = yield
        if result.excinfo:
            self._finish(FAILED)
        elif status := self._finish(int(result.get_result() or 0)):
            result.force_result(status)

    def _finish_with_no_session(self) -> None:
        if self._has_session:
            return
        reason = sys.exc_info()[1]
        has_exited_well = isinstance(reason, SystemExit) and not reason.code
        if (status := self._finish(0 if has_exited_well else FAILED)) and has_exited_well:
            raise SystemExit(status)
