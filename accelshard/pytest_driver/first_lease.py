"""The devices that a suite is collected with: a slot on each that has room.

pytest's main process starts under such a lease, so that conftests see what they would under xdist.
"""

from __future__ import annotations

import os
import threading
from contextlib import suppress
from functools import partial

from accelshard.base.errors import Error
from accelshard.base.statedir import keep_trying
from accelshard.devices import Device
from accelshard.needs import ALL, Need
from accelshard.pool import GaveUpError, Hint, Pool
from accelshard.pool.fit import fit
from accelshard.pool.held import HeldLease
from accelshard.pool.placement import Ticket, widest, with_room
from accelshard.pool.schedule import Lease, loads_of
from accelshard.results import history
from accelshard.wrapper.leasing import label_for
from accelshard.wrapper.settings import Settings

_HAS_STARTED = "has-started"  # a FIFO in the run folder
_PATIENCE = 5.0


def ticket_up_to(most: int, pool: Pool, need: Need, devices: list[Device]) -> Ticket:
    """Give a need's ticket, for no more than `most` devices unless that is 0."""
    count = pool.ticket(need, devices).count if need.gpus == ALL else need.count
    for fewer in range(most, 1, -1) if 0 < most < count else ():
        with suppress(Error):  # TPU chips come only in blocks
            return pool.ticket(need.replace(gpus=fewer), devices)
    return pool.ticket(need.replace(gpus=1 if 0 < most < count else count), devices)


def collection_need(settings: Settings, pool: Pool, devices: list[Device]) -> Need:
    """Give a slot on each device that the run may see. It is for no device if there is none."""
    own = settings.need()
    need = own.replace(gpus=ALL, memory_bytes=0, memory_share=0, exclusive=None)
    ticket = own.count and fit(need, devices, partial(ticket_up_to, settings.max_gpus, pool))
    return need.replace(gpus=ticket.count) if isinstance(ticket, Ticket) else Need(gpus=0)


def count_with_room(ticket: Ticket, devices: list[Device], leases: list[Lease]) -> int:
    """Count the most devices, up to the ticket's own number, that it could have beside `leases`."""
    return min(widest(with_room(ticket, devices, loads_of(leases))), ticket.count)


def narrowed_to_room(need: Need, pool: Pool, devices: list[Device], ignoring: str = "") -> Need:
    """Lower a need to the devices that have room now, apart from the lease named `ignoring`."""
    if not need.count or pool.scope(devices).within:  # inside a lease, a slot is never waited for
        return need
    leases = [lease for lease in pool.view(devices).leases() if lease.name != ignoring]
    return need.replace(gpus=count_with_room(pool.ticket(need, devices), devices, leases) or 1)


def take_first_lease(settings: Settings) -> HeldLease | None:
    """Give None if the main process must see no device, which it might keep from the workers."""
    if not settings.need().count:
        return None
    pool = Pool(settings.pool)
    devices = pool.devices_for_test()
    need = collection_need(settings, pool, devices)
    if not need.count or any(device.one_process for device in devices if device.usable):
        return None
    label, hint = label_for(["pytest"], settings), Hint(run=settings.pool.run)
    try:
        return pool.lease(narrowed_to_room(need, pool, devices), label, devices, hint)
    except GaveUpError as error:
        history.record_wait(error)
        raise


def hold_until_started(lease: HeldLease, folder: str) -> threading.Thread:
    """Give a thread, yet to be started, that ends the lease when `end_first_lease` is called.

    pytest is not given the lease itself, which a script around it or a conftest's child would keep.
    """
    os.mkfifo(f"{folder}/{_HAS_STARTED}")
    fifo = os.open(f"{folder}/{_HAS_STARTED}", os.O_RDWR)

    def release() -> None:
        os.read(fifo, 1)
        lease.release(has_failed=False)

    return threading.Thread(target=release, daemon=True)


def end_first_lease(folder: str, name: str, pool: Pool) -> None:
    with suppress(OSError), open(f"{folder}/{_HAS_STARTED}", "r+b", buffering=0) as fifo:
        fifo.write(b"1")
        keep_trying(lambda: not pool.ledger.read(name), _PATIENCE)
