"""What `accelshard plan` says of one test, for Bazel and pytest alike."""

from __future__ import annotations

from accelshard.base.record import Record
from accelshard.devices import Device
from accelshard.needs import ALL, UNSTATED, Need
from accelshard.needs.spelling import spell
from accelshard.pool.fit import Misfit
from accelshard.pool.placement import Ticket

DEFAULT = "default"


class Forecast(Record):
    KIND = "forecast"

    name: str = ""
    gpus: int = 0  # that it would get or, if it is left out, that it asks for
    share: int = 0  # of each
    archs: tuple[str, ...] = ()  # of the devices that it may get
    source: str = DEFAULT
    seconds: float = 0.0  # estimates; 0: none yet
    peak: int = 0
    cause: str = ""  # these two, if it is left out
    reason: str = ""

    def on(self, ticket: Ticket | None, devices: list[Device]) -> Forecast:
        if not ticket:
            return self
        archs = tuple(sorted({device.kind for device in ticket.candidates(devices)}))
        return self.replace(gpus=ticket.count, share=max(ticket.acceptable.values()), archs=archs)

    def left_out(self, misfit: Misfit, need: Need, all_means: int) -> Forecast:
        gpus = all_means if need.gpus == ALL else need.count
        return self.replace(gpus=gpus, cause=misfit.cause, reason=misfit.reason)


def source_of(layers: list[tuple[str, Need]]) -> str:
    """Name the layers that decide something of a need. They come by name, the highest first."""
    names, need = [], UNSTATED
    for name, layer in layers:
        if (wider := need.over(layer.replace(slots_per_device=0))) != need:
            names.append(name)
            need = wider
    return ", ".join(names) or DEFAULT


def as_typed(need: Need) -> str:
    """Write a need as a [[need]] would have it."""
    texts = spell(need.replace(slots_per_device=0))
    if "exclusive" in texts:
        texts["exclusive"] = str(need.exclusive).lower()
    plain = ("true", "false")
    return ", ".join(
        f"{name} = {text}" if text.isdecimal() or text in plain else f'{name} = "{text}"'
        for name, text in texts.items()
    )


def rule_name(path: str, patterns: tuple[str, ...], need: Need) -> str:
    named = ", ".join(patterns[:3] + ("...",) * (len(patterns) > 3))
    return f"[[need]] for {named} in {path.rpartition('/')[2]} ({as_typed(need)})"
