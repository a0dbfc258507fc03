"""The Outcome record."""

from __future__ import annotations

from accelshard.devices.device import Device
from accelshard.record import Record

CPU = "cpu"  # the architecture of a test that takes no lease


def arch_of(devices: list[Device]) -> str:
    return devices[0].kind if devices else CPU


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
    # For the summary, where each goes on from the test's name.
    size_note: str = ""
    blame: str = ""
