"""`accelshard report`."""

from __future__ import annotations

import json
import os
import re
import time
from contextlib import suppress
from datetime import datetime

import click

from accelshard import values
from accelshard.cli import display
from accelshard.cli.report import page
from accelshard.cli.report.tables import headline, tables
from accelshard.errors import Error, printable
from accelshard.pool import history
from accelshard.pool.usage import Summary
from accelshard.rules.rules import Rules
from accelshard.run.settings import read_surroundings
from accelshard.statedir import StateDir


@click.command("report")
@click.option(
    "--format",
    "form",
    type=click.Choice(["text", "markdown", "json", "html"], case_sensitive=False),
    default="text",
    show_default=True,
)
@click.option("--since", metavar="WHEN", help="Start here: 30m, 2h, 1d, or 2026-01-31 09:00.")
def command(form: str, since: str | None) -> None:
    """Show where this host's device time went.

    \b
    Examples:
      accelshard report --since 2h
      accelshard report --format markdown >> "$GITHUB_STEP_SUMMARY"
      accelshard report --format html > timeline.html
    """
    start = _moment(since) if since is not None else 0
    state = StateDir(read_surroundings(dict(os.environ), Rules()).pool.state_dir)
    runs = [run for run in history.read(state) if run.ended >= start]
    summary = Summary(runs, start)
    if form == "json":
        click.echo(json.dumps(summary.document(), indent=2))
    elif form == "html":
        click.echo(page.render(summary))
    elif form == "markdown":
        click.echo(_markdown(summary))
    else:
        console = display.console()
        click.echo(headline(summary))
        for title, headings, rows in tables(summary):
            console.print(f"\n{title}", style="bold")
            console.print(display.table(headings, rows))


def _moment(text: str) -> float:
    age = text.strip().lower().removesuffix(" ago")
    if age[-1:].isalpha():  # a bare number might be a year
        with suppress(ValueError):
            return time.time() - values.seconds(age)
    try:
        return datetime.fromisoformat(text.strip().upper().replace("Z", "+00:00")).timestamp()
    except (ValueError, OverflowError):
        raise Error(
            f"--since: {text!r} is not valid",
            "give an age such as 30m, 2h or 1d, or a date with "
            "the year first, as in 2026-01-31 or 2026-01-31 09:00",
        ) from None


def _markdown(summary: Summary) -> str:
    def line(cells: tuple[object, ...]) -> str:
        escaped = (re.sub(r"([\\`*_\[\]<>|&~$@#])", r"\\\1", printable(str(c))) for c in cells)
        return f"| {' | '.join(escaped)} |"

    lines = ["## accelshard report", "", headline(summary)]
    for title, headings, rows in tables(summary):
        lines += ["", f"### {title}", "", line(headings), "|---" * len(headings) + "|"]
        lines += map(line, rows)
    return "\n".join(lines)
