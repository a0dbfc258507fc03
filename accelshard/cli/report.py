"""`accelshard report`."""

from __future__ import annotations

import os
import pwd
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from pathlib import Path

import click

from accelshard.base import files, values
from accelshard.base.errors import Error, say
from accelshard.base.statedir import StateDir
from accelshard.pool.ledger import user_name
from accelshard.report import document, page, plain
from accelshard.report.hosts import history_of
from accelshard.report.past import History
from accelshard.report.usage import Summary
from accelshard.results.folder import read_results
from accelshard.rules import Rules
from accelshard.wrapper.settings import read_surroundings

_FORMS: dict[str, Callable[[Summary], str]] = {
    "text": plain.text,
    "markdown": plain.markdown,
    "json": document.render,
    "html": page.render,
}
_FORMS_BY_SUFFIX = {".md": "markdown", ".json": "json", ".html": "html", ".htm": "html"}


@click.command("report")
@click.option(
    "--format",
    "form",
    type=click.Choice(list(_FORMS), case_sensitive=False),
    help="By default, what the output file's name implies, or text.",
)
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, readable=False, path_type=Path),
    default="-",
    help="Write this file, and not standard output.",
)
@click.option("--run", metavar="NAME|last", help="Only this run. `last`: yours, in this folder.")
@click.option("--user", metavar="NAME", help="Only this user's tests.")
@click.option("--since", metavar="WHEN", help="Start here: 30m, 2h, 1d, or 2026-01-31 09:00.")
@click.argument("folders", metavar="[DIR]...", nargs=-1)
def command(
    folders: tuple[str, ...],
    form: str | None,
    output: Path,
    run: str | None,
    user: str | None,
    since: str | None,
) -> None:
    """Show what to change, and where this host's device time went.

    With DIR, show the runs that kept their results there, on whichever hosts.

    \b
    Examples:
      accelshard report --run last
      accelshard report --run last --format markdown >> "$GITHUB_STEP_SUMMARY"
      accelshard report --since 2h -o timeline.html
      accelshard report results -o timeline.html
    """
    if not output.name:
        raise Error("--output is empty", "give a file's name")
    start = _moment(since) if since is not None else 0
    if folders and (since is not None or (run or "").strip().lower() == "last"):
        raise Error("hosts' clocks may differ, so a folder has no --since or --run last", "drop it")
    if folders:
        past = history_of(read_results(folders, [output]))
    else:
        past = History.read(StateDir(read_surroundings(dict(os.environ), Rules()).pool.state_dir))
    if run is not None:
        run = run.strip().lower()
        past = past.of_last_run_here() if run == "last" else past.of_run(run)
    if user is not None:
        uid = _uid(user.strip())
        past = past.only(lambda event: event.uid == uid)
    summary = Summary(past.only(lambda event: event.ended >= start), start)
    form = form or _FORMS_BY_SUFFIX.get(output.suffix.lower(), "text")
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # a reader such as `head` has all that it wants
    if str(output) != "-":
        files.rewrite(output, lambda: f"{_FORMS[form](summary)}\n".encode())
        say(f"wrote {output}")
    elif form == "text":
        plain.show(summary)
    else:
        click.echo(_FORMS[form](summary))


def _uid(user: str) -> int:
    with suppress(KeyError, ValueError):
        return int(user) if user.isdecimal() else pwd.getpwnam(user).pw_uid
    raise Error(
        f"--user: this host has no user {user[:80]!r}",
        f"give a name or a number; yours is {user_name(os.geteuid())}",
    )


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
