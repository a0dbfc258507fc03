"""`accelshard status`."""

from __future__ import annotations

import json
import signal
import time
from contextlib import suppress
from typing import Any

import click
import psutil
from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

from accelshard.base.errors import Error, duration
from accelshard.cli import options
from accelshard.cli.devices import notes
from accelshard.needs import WHOLE
from accelshard.pool import Pool
from accelshard.pool.ledger import LEASE, NESTED_TICKET, TICKET, Entry, pid_namespace
from accelshard.pool.schedule import Lease, loads_of
from accelshard.report import display

_BAR_WIDTH = 20


@click.command("status")
@options.as_json
@click.option("--watch", is_flag=True, help="Keep the view up to date until Ctrl-C.")
@options.settings("simulate")
def command(as_json: bool, watch: bool, **values: Any) -> None:
    """Show who holds which device, and who waits.

    \b
    Examples:
      accelshard status --watch
      accelshard status --json
    """
    pool = Pool(options.settings_for(values).pool)
    console = display.console()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # to give the terminal back
    with suppress(KeyboardInterrupt):
        if watch and console.is_terminal and not as_json:
            with Live(console=console, screen=True, auto_refresh=False) as live:
                while True:
                    live.update(_view(pool), refresh=True)
                    time.sleep(1)
        while True:
            if as_json:
                click.echo(json.dumps(_document(pool), indent=None if watch else 2))
            else:
                console.print(_view(pool))
            if not watch:
                return
            time.sleep(1)


def _entries(pool: Pool) -> tuple[dict[str, Entry], dict[str, Entry]]:
    pool.ledger.state.reattach()
    tickets = pool.ledger.live(TICKET) | pool.ledger.live(NESTED_TICKET)
    return pool.ledger.live(LEASE), tickets


def _document(pool: Pool) -> dict[str, object]:
    def describe(name: str, entry: Entry) -> dict[str, object]:
        return {
            "label": entry.label,
            "case": pool.ledger.running_case(name) or None,
            "user": entry.user,
            "pid": entry.pid,
            "since": entry.since,
            "gpus": entry.count,
            "devices": list(entry.shares),
            "share": _share(entry),
            "simulated": entry.simulated,
        }

    leases, tickets = ([describe(*each) for each in kind.items()] for kind in _entries(pool))
    return {"version": 1, "leases": leases, "waiting": tickets}


def _view(pool: Pool) -> RenderableType:
    leases, tickets = _entries(pool)
    parts: list[RenderableType] = []
    try:
        devices = pool.devices()
    except Error as error:  # who holds what matters most just when the driver is in trouble
        devices = []
        parts.append(Text(f"Devices unknown: {error}\n"))
    device_ids = [device.id for device in devices]
    loads = loads_of([Lease(shares=entry.shares_of(device_ids)) for entry in leases.values()])
    if devices:
        rows = [(d.title, d.name, _bar(loads.get(d.id, 0) / WHOLE), notes(d)) for d in devices]
        parts += [display.table(("device", "name", "leased", "notes"), rows), ""]
    titles = {device.id: device.title for device in devices}

    def row(entry: Entry, devices: object, case: str = "") -> tuple[object, ...]:
        label = f"{entry.label}: {case}" if case else entry.label
        if entry.inside:
            label += " (inside a lease)"
        if entry.simulated:
            label += " (simulated)"
        age = duration(max(0, time.time() - entry.since))
        return (label, devices, f"{_share(entry):.0%}", entry.user, _process(entry), age)

    columns = ("devices", "share", "user", "process", "for")
    held = [
        row(
            entry, ", ".join(titles.get(d, d) for d in entry.shares), pool.ledger.running_case(name)
        )
        for name, entry in leases.items()
    ]
    parts.append(display.table(("holder", *columns), held) if held else "No leases.")
    if tickets:
        waiting = [row(ticket, ticket.count) for ticket in tickets.values()]
        parts += ["", display.table(("waiting", *columns), waiting)]
    return Group(*parts)


def _share(entry: Entry) -> float:
    return max(entry.shares.values(), default=WHOLE) / WHOLE


def _bar(load: float) -> str:
    filled = min(_BAR_WIDTH, round(load * _BAR_WIDTH + 0.499))
    return f"{'#' * filled:.<{_BAR_WIDTH}} {load:4.0%}"


def _process(entry: Entry) -> str:
    if entry.pid_namespace != pid_namespace():
        return "in a sandbox or container"
    try:
        stopped = psutil.Process(entry.pid).status() == psutil.STATUS_STOPPED
    except (psutil.Error, ValueError, OverflowError):
        return f"{entry.pid} (gone; its test runs on)"
    return f"{entry.pid} (stopped)" if stopped else str(entry.pid)
