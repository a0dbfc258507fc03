"""This process's descendants, from /proc."""

from __future__ import annotations

import os

from accelshard.devices import sysfs
from accelshard.record import Record


class Process(Record):
    pid: int = 0  # in our pid namespace, which need not be that of /proc
    name: str = ""
    pending: int = 0  # a mask of the signals that wait for it


def _process(status: dict[str, str], depth: int) -> Process:
    pid = status.get("NSpid", status["Pid"]).split()[depth]
    return Process(pid=int(pid), name=status["Name"], pending=int(status.get("ShdPnd", "0"), 16))


def descendants(spared: frozenset[int] = frozenset()) -> list[Process]:
    """Those still running, but for the `spared` and their own descendants."""
    me = sysfs.process_status("self")
    depth = len(me.get("NSpid", "0").split()) - 1
    children: dict[str, list[dict[str, str]]] = {}
    for entry in filter(str.isdecimal, os.listdir("/proc")):
        if status := sysfs.process_status(entry):
            children.setdefault(status["PPid"], []).append(status)
    found = []
    parents = [me["Pid"]]
    while parents:
        for status in children.pop(parents.pop(), ()):
            process = _process(status, depth)
            if process.pid not in spared:
                parents.append(status["Pid"])
                # A process whose first thread has ended looks like a zombie too.
                if not status["State"].startswith("Z") or status.get("Threads", "1") != "1":
                    found.append(process)
    return found


def pending_signals(child: int) -> set[int]:
    if sysfs.is_own_proc() and (status := sysfs.process_status(child)):
        mask = _process(status, -1).pending
    else:
        mask = next((process.pending for process in descendants() if process.pid == child), 0)
    return {bit + 1 for bit in range(mask.bit_length()) if mask >> bit & 1}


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
