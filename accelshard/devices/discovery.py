"""Asking every vendor for its devices, in a child process: their libraries hang and crash."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Callable

from accelshard import own_python
from accelshard.devices.device import Device
from accelshard.devices.turn import out_of_time
from accelshard.devices.vendors import vendor, vendor_names
from accelshard.errors import Error
from accelshard.record import Record
from accelshard.statedir import keep_trying

TIME_LIMIT = 20
_TICK = 0.25


class _Answer(Record):
    devices: tuple[str, ...] = ()
    cause: str = ""  # of an error
    fix: str = ""


def discover(sysroot: str, patience: float, beat: Callable[[], None]) -> list[Device]:
    """`beat` is called often while the driver is waited for."""
    child = subprocess.Popen(
        own_python.command(report, sysroot),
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
        if patience < TIME_LIMIT:
            raise out_of_time()
        raise Error(
            f"the driver did not answer in {TIME_LIMIT} s", "a device may be hung, so look at dmesg"
        )
    if child.returncode or not output.endswith(b"\n"):
        words = noise.decode(errors="replace").strip().rpartition("\n")[2] or "no message"
        raise Error(
            f"device discovery crashed with status {child.returncode}: {words}",
            "see what the vendor's own tool says, such as nvidia-smi",
        )
    answer = _Answer.decode(output[:-1].decode())
    if answer.cause:
        raise Error(answer.cause, answer.fix)
    return [Device.decode(line) for line in answer.devices]


def report(sysroot: str) -> None:
    """The child's side."""
    with open(os.dup(1), "w") as output:
        os.dup2(2, 1)  # the libraries print
        try:
            devices = [d for name in vendor_names() for d in vendor(name).discover(sysroot)]
            answer = _Answer(devices=tuple(d.encode() for d in _prefer_discrete(devices)))
        except Error as error:
            answer = _Answer(cause=error.cause, fix=error.fix)
        print(answer.encode(), file=output)
    os._exit(0)  # a library's exit handlers can hang too


def _prefer_discrete(devices: list[Device]) -> list[Device]:
    if not any((d.usable or d.faulty) and not d.integrated for d in devices):
        return devices
    reason = "integrated, beside a discrete GPU"
    return [d.replace(reason=reason, faulty=False) if d.integrated else d for d in devices]
