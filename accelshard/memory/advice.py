"""Messages about a test's memory. Each line is about one test, which the caller names."""

from __future__ import annotations

from accelshard.devices import GIB, MIB, Device
from accelshard.memory.trace import MAIN, OUTSIDE, Neighbour
from accelshard.needs import WHOLE, divide_up
from accelshard.pool.reserve import with_headroom

TYPE_CHECKING = False
if TYPE_CHECKING:
    from accelshard.memory.exhaustion import Shortage

RETRIED = "passed only on a retry, alone on its devices"
UNCHECKED = "was not held to the memory that it states: its peak is unknown"
_MOST_NAMED = 5


def size(amount: int) -> str:
    return f"{amount / GIB:.1f} GiB" if amount >= GIB else f"{divide_up(amount, MIB)} MiB"


def share_bytes(shares: dict[str, int], devices: list[Device]) -> int:
    """Give a lease's share in bytes, on the device where it is least. 0: unknown."""
    return min(
        (d.memory_bytes * shares[d.id] // WHOLE for d in devices if d.id in shares), default=0
    )


def bytes_to_state(peak: int) -> int:
    wanted = with_headroom(peak)
    step = GIB if wanted >= 2 * GIB else 64 * MIB
    return divide_up(wanted, step) * step


def to_write(peak: int, device_bytes: int) -> str:
    if (amount := bytes_to_state(peak)) > device_bytes:
        return 'write memory = "100%"'
    text = f"{amount // MIB}MiB" if amount % GIB else f"{amount // GIB}GiB"
    return f'write memory = "{text}"'


def takes_too_much(neighbour: Neighbour, devices: list[Device]) -> bool:
    return neighbour.held > _share_of(neighbour, devices)


def ran_out(shortage: Shortage, where: str) -> str:
    if not shortage.fullness:
        return f"ran out of memory {where}"
    return f"ran out of memory {where} (to judge by a device that was {shortage.fullness:.0%} full)"


def first_said(words: str) -> str:
    return f"first failed with: {words}"


def beside(neighbours: list[Neighbour], devices: list[Device], user: str) -> str:
    """Describe a test's devices and neighbours. `user` is the reader, who need not be named."""
    where = ", ".join(device.title for device in devices)
    if not neighbours:
        return f"on {where}, where no neighbour was seen"
    named = [_describe(neighbour, devices, user) for neighbour in neighbours[:_MOST_NAMED]]
    if len(neighbours) > _MOST_NAMED:
        named.append(f"and {len(neighbours) - _MOST_NAMED} more")
    return f"on {where}, beside {'; '.join(named)}"


def _describe(neighbour: Neighbour, devices: list[Device], user: str) -> str:
    holder = neighbour.holder
    if holder.lease == OUTSIDE:
        return f"processes outside the pool, which held {size(neighbour.held)}"
    if holder.lease == MAIN:
        return f"pytest's main process, which held {size(neighbour.held)}"
    name = holder.label if holder.user == user else f"{holder.label} (of {holder.user})"
    if not neighbour.held:
        return f"{name}, whose memory is unknown"
    text = f"{name}, which held {size(neighbour.held)}"
    if takes_too_much(neighbour, devices) and (share := _share_of(neighbour, devices)):
        text += f" on a share of {size(share)}"
    return text


def _share_of(neighbour: Neighbour, devices: list[Device]) -> int:
    return share_bytes(neighbour.holder.shares, [d for d in devices if d.id == neighbour.device])
