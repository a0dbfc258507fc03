"""Asking every vendor for its devices, in a child process: their libraries hang and crash."""

import os
import subprocess
import sys

import accelshard
from accelshard.devices.device import Device
from accelshard.devices.vendors import vendor, vendor_names
from accelshard.errors import FAILED, Error

TIME_LIMIT = 20
_CHILD = (
    "import sys; _, sysroot, *paths = sys.argv; sys.path += paths; "
    "from accelshard.devices.discovery import report; report(sysroot)"
)


def discover(sysroot: str) -> list[Device]:
    isolation = "-IS" if accelshard.library_path else "-I"
    paths = accelshard.library_path or [os.path.dirname(accelshard.__path__[0])]
    child = subprocess.Popen(
        [sys.executable, isolation, "-c", _CHILD, sysroot, *paths],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        errors="replace",
    )
    try:
        answer, noise = child.communicate(timeout=TIME_LIMIT)
    except subprocess.TimeoutExpired:
        child.kill()  # and no wait: it may be stuck in the driver for good
        raise Error(
            f"the driver did not answer in {TIME_LIMIT} s; a device may be hung, so look at dmesg"
        ) from None
    if child.returncode == FAILED:
        raise Error(answer)
    if child.returncode or not answer.endswith("end\n"):
        words = noise.strip().rpartition("\n")[2] or "no message"
        raise Error(f"device discovery crashed with status {child.returncode}: {words}")
    return [Device.decode(line) for line in answer.splitlines()[:-1]]


def report(sysroot: str) -> None:
    """The child's side."""
    status = 0
    with open(os.dup(1), "w") as answer:
        os.dup2(2, 1)  # the libraries print
        try:
            devices = [d for name in vendor_names() for d in vendor(name).discover(sysroot)]
            lines = [device.encode() for device in _prefer_discrete(devices)]
            print(*lines, "end", sep="\n", file=answer)
        except Error as error:
            answer.write(str(error))
            status = FAILED
    os._exit(status)  # a library's exit handlers can hang too


def _prefer_discrete(devices: list[Device]) -> list[Device]:
    if not any((d.usable or d.faulty) and not d.integrated for d in devices):
        return devices
    reason = "integrated, beside a discrete GPU"
    return [d.replace(reason=reason, faulty=False) if d.integrated else d for d in devices]
