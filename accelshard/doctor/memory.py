"""Whether tests' peaks of device memory can be measured here."""

from __future__ import annotations

from collections.abc import Iterator

from accelshard.base.children import TIME_LIMIT
from accelshard.devices import Device
from accelshard.doctor.finding import Finding
from accelshard.memory.snapshot import MEASURED_VENDORS
from accelshard.memory.trace import Trace
from accelshard.wrapper.measuring import measuring
from accelshard.wrapper.settings import Settings

_FIX = "state `memory` for large tests; --retry-oom works without figures"


def check(devices: list[Device], settings: Settings) -> Iterator[Finding]:
    gauged = [d for d in devices if d.vendor in MEASURED_VENDORS and not (d.simulated or d.assumed)]
    if others := [device for device in devices if device not in gauged]:
        yield Finding("ok", "memory", f"peaks are unknown on {_titles(others)}: no driver tells")
    by_doubt: dict[str, list[Device]] = {}
    for device, doubt in zip(gauged, _doubts(gauged, settings), strict=True):
        by_doubt.setdefault(doubt, []).append(device)
    for doubt, those in by_doubt.items():
        if doubt:
            text = f"peaks are unknown on {_titles(those)}: {doubt}"
            yield Finding("warning", "memory", text, _FIX)
        else:
            yield Finding("ok", "memory", f"peaks are measured on {_titles(those)}")


def _doubts(devices: list[Device], settings: Settings) -> list[str]:
    if not devices:
        return []
    with measuring(devices, settings, TIME_LIMIT) as samples:
        trace = Trace(samples)
        trace.catch_up()
    silence = "" if trace.end else "the sampler hung or crashed"
    return [trace.doubts.get(device.id, silence) for device in devices]


def _titles(devices: list[Device]) -> str:
    return ", ".join(device.title for device in devices)
