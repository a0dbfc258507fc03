"""History that a test writes, and the report that reads it."""

import json
import os

from accelshard.base.statedir import StateDir
from accelshard.needs import WHOLE
from accelshard.results import history

NOON = 1769860800  # 2026-01-31 12:00 UTC
GIB = 1 << 30


def append(machine, *records):
    state = StateDir(str(machine.state))
    for each in records:
        history.append(state, each)
    os.close(state.fd)


def lease(label, start, end, devices="a", share=WHOLE // 2, **fields):
    """Each letter of `devices` is one, of 80 GiB."""
    return history.PastLease(
        label=label,
        started=NOON + start,
        ended=NOON + end,
        shares=dict.fromkeys(devices, share),
        titles=tuple(devices),
        device_bytes=80 * GIB,
        leased_bytes=80 * GIB * share // WHOLE,
        **fields,
    )


def record(machine, *arguments, **fields):
    append(machine, lease(*arguments, **fields))


def report(machine, *options):
    return json.loads(machine.ok("report", "--format", "json", *options, TZ="UTC"))


def table(machine, title, *options):
    """From the Markdown: its rows, each by the headings."""
    text = machine.ok("report", "--format", "markdown", *options).replace("\\", "")
    lines = text.partition(f"### {title}")[2].partition("\n#")[0].splitlines()
    rows = [line[2:-2].split(" | ") for line in lines if line.startswith("| ")]
    return [dict(zip(rows[0], row, strict=True)) for row in rows[1:]]
