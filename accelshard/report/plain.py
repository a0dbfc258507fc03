"""The report for a terminal, a log or a CI summary."""

from __future__ import annotations

import io
import re

from rich.console import Console
from rich.text import Text

from accelshard.base.errors import printable
from accelshard.report import display
from accelshard.report.tables import Row, headline, tables, what_to_change
from accelshard.report.usage import Summary


def show(summary: Summary, console: Console | None = None) -> None:
    console = console or display.console()
    if opening := what_to_change(summary):
        console.print("What to change", style="bold")
        for line in (opening.verdict, *(f"- {change}" for change in opening.changes), ""):
            console.print(Text(printable(line)), soft_wrap=True)
    console.print(Text(printable(headline(summary))), soft_wrap=True)
    for title, headings, rows in tables(summary):
        console.print(f"\n{title}", style="bold")
        console.print(display.table(headings, rows))


def text(summary: Summary) -> str:
    file = io.StringIO()
    show(summary, Console(file=file, width=display.LOG_WIDTH, force_terminal=False))
    return file.getvalue().rstrip()


def markdown(summary: Summary) -> str:
    lines = ["## accelshard report", ""]
    if opening := what_to_change(summary):
        lines += ["### What to change", "", _escaped(opening.verdict), ""]
        lines += [f"- {_escaped(change)}" for change in opening.changes]
        lines += ["", "### Where the time went", ""]
    lines.append(_escaped(headline(summary)))
    for title, headings, rows in tables(summary):
        lines += ["", f"### {title}", "", _table_line(headings), "|---" * len(headings) + "|"]
        lines += map(_table_line, rows)
    return "\n".join(lines)


def _table_line(cells: Row) -> str:
    return f"| {' | '.join(map(_escaped, cells))} |"


def _escaped(value: object) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$@#])", r"\\\1", printable(str(value)))
