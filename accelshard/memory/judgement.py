"""What a test's memory says of it: whether it kept to its size, and whether to try it again."""

from __future__ import annotations

from accelshard.base.record import Record
from accelshard.memory.advice import share_bytes, size, to_write
from accelshard.needs import Need
from accelshard.pool.held import HeldLease


class Judgement(Record):
    is_over_stated: bool = False  # so --strict-memory fails it
    is_unchecked: bool = False  # --strict-memory applies, but its peak or its size is unknown
    note: str = ""  # a phrase to follow its name, if it used too much


def judge(
    peak: int, is_measured: bool, lease: HeldLease, strict_need: Need | None, is_retry: bool
) -> Judgement:
    """Compare a peak with the lease's share and, under --strict-memory, with `strict_need`."""
    devices = lease.devices
    limit = strict_need.stated_bytes(devices) if strict_need else 0
    # A retry has whole devices, but next time the test will have only what it asks for.
    share = share_bytes(lease.need.shares(devices) if is_retry else lease.own.entry.shares, devices)
    judgement = Judgement(
        is_over_stated=0 < limit < peak,
        is_unchecked=bool(strict_need) and not (limit and is_measured),
    )
    if judgement.is_over_stated:
        excess = f"the {size(limit)} that it states, and --strict-memory is set"
    elif 0 < share < peak:
        excess = f"its share of {size(share)}"
    else:
        return judgement
    fix = to_write(peak, lease.smallest_device.memory_bytes)
    return judgement.replace(note=f"used {size(peak)}, over {excess}; {fix}")


def deserves_retry(lease: HeldLease, judgement: Judgement, has_leftovers: bool = False) -> bool:
    """Whether a test that ran out of memory may pass in a new process, alone on its devices.

    `has_leftovers`: earlier tests in its process may have kept memory.
    """
    return (lease.is_shared or has_leftovers) and not judgement.is_over_stated
