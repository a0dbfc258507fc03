"""`accelshard devices`."""

from __future__ import annotations

import json
from typing import Any

import click

from accelshard.cli import options
from accelshard.devices import NO_INDEX, Device
from accelshard.needs import Need
from accelshard.pool import Pool
from accelshard.report import display


@click.command("devices")
@options.as_json
@options.settings("simulate", "slots-per-device")
def command(as_json: bool, **values: Any) -> None:
    """List the accelerators, and why any is left out.

    \b
    Examples:
      accelshard devices
      accelshard devices --simulate 2xh100,1xl4 --json
    """
    settings = options.settings_for(values)
    need, pool = settings.need(), Pool(settings.pool)
    devices = sorted(pool.devices(fresh=True), key=lambda device: (device.vendor, device.index))
    if as_json:
        described = [_describe(device, need) for device in devices]
        click.echo(json.dumps({"version": 1, "devices": described}, indent=2))
    elif devices:
        rows = [
            (
                d.title,
                d.name,
                d.arch,
                display.size(d.memory_bytes),
                _slots(d, need),
                notes(d),
            )
            for d in devices
        ]
        headings = ("device", "name", "arch", "memory", "slots", "notes")
        display.console().print(display.table(headings, rows))
    else:
        click.echo("No accelerators: tests run on the CPU. To pretend, add --simulate 4xh100.")


def _slots(device: Device, need: Need) -> int:
    return need.slots(device) if device.usable else 0


def notes(device: Device) -> str:
    remarks = {
        "simulated": device.simulated,
        "one process at a time": device.one_process,
        "mostly filled from outside the pool, so used last": device.crowded,
        f"left out: {device.reason}": device.reason,
    }
    return "; ".join(remark for remark, applies in remarks.items() if applies)


def _describe(device: Device, need: Need) -> dict[str, object]:
    return {
        "id": device.id,
        "vendor": device.vendor,
        "index": None if device.index == NO_INDEX else device.index,
        "name": device.name,
        "arch": device.arch,
        "memory_bytes": device.memory_bytes,
        "slots": _slots(device, need),
        "usable": device.usable,
        "reason": device.reason or None,
        "simulated": device.simulated,
    }
