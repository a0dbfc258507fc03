"""Finding processes in /proc, and starting and signalling them."""

from __future__ import annotations

import os
import time
from os import listdir  # by name, since a suite may mock that of the module

from accelshard.base.record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal as signal
    from collections.abc import Callable, Iterable
    from typing import Any
else:
    # `signal` without its enums, which take a tenth of a test's cost to build.
    import _signal as signal

PR_SET_PDEATHSIG, _PR_SET_NAME, PR_SET_CHILD_SUBREAPER = 1, 15, 36


class Process(Record):
    pid: int = 0  # in our pid namespace, which need not be that of /proc
    entry: str = ""  # its folder in /proc
    name: str = ""
    pending: int = 0  # a mask of the signals that wait for it


def _read(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return file.read().decode(errors="replace")
    except OSError:
        return ""


def process_status(process: int | str) -> dict[str, str]:
    """Give the fields of a process's /proc status, or none once it has ended."""
    fields = (line.partition(":") for line in _read(f"/proc/{process}/status").splitlines())
    return {key: value.strip() for key, _, value in fields}


def is_own_proc() -> bool:
    """Say whether /proc numbers processes as our pid namespace does."""
    return os.readlink("/proc/self") == str(os.getpid())


def mounts() -> list[tuple[str, str, str, str]]:
    """List each mount's point, mounted subtree, type and source."""
    found = []
    for line in _read("/proc/self/mountinfo").splitlines():
        mount, _, filesystem = line.partition(" - ")
        _, _, _, root, point, *_ = mount.split(" ")
        kind, source, *_ = filesystem.split(" ")
        found.append((point.replace(r"\040", " "), root, kind, source))
    return found


def mount_of(path: str) -> tuple[str, str, str, str]:
    """Give the mount that holds a path. Of two at one point, the later one covers the other."""
    holding = [mount for mount in mounts() if f"{path}/".startswith(f"{mount[0].rstrip('/')}/")]
    return max(reversed(holding), key=lambda mount: len(mount[0]), default=("", "", "", ""))


def _process(status: dict[str, str], depth: int) -> Process:
    pid = status.get("NSpid", status["Pid"]).split()[depth]
    pending = int(status.get("ShdPnd", "0"), 16)
    return Process(pid=int(pid), entry=status["Pid"], name=status["Name"], pending=pending)


def all_pids() -> list[int]:
    """List the processes as /proc numbers them."""
    return [int(entry) for entry in listdir("/proc") if entry.isdecimal()]


def is_running(status: dict[str, str]) -> bool:
    # A process whose first thread has ended looks like a zombie too.
    return not status.get("State", "Z").startswith("Z") or status.get("Threads", "1") != "1"


def descendants(spared: frozenset[int] = frozenset(), of: Iterable[str] = ()) -> list[Process]:
    """List this process's running descendants, but for the `spared` and their own descendants.

    With `of`, list the processes that have these folders in /proc, and their descendants.
    """
    me = process_status("self")
    depth = len(me.get("NSpid", "0").split()) - 1
    children: dict[str, list[dict[str, str]]] = {}
    roots = set(of)
    for pid in all_pids():
        if (depth or pid not in spared) and (status := process_status(pid)):
            children.setdefault("" if str(pid) in roots else status["PPid"], []).append(status)
    found = []
    parents = ["" if roots else me["Pid"]]
    while parents:
        for status in children.pop(parents.pop(), ()):
            process = _process(status, depth)
            if process.pid not in spared:
                parents.append(status["Pid"])
                if is_running(status):
                    found.append(process)
    return found


def environment_of(entry: str) -> str:
    return _read(f"/proc/{entry}/environ")


def start_tick(entry: str) -> int:
    """Give the clock tick, counted from boot, in which a process started. 0 once it has ended."""
    return int("".join(_read(f"/proc/{entry}/stat").rpartition(") ")[2].split()[19:20]) or 0)


def describe(listed: list[Process]) -> str:
    return ", ".join(f"{process.name} (pid {process.pid})" for process in listed[:5])


def pending_signals(child: int) -> set[int]:
    if is_own_proc() and (status := process_status(child)):
        mask = _process(status, -1).pending
    else:
        mask = next((process.pending for process in descendants() if process.pid == child), 0)
    return {bit + 1 for bit in range(mask.bit_length()) if mask >> bit & 1}


def is_alive(pid: int) -> bool:
    """Say whether a process has yet to end. A container's init may leave a zombie for ever."""
    try:
        os.getpgid(pid)
    except ProcessLookupError:
        return False
    return not is_own_proc() or is_running(process_status(pid))


def rename(name: str) -> None:
    prctl(_PR_SET_NAME, name.encode())


def has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def send(pid: int, number: int) -> None:
    try:
        os.kill(pid, number)
    except (ProcessLookupError, PermissionError):
        pass  # it has ended, or has changed user


def fork_helper(work: Callable[[], None]) -> int:
    """Run `work` in a child that ignores signals, and so outlasts a cancel."""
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


def wait_for(pid: int) -> int:
    try:
        return os.waitpid(pid, 0)[1]
    except ChildProcessError:  # the caller ignores SIGCHLD
        return 0


def prctl(option: int, value: int | bytes) -> None:
    import _ctypes  # without ctypes, which would build forty classes for this one call

    library: Any = _ctypes
    library.call_function(library.dlsym(library.dlopen(None), "prctl"), (option, value, 0, 0, 0))


def keep_continuing() -> None:
    """Have the kernel send this process SIGCONT every second, so that it cannot stay stopped.

    A helper process would not do, since it could be stopped too. Children inherit no timer.
    """
    import ctypes
    import struct

    signal.signal(signal.SIGCONT, lambda *_: None)  # a timer whose signal is ignored fires once
    library, timer = ctypes.CDLL("librt.so.1"), ctypes.c_void_p()
    event = struct.pack("Pii", 0, signal.SIGCONT, 0).ljust(64, b"\0")  # a sigevent, for a signal
    if not library.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(timer)):
        library.timer_settime(timer, 0, struct.pack("4l", 1, 0, 1, 0), None)


def identity() -> str:
    """Give this process's id and start time, since ids alone repeat in pid namespaces."""
    return f"{os.getpid()}.{start_tick('self')}"
