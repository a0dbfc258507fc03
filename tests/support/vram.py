"""For tests that accelshard runs: device memory that the stand-in NVML reports, and that runs out.

A process holds a MiB for each byte that it has locked in its GPU's file, so the kernel frees it.
"""

import fcntl
import os
import random
import struct
import threading
import time
from contextlib import contextmanager
from functools import cache
from pathlib import Path

FOLDER = Path(__file__).parent
_FLOCK = "hhqqi4x"
_START = random.SystemRandom().getrandbits(32) << 24
_held = {}  # by GPU


@cache
def _file(gpu):
    return os.open(FOLDER / gpu, os.O_RDWR | os.O_CREAT)


def _others(file, start=0, end=2**62):
    if start >= end:
        return 0
    asked = struct.pack(_FLOCK, fcntl.F_WRLCK, 0, start, end - start, 0)
    kind, _, at, length, _ = struct.unpack(_FLOCK, fcntl.fcntl(file, fcntl.F_GETLK, asked))
    if kind == fcntl.F_UNLCK:
        return 0
    return length + _others(file, start, at) + _others(file, at + length, end)


def allocate(mib, gpu=None):
    """A negative amount frees."""
    gpu = gpu or os.environ["CUDA_VISIBLE_DEVICES"].split(",")[0]
    file, total = _file(gpu), _held.get(gpu, 0) + mib
    fcntl.flock(file, fcntl.LOCK_EX)
    try:
        if mib > 0 and _others(file) + total > int((FOLDER / "size").read_text()):
            raise RuntimeError(f"CUDA out of memory. Tried to allocate {mib} MiB")
        if total:
            fcntl.lockf(file, fcntl.LOCK_EX, total, _START)
        fcntl.lockf(file, fcntl.LOCK_UN, 1 << 23, _START + total)
        _held[gpu] = total
    finally:
        fcntl.flock(file, fcntl.LOCK_UN)


def start_cuda_in_thread(ends):
    """For a stand-in that `names_threads`."""
    thread = threading.Thread(target=time.sleep, args=[0 if ends else 600], daemon=True)
    thread.start()
    until(lambda: os.path.exists(f"/proc/self/task/{thread.native_id}") != ends)
    (FOLDER / f"thread.{os.getpid()}").write_text(str(thread.native_id))


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)


def seen():
    """Returns once a sampler has had a whole look, and written it down."""
    looks = FOLDER / "looks"
    enough = looks.stat().st_size + 3 * len(list(FOLDER.glob("[0-9]*")))
    until(lambda: looks.stat().st_size >= enough)


@contextmanager
def holding(mib):
    allocate(mib)
    try:
        seen()
        yield
    finally:
        allocate(-mib)


def tell(event):
    (FOLDER / event).touch()


def happened(event):
    return (FOLDER / event).exists()


def hog(mib):
    """While "collide" has happened, it holds on until the victim has tried."""
    with holding(mib):
        tell("full")
        until(lambda: happened("tried") or not happened("collide"))


def victim(mib):
    until(lambda: happened("full") or not happened("collide"))
    try:
        with holding(mib):
            pass
    finally:
        seen()
        tell("tried")
