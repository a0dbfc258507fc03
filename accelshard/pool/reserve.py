"""Turns a test's expected peak into the memory that is reserved for it."""

from __future__ import annotations

from accelshard.devices import Device
from accelshard.needs import WHOLE, Need

EVERYTHING = 1 << 50  # more bytes than any device has
_HEADROOM_PERCENT = 15


def with_headroom(peak: int) -> int:
    return peak + peak * _HEADROOM_PERCENT // 100


def reserve_for(peak: int, need: Need, candidates: list[Device]) -> int:
    """Give the bytes to reserve on each device: 0 if the test states a size, or a slot will do."""
    sized = [device for device in candidates if device.memory_bytes or peak >= EVERYTHING]
    exceeds_a_slot = any(peak * WHOLE > need.share(d) * d.memory_bytes for d in sized)
    return with_headroom(peak) if exceeds_a_slot and not need.states_size else 0
