"""A bounded record of this host's runs: one line a lease, in two files a user."""

from __future__ import annotations

import os

from accelshard.devices.device import Device
from accelshard.needs.need import WHOLE
from accelshard.pool.ledger import OwnEntry
from accelshard.record import Record
from accelshard.statedir import StateDir, host_time

FORMAT = 1
MAX_FILE_BYTES = 4 << 20


class Run(Record):
    format: int = 0
    label: str = ""
    started: float = 0.0
    ended: float = 0.0
    waited: float = 0.0
    status: int = 0  # negative: the signal that killed it
    leaks: int = 0
    shares: dict[str, int] = {}
    titles: tuple[str, ...] = ()  # of the devices in `shares`
    simulated: bool = False
    peak: int | None = None  # bytes, on any one device

    @staticmethod
    def of(own: OwnEntry, devices: list[Device], waited: float, status: int, leaks: int) -> Run:
        lease = own.entry
        return Run(
            format=FORMAT,
            label=lease.label,
            started=lease.since,
            ended=lease.since + (host_time() - own.began),  # the wall clock may have been set
            waited=round(waited, 3),
            status=status,
            leaks=leaks,
            shares=lease.shares,
            titles=tuple(f"{device.title} {device.name}" for device in devices),
            simulated=lease.simulated,
        )

    def is_sound(self) -> bool:
        return (
            self.format == FORMAT
            and 0 < self.started <= self.ended < 2**33
            and 0 <= self.waited < 2**33
            and 0 <= (self.peak or 0) < 2**63
            and 0 < len(self.shares) == len(self.titles)
            and all(0 < share <= WHOLE for share in self.shares.values())
        )


def append(state: StateDir, run: Run) -> None:
    name = f"history.{os.geteuid()}"
    try:
        with open(state.open_own(name, 0o644), "ab", buffering=0) as file:
            file.write(f"\n{run.encode()}".encode())  # first, to end a line that was cut short
            size = file.tell()
            current = state.stat(name)
            if size > MAX_FILE_BYTES and current and current.st_size >= size:
                state.rename(name, f"{name}.old")
    except OSError:
        pass  # a test's result matters more than its record


def read(state: StateDir) -> list[Run]:
    """Every user's runs, oldest first."""
    runs = []
    for name in state.names():
        if name.startswith("history."):
            for line in state.read(name, limit=2 * MAX_FILE_BYTES).splitlines():
                try:
                    if (run := Run.decode(line)).is_sound():
                        runs.append(run)
                except ValueError:
                    continue
    return sorted(runs, key=lambda run: run.started)
