"""The memory sampler's process. It samples as often as its budget of CPU time allows."""

from __future__ import annotations

import os
import select
import time
from contextlib import suppress

from accelshard.base.statedir import StateDir, host_time
from accelshard.base.token_bucket import TokenBucket
from accelshard.devices import Device
from accelshard.memory import trace
from accelshard.memory.snapshot import Snapshots
from accelshard.pool.ledger import Ledger

_SHORTEST_INTERVAL = 0.05
_CORE_FOR_SAMPLES, _CORE_FOR_ASKS = 0.012, 0.004
_BURST_FOR_ASKS = 0.1  # seconds of a core
_PRICE_OF_WAITING = 0.1  # for a slow driver, as a part of the price of as much CPU time
_LATENESS = 1.0  # that a busy host may cause


def run(
    folder: str, state_dir: str, sysroot: str, parent: int, main: int, encoded_devices: list[str]
) -> None:
    if os.getppid() == parent:  # or else it died before the kernel could be told to end us too
        devices = list(map(Device.decode, encoded_devices))
        _Sampler(folder, Snapshots(Ledger(StateDir(state_dir)), devices, sysroot, main)).run()


class _Sampler:
    def __init__(self, folder: str, snapshots: Snapshots) -> None:
        self._folder, self._snapshots = folder, snapshots
        self._trace = os.open(f"{folder}/{trace.TRACE}", os.O_WRONLY | os.O_APPEND)
        self._asks = os.open(f"{folder}/{trace.ASKS}", os.O_RDWR)
        self._written = 0
        self._interval = _SHORTEST_INTERVAL
        self._cost = 0.0  # of a sample, in seconds of a core; smoothed
        self._due = 0.0
        self._next_sample_by = float("inf")
        self._for_asks = TokenBucket(_CORE_FOR_ASKS, _BURST_FOR_ASKS)

    def run(self) -> None:
        # What it costs to meet every process for the first time sets no pace.
        self._sample(*((trace.DOUBT, *doubt) for doubt in self._snapshots.doubts.items()))
        spent = time.process_time()
        while self._written < trace.MAX_BYTES:
            askers = self._wait()
            took = self._sample()
            spent, before = time.process_time(), spent
            self._cost += (spent - before - self._cost) / 8
            self._interval = max(_SHORTEST_INTERVAL, self._cost / _CORE_FOR_SAMPLES)
            if askers:
                self._for_asks.spend(max(self._cost, took * _PRICE_OF_WAITING))
            for asker in askers:
                self._answer(asker, self._for_asks.pause())

    def _wait(self) -> list[str]:
        """Wait until a sample is due or requested, and give the names of those who asked."""
        if select.select([self._asks], [], [], max(0, self._due - time.monotonic()))[0]:
            return os.read(self._asks, 1 << 16).decode().split()
        return []

    def _sample(self, *first_lines: tuple[str, ...]) -> float:
        """Take a sample, and give the seconds that it took."""
        began = time.monotonic()
        changes = self._snapshots.changes()
        took = time.monotonic() - began
        self._due = began + took + self._interval
        if (lateness := host_time() - self._next_sample_by) >= 0:
            changes.append((trace.LATE, f"{lateness:.2f}"))
        # Rounded here, so that the sampler and its readers judge by the same deadline.
        self._next_sample_by = round(host_time() + self._interval + 2 * took + _LATENESS, 2)
        lines = [*first_lines, *changes, (trace.LOOKED, str(self._next_sample_by))]
        text = "".join("\t".join(fields) + "\n" for fields in lines)
        self._written += os.write(self._trace, text.encode())
        return took

    def _answer(self, asker: str, pause: float) -> None:
        """Say that a sample has been taken, and for how many seconds to ask for no other."""
        with suppress(OSError):  # it has ended
            fifo = os.open(f"{self._folder}/{asker}", os.O_WRONLY | os.O_NONBLOCK)
            try:
                os.write(fifo, b"%f\n" % pause)
            finally:
                os.close(fifo)
