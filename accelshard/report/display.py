"""Tables and figures for people to read."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from accelshard.base.errors import printable
from accelshard.devices import GIB

LOG_WIDTH = 1000  # in a log, a folded row cannot be searched for


def console() -> Console:
    return Console(highlight=False, width=None if Console().is_terminal else LOG_WIDTH)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    grid = Table(box=None, pad_edge=False)
    for heading in headings:
        grid.add_column(heading.upper(), overflow="fold")
    for row in rows:
        grid.add_row(*(Text(printable(str(cell))) for cell in row))  # Text: no markup is read
    return grid


def size(memory_bytes: int) -> str:
    return f"{memory_bytes / GIB:.1f} GiB" if memory_bytes else "unknown"
