"""Lending workers the terminal: its output under -s, and all of it to one worker at a time."""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pytest

from accelshard.pytest_plugin.suite.benchmarks import measuring_option

Streams = tuple[tuple[int, int], ...]  # a standard stream's number, and a descriptor for it


def reason_for_turns(option: Any) -> str:
    """Name the option that needs one process at a time, with the terminal, or give ""."""
    reasons = {
        "--pdb": getattr(option, "usepdb", False),
        "--trace": getattr(option, "trace", False),
        "-n 0": option.numprocesses == 0,
    }
    return next((name for name in reasons if reasons[name]), "") or measuring_option(option)


def save_streams() -> Streams:
    """Duplicate the main process's standard input and output, before pytest captures them."""
    return tuple((number, os.dup(number)) for number in (0, 1))


def streams_to_lend(saved: Streams, option: Any, takes_turns: bool) -> Streams:
    if takes_turns:
        return saved
    return saved[1:] if getattr(option, "capture", "no") in ("no", "tee-sys") else ()


def attach(config: pytest.Config, streams: Streams) -> None:
    """Connect a worker to the lent streams, in place of execnet's /dev/null."""
    manager: Any = config.pluginmanager.get_plugin("capturemanager")
    capturing = manager and manager._global_capturing
    if capturing and streams:
        capturing.suspend_capturing(in_=True)
    for number, descriptor in streams:
        os.dup2(descriptor, number)
        if saved := getattr(getattr(capturing, ("in_", "out")[number], None), "targetfd_save", 0):
            os.dup2(descriptor, saved, inheritable=False)
        os.close(descriptor)
        if number == 0:  # commands that are piped in may be meant for the next worker's debugger
            sys.stdin._CHUNK_SIZE = 1  # type: ignore[union-attr]
    if capturing and streams:
        capturing.resume_capturing()
        capturing.suspend_capturing()


@contextmanager
def hearing_ctrl_c() -> Iterator[None]:
    """Let Ctrl-C interrupt a case. A worker that takes turns ignores it outside its cases."""
    if is_ignored := signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        if is_ignored and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
