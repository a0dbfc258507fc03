"""Which devices a request gets. Pure functions: no I/O and no clock."""

from __future__ import annotations

from accelshard.devices.device import Device
from accelshard.errors import Error, counted
from accelshard.pool.request import ALL, WHOLE, Request


class Demand:
    """A request set against a host: `count` of the `candidates`, each with its share."""

    def __init__(self, request: Request, devices: list[Device]) -> None:
        """Raises Error if the request can never fit."""
        suited = [d for d in devices if d.usable and not request.objection(d)]
        self.count = max(widest(suited), 1) if request.gpus == ALL else request.gpus
        request = request.replace(gpus=self.count)
        groups = _grouped([d for d in suited if not request.objection(d)], "vendor")
        self.candidates = [d for group in groups if len(group) >= self.count for d in group]
        if not self.candidates:
            raise _never_fits(request, devices, max(map(len, groups), default=0))
        self.shares = {device.id: request.share(device) for device in self.candidates}

    def place(self, loads: dict[str, int], reserved: set[str]) -> list[Device]:
        """The devices to grant now, or none. `reserved` are kept for earlier waiters."""
        free = [
            device
            for device in self.candidates
            if device.id not in reserved
            and loads.get(device.id, 0) + self.shares[device.id] <= WHOLE
        ]
        return self.best_of(free, loads)

    def best_of(self, devices: list[Device], loads: dict[str, int]) -> list[Device]:
        """Uncrowded devices first; then linked ones, then ones alike; then the least loaded."""
        ranked = sorted(devices, key=lambda device: (device.crowded, loads.get(device.id, 0)))
        choices = []
        for looseness, traits in enumerate((("island", "arch"), ("arch",), ())):
            for group in _grouped(ranked, "vendor", *traits):
                chosen = group[: self.count]
                if len(chosen) == self.count and (looseness or self.count == 1 or chosen[0].island):
                    crowded = sum(device.crowded for device in chosen)
                    load = sum(loads.get(device.id, 0) for device in chosen)
                    choices.append(((crowded, looseness, load), chosen))
        best = {device.id for device in min(choices, key=lambda c: c[0])[1]} if choices else set()
        return [device for device in devices if device.id in best]

    def could_avoid(self, reserved: set[str]) -> bool:
        return bool(self.best_of([d for d in self.candidates if d.id not in reserved], {}))

    def seats(self) -> int:
        """How many such requests an idle host runs at once, whatever order they end in."""
        total = 0
        for group in _grouped(self.candidates, "vendor"):
            slots = sorted(WHOLE // self.shares[device.id] for device in group)
            # One more must wait only if all but `count - 1` devices are full. Filling them takes
            # all their slots, and at least as many tests as the largest of them has.
            full = slots[: len(slots) - self.count + 1]
            total += max(-(-sum(full) // self.count), full[-1])
        return total


def widest(devices: list[Device]) -> int:
    """The most of these devices that one test can have."""
    groups = _grouped([device for device in devices if not device.parent], "vendor")
    return max(map(len, groups), default=min(len(devices), 1))


def _grouped(devices: list[Device], *traits: str) -> list[list[Device]]:
    groups: dict[tuple[object, ...], list[Device]] = {}
    for device in devices:
        groups.setdefault(tuple(getattr(device, trait) for trait in traits), []).append(device)
    return list(groups.values())


def _never_fits(request: Request, devices: list[Device], most: int) -> Error:
    needs = f"the test needs {counted(request.gpus, 'device')}"
    if not devices:
        return Error(f"{needs}, but this host has no accelerator", "see `accelshard doctor`")
    left_out: dict[str, list[str]] = {}
    for device in devices:
        if reason := device.reason or request.objection(device):
            left_out.setdefault(reason, []).append(device.title)
    reasons = "; ".join(f"{', '.join(titles)}: {reason}" for reason, titles in left_out.items())
    of_one_vendor = " of one vendor" if most and len(_grouped(devices, "vendor")) > 1 else ""
    cause = f"{needs}{of_one_vendor}, but this host has {most or 'none'} that can serve it"
    return Error(
        f"{cause} ({reasons})" if reasons else cause,
        "ask for less, or for what `accelshard devices` lists as usable",
    )
