"""What a worker leaves behind if it dies in a case: what the case printed, and where it was."""

from __future__ import annotations

import faulthandler
import os
import re
import signal
from contextlib import suppress
from os import ftruncate
from traceback import extract_tb
from typing import Any

import pytest

STACKS_SIGNAL = signal.SIGRTMAX - 3  # faulthandler answers it even while a thread holds the GIL
_CHAINED = (signal.SIGTERM, signal.SIGHUP)  # which mostly come to the whole process group
_MOST_BYTES = 50_000  # of each part, from its end
# Of faulthandler's stacks: pytest's call of the case and all below it, and the worker's threads.
_NOISE = re.compile(
    r'^  File ".*/_pytest/.*", line \d+ in pytest_\w+\n(  .*\n?)*'
    r'|^Thread .*\n(  File "(<string>|.*/execnet/gateway_base\.py)".*\n)+\n'
    r"|^Thread .*\n(  .*\n)?  .* in _answer_forks\n\n",
    re.MULTILINE,
)


class Recorder:
    """In a worker, directs the stacks that Python and pytest's plugins dump to a file."""

    def __init__(self, config: pytest.Config, path: str) -> None:
        self._config = config
        self._file = open(path, "a", errors="backslashreplace")  # noqa: SIM115
        self._nowhere = open(os.devnull, "w", errors="ignore")  # noqa: SIM115
        self._writer: Any = None
        faulthandler.register(STACKS_SIGNAL, self._file)
        for number in _CHAINED:
            if signal.getsignal(number) is signal.SIG_DFL:
                faulthandler.register(number, self._file, chain=True)
        os.register_at_fork(after_in_child=_stop_in_fork)

    def start(self, has_terminal: bool) -> dict[str, int]:
        """Give the descriptors of the files in which pytest captures output, by stream."""
        plugins = self._config.pluginmanager
        if faulthandler.is_enabled():
            faulthandler.enable(self._file)
        if plugins.has_plugin("terminalreporter") and not has_terminal:
            self._writer = self._config.get_terminal_writer()
            self.mute()
        capturing = getattr(plugins.get_plugin("capturemanager"), "_global_capturing", None)
        parts = {f"std{name}": getattr(capturing, name, None) for name in ("out", "err")}
        return {
            name: part.tmpfile.fileno()
            for name, part in parts.items()
            if part and hasattr(part, "targetfd")
        }

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self, settings: Any) -> None:
        """Keep the stacks that pytest-timeout's thread method writes to the terminal."""
        if self._writer and settings.method == "thread":
            self._writer._file = self._file

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        if excinfo.type is KeyboardInterrupt:
            self._file.write("Most recent call first:\n")
            for at in reversed(extract_tb(excinfo.tb)):  # in faulthandler's form
                self._file.write(f'  File "{at.filename}", line {at.lineno} in {at.name}\n')
            self._file.flush()

    def mute(self) -> None:
        """Discard what pytest writes to the terminal, and what it has written."""
        if self._writer and self._writer._file is not self._nowhere:
            self._writer._file = self._nowhere
            self._file.flush()
            ftruncate(self._file.fileno(), 0)


def _stop_in_fork() -> None:
    if faulthandler.is_enabled():
        faulthandler.enable(2)
    for number in _CHAINED:
        if signal.getsignal(number) is signal.SIG_DFL:  # or else a case's handler would be lost
            faulthandler.unregister(number)


class PostMortem:
    """In the main process, reads a worker's stacks and captured output, even after its death."""

    def __init__(self, path: str) -> None:
        self._path, self._stacks = path, ""
        self._captured: dict[str, int] = {}
        self._printed: dict[str, str] = {}

    @property
    def is_recording(self) -> bool:
        return os.path.exists(self._path)

    def keep_captured(self, entry: str, descriptors: dict[str, int]) -> None:
        """Open the worker's capture files, which have no names and so would go with it."""
        for name, descriptor in descriptors.items():
            with suppress(OSError):
                self._captured[name] = os.open(f"/proc/{entry}/fd/{descriptor}", os.O_RDONLY)

    def stacks(self) -> str:
        """Give the stacks as first seen, since a signal that ends the worker adds them again."""
        with suppress(OSError), open(self._path, "rb") as file:
            self._stacks = self._stacks or _NOISE.sub("", _tail(file.fileno()))
        return self._stacks

    def printed(self) -> dict[str, str]:
        """Give the output as first seen, since pytest drops it if a signal ends the case's wait."""
        for name, descriptor in self._captured.items():
            self._printed[name] = self._printed.get(name) or _tail(descriptor)
        return self._printed

    def text(self, reports: list[pytest.TestReport]) -> str:
        """Give the stacks and output for a crash's report. `reports` are of finished phases."""
        parts = [("Where it was", self.stacks()), *(reports[-1].sections if reports else ())]
        parts += [(f"Captured {name}", text) for name, text in self.printed().items()]
        return "".join(
            f"\n{f' {title} ':-^70}\n{text.strip(chr(10))}"
            for title, text in parts
            if "\n" in text.strip() or (text.strip() and title.startswith("Captured"))
        )

    def close(self) -> None:
        while self._captured:
            os.close(self._captured.popitem()[1])


def _tail(descriptor: int) -> str:
    start = max(0, os.fstat(descriptor).st_size - _MOST_BYTES)
    text = os.pread(descriptor, _MOST_BYTES, start).decode(errors="replace")
    return f"[...] {text}" if start else text
