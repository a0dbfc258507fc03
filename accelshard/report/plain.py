"""The report for a terminal, a log or a CI summary."""

from __future__ import annotations

import io
import re

from rich.console import Console
from rich.text import Text

from accelshard.base.errors import printable
from accelshard.report import display
from accelshard.report.opening import lists, what_to_change
from accelshard.report.tables import Row, headline, tables
from accelshard.report.usage import Summary


def show(summary: Summary, console: Console | None = None) -> None:
    console = console or display.console()

    def write(line: str) -> None:
        console.print(Text(printable(line)), soft_wrap=True)

    if opening := what_to_change(summary):
        console.print("What to change", style="bold")
        for line in (opening.verdict, *(f"- {each}" for each in opening.lines), ""):
            write(line)
    for title, groups in lists(summary):
        console.print(Text(printable(title)), style="bold")
        for heading, names in groups:
            write(f"- {heading}")
            for name in names:
                write(f"    {name}")
        write("")
    write(headline(summary))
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
        lines += [*(f"- {_escaped(each)}" for each in opening.lines), ""]
    for title, groups in lists(summary):
        lines += [f"### {_escaped(title)}", ""]
        for heading, names in groups:
            lines += [f"- {_escaped(heading)}", *(f"  - {_escaped(name)}" for name in names)]
        lines.append("")
    lines += ["### Leases", "", _escaped(headline(summary))]
    for title, headings, rows in tables(summary):
        lines += ["", f"### {title}", "", _table_line(headings), "|---" * len(headings) + "|"]
        lines += map(_table_line, rows)
    return "\n".join(lines)


def _table_line(cells: Row) -> str:
    return f"| {' | '.join(map(_escaped, cells))} |"


def _escaped(value: object) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$@#])", r"\\\1", printable(str(value)))
