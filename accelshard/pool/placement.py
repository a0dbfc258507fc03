"""Which devices can serve a need, and which of them are best. No I/O and no clock."""

from __future__ import annotations

from accelshard.base.errors import Error, counted
from accelshard.base.record import Record
from accelshard.devices import BLOCK_SHAPES, NO_INDEX, Device
from accelshard.needs import ALL, WHOLE, Need, divide_up


class Ticket(Record):
    """A need resolved for one host: it takes `count` of the acceptable devices."""

    count: int = 1
    acceptable: dict[str, int] = {}  # by device, the share that it would take there
    name: str = ""
    arrival: int = 0  # a later ticket has a larger number
    run: str = ""
    rank: int = 0  # within its run, lowest first
    seconds: float = 0.0  # expected; 0: unknown

    def candidates(self, devices: list[Device]) -> list[Device]:
        return [device for device in devices if device.id in self.acceptable]

    def competes_with(self, other: Ticket) -> bool:
        return not self.acceptable.keys().isdisjoint(other.acceptable)

    def asks_the_same_as(self, other: Ticket) -> bool:
        return (self.count, self.acceptable) == (other.count, other.acceptable)

    def shares_on(self, devices: list[Device]) -> dict[str, int]:
        return {device.id: self.acceptable[device.id] for device in devices}


def ticket_for(need: Need, devices: list[Device]) -> Ticket:
    """Give a need's ticket on these devices. Raise Error if the need can never fit."""
    suited = [d for d in devices if d.usable and not need.objection(d)]
    count = max(widest(suited), 1) if need.gpus == ALL else need.count
    need = need.replace(gpus=count)
    groups = grouped([d for d in suited if not need.objection(d)], "vendor")
    candidates = [
        device for group in groups for members in _device_sets(count, group) for device in members
    ]
    if not candidates:
        raise _never_fits(need, devices, max(map(len, groups), default=0))
    return Ticket(count=count, acceptable={device.id: need.share(device) for device in candidates})


def raised(ticket: Ticket, devices: list[Device], reserve: int, ceilings: dict[str, int]) -> Ticket:
    """Raise a ticket's shares to `reserve` bytes, capped by devices and an outer lease's share."""
    if not reserve:
        return ticket
    candidates = ticket.candidates(devices)
    acceptable = {}
    for device in _large_enough(ticket.count, candidates, reserve):
        wanted = divide_up(reserve * WHOLE, device.memory_bytes or 1)
        wanted = min(wanted, ceilings.get(device.id, WHOLE))
        acceptable[device.id] = max(wanted, ticket.acceptable[device.id])
    return ticket.replace(acceptable=acceptable)


def _large_enough(count: int, candidates: list[Device], reserve: int) -> list[Device]:
    """List the devices that hold `reserve` or, if too few do, the largest and nearly as large."""
    sizes = sorted({device.memory_bytes for device in candidates}, reverse=True)
    for least in (reserve, *(min(reserve, size * 9 // 10) for size in sizes)):
        large = [device for device in candidates if device.memory_bytes >= least]
        if best_of(count, large, {}):
            return large
    return candidates


def with_room(ticket: Ticket, devices: list[Device], loads: dict[str, int]) -> list[Device]:
    """List those of `devices` that have room for the ticket's share."""
    return [
        device
        for device in ticket.candidates(devices)
        if loads.get(device.id, 0) + ticket.acceptable[device.id] <= WHOLE
    ]


def place(ticket: Ticket, devices: list[Device], loads: dict[str, int]) -> list[Device]:
    """Choose the best of `devices` that have room for the ticket, or none."""
    roomy = with_room(ticket, devices, loads)
    return best_of(ticket.count, roomy, loads) if len(roomy) >= ticket.count else []


def best_of(count: int, devices: list[Device], loads: dict[str, int]) -> list[Device]:
    """Choose `count` devices: uncrowded, then linked, alike, on fewest cards, and least loaded."""
    ranked = sorted(devices, key=lambda device: (device.crowded, loads.get(device.id, 0)))
    choices = []
    likenesses = (("island", "arch"), ("arch",), ()) if count > 1 else ((),)
    for looseness, fields in enumerate(likenesses):
        for group in grouped(ranked, "vendor", *fields):
            for members in _device_sets(count, group):
                chosen = _on_fewest_cards(count, members, loads)
                if chosen[0].island or "island" not in fields:
                    crowded = sum(device.crowded for device in chosen)
                    cards = len({device.card for device in chosen})
                    load = sum(loads.get(device.id, 0) for device in chosen)
                    choices.append(((crowded, looseness, cards, load), chosen))
    if not choices:
        return []
    _, best = min(choices, key=lambda choice: choice[0])
    best_ids = {device.id for device in best}
    return [device for device in devices if device.id in best_ids]


def _device_sets(count: int, devices: list[Device]) -> list[list[Device]]:
    """List the sets of one vendor's devices from which a test may have any `count`."""
    if devices[0].position == NO_INDEX:
        return [devices] if len(devices) >= count else []
    if count not in BLOCK_SHAPES:
        return []

    def block(size: int, member: Device) -> list[Device]:
        return [d for d in devices if d.position // size == member.position // size]

    firsts = [d for d in devices if d.position % count == 0 and len(block(count, d)) == count]
    # First those with the fewest neighbours to spare, which leaves large blocks whole.
    firsts.sort(key=lambda first: [len(block(size, first)) for size in BLOCK_SHAPES])
    return [block(count, first) for first in firsts]


def _on_fewest_cards(count: int, ranked: list[Device], loads: dict[str, int]) -> list[Device]:
    if count == 1:
        return ranked[:1]

    chosen: list[Device] = []

    def cost(card: list[Device]) -> tuple[bool, int, int, int]:
        """Rank a card. Of equals, the one with least to spare wins, which leaves others whole."""
        taken = card[: count - len(chosen)]
        load = sum(loads.get(device.id, 0) for device in taken)
        return card[0].crowded, -len(taken), load, len(card)

    cards = grouped(ranked, "crowded", "card")
    while len(chosen) < count:
        cards.sort(key=cost)
        chosen += cards.pop(0)[: count - len(chosen)]
    return chosen


def widest(devices: list[Device]) -> int:
    """Give the most of these devices that one test can have."""
    groups = grouped([device for device in devices if not device.slice_of], "vendor")
    counts = [n for group in groups for n in (len(group), *BLOCK_SHAPES) if _device_sets(n, group)]
    return max(counts, default=min(len(devices), 1))


def grouped(devices: list[Device], *fields: str) -> list[list[Device]]:
    groups: dict[tuple[object, ...], list[Device]] = {}
    for device in devices:
        groups.setdefault(tuple(getattr(device, field) for field in fields), []).append(device)
    return list(groups.values())


def _never_fits(need: Need, devices: list[Device], most: int) -> Error:
    needs = f"the test needs {counted(need.count, 'device')}"
    if not devices:
        return Error(f"{needs}, but this host has no accelerator", "see `accelshard doctor`")
    lacks_only_a_block = most >= need.count  # as only a mesh can
    if lacks_only_a_block and need.count not in BLOCK_SHAPES:
        cause = f"a process cannot have {need.count} TPU chips, only 1, 2, 4 or 8"
        return Error(cause, "ask for one of those")
    if lacks_only_a_block:
        return Error(
            f"{needs}, but no {need.count} of the TPU chips that can serve it form an aligned block"
            + left_out(need, devices),
            f"ask for fewer, or make chips 0 to {need.count - 1} available",
        )
    if most and len(grouped(devices, "vendor")) > 1:
        needs += " of one vendor"
    cause = f"{needs}, but this host has {most or 'none'} that can serve it"
    return Error(cause + left_out(need, devices), _fix_for_too_few(devices))


def _fix_for_too_few(devices: list[Device]) -> str:
    has_none = not any(device.usable for device in devices)
    for device in devices:
        if device.unlisted:
            return device.fix
        if device.faulty and has_none:
            return f"for {device.title}, {device.fix}"
    return "ask for less, or for what `accelshard devices` lists as usable"


def left_out(need: Need, devices: list[Device]) -> str:
    """Say why devices cannot serve a need, in brackets, or give ""."""
    titles: dict[str, list[str]] = {}  # by reason
    for device in devices:
        if reason := device.reason or need.objection(device):
            titles.setdefault(reason, []).append(device.title)
    reasons = "; ".join(f"{', '.join(named)}: {reason}" for reason, named in titles.items())
    return f" ({reasons})" if reasons else ""
