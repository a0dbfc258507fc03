"""Whether devices can serve a need, and if not, whose fault that is. Every front end asks here."""

from __future__ import annotations

from accelshard.base.errors import Error
from accelshard.base.record import Record
from accelshard.devices import Device
from accelshard.needs import Need
from accelshard.pool.placement import Ticket, ticket_for

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

# Why a test is left out. Journals store these words.
CHOICE = "choice"  # a filter, a preset or an exclusion
HARDWARE = "hardware"
FAULT = "fault"  # it would run if a device were not faulty


class Misfit(Record):
    """Why a test does not run here."""

    cause: str = HARDWARE
    reason: str = ""
    devices: tuple[Device, ...] = ()  # after a fault, those that it might have got
    shortfall: str = ""  # of a pytest case, encoded: what a Bazel target would have to state


def fails_the_run(cause: str, require_all: bool) -> bool:
    """Say whether leaving a test out for this cause is a failure."""
    return cause == FAULT or (cause == HARDWARE and require_all)


def lack_of_accelerator(devices: list[Device]) -> str:
    if not devices:
        return "no accelerator (none found)"
    return f"no usable accelerator ({devices[0].title} is left out: {devices[0].reason})"


def fit(
    need: Need,
    devices: list[Device],
    ticket_of: Callable[[Need, list[Device]], Ticket] = ticket_for,
    capability: int = 0,
    require_all: bool = False,
) -> Ticket | Misfit | None:
    """Give the test's ticket, or why it can have none. None: it runs on the CPU.

    `ticket_of` adds the caller's own limits, such as a lease or tags, and raises Error past them.
    `capability` is the least that those limits ask for. With `require_all`, a test that would
    take a device does not fall back to the CPU.
    """
    if need.runs_on_cpu(devices):
        if require_all and need.count:
            return Misfit(cause=HARDWARE, reason=f"there is {lack_of_accelerator(devices)}")
        return None
    try:
        return ticket_of(need, devices)
    except Error as error:
        lack = Misfit(cause=HARDWARE, reason=error.cause)
    if not (faults := [f"{d.title} is faulty: {d.trouble}" for d in devices if d.trouble]):
        return lack
    wanted = [capability, need.min_capability, *(Device(arch=a).capability for a in need.arch)]
    mended = [device.mended(max(wanted)) for device in devices]
    try:
        candidates = ticket_of(need, mended).candidates(mended)
    except Error:
        return lack
    return Misfit(cause=FAULT, reason="; ".join(faults), devices=tuple(candidates))
