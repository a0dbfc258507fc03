"""The Outcome record."""

from __future__ import annotations

from accelshard.devices.device import Device
from accelshard.needs.need import WHOLE
from accelshard.pool.held import HeldLease
from accelshard.record import Record

CPU = "cpu"  # the architecture of a test that takes no lease


def arch_of(devices: list[Device]) -> str:
    return devices[0].kind if devices else CPU


class Extent(Record):
    """How much of the pool a test had."""

    devices: int = 0
    share: int = 0  # of each
    asked: int = 0  # the share before any estimate raised it
    device_bytes: int = 0  # 0: unknown
    is_sized: bool = False

    @property
    def asked_bytes(self) -> int:
        return self.device_bytes * self.asked // WHOLE

    @property
    def whole_devices(self) -> float:
        return self.devices * self.share / WHOLE


def extent_of(lease: HeldLease | None) -> Extent:
    if not lease or lease.is_guest:  # which takes no capacity
        return Extent()
    smallest = lease.smallest_device
    return Extent(
        devices=len(lease.devices),
        share=lease.own.entry.shares[smallest.id],
        asked=lease.need.share(smallest),
        device_bytes=smallest.memory_bytes,
        is_sized=lease.is_sized,
    )


class Outcome(Record):
    """One attempt at one shard of a test."""

    test: str = ""
    shard: str = ""  # as 0/4; "" for a test that is not sharded
    arch: str = CPU
    seconds: float = 0.0  # from its lease to its end
    waited: float = 0.0
    status: int = 0
    timed_out: bool = False
    was_skipped: bool = False
    peak: int = 0  # the bytes that it was seen to use, on any one device
    cached: int = 0  # by earlier cases in its worker; it may have used these too
    is_measured: bool = False  # if not, its true peak may be any higher one
    is_retry: bool = False  # with whole devices, after it ran out of memory
    # For the run's review.
    ended: float = 0.0  # on the host's clock
    extent: str = ""  # encoded
    # For the summary, where each goes on from the test's name.
    size_note: str = ""
    blame: str = ""

    @property
    def shard_count(self) -> int:
        return int(self.shard.partition("/")[2] or 1)
