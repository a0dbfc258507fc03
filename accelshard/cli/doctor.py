"""`accelshard doctor`."""

from __future__ import annotations

import os
from typing import Any

import click

from accelshard.base.errors import printable
from accelshard.cli import options
from accelshard.doctor.checks import examine

_COLOURS = {"ok": "green", "warning": "yellow", "error": "red"}


@click.command("doctor")
@click.option(
    "--verify", is_flag=True, help="Ask the vendor's runtime which devices each lease shows."
)
@options.settings("simulate")
def command(verify: bool, **values: Any) -> int:
    """Check this host and workspace, and say how to mend what is wrong.

    The exit status is 1 if a finding would break a run.

    \b
    Examples:
      accelshard doctor
      accelshard doctor --verify
    """
    status = 0
    for finding in examine(options.given(values), dict(os.environ), verify):
        if finding.level == "error":
            status = 1
        level = click.style(f"{finding.level:<8}", fg=_COLOURS[finding.level])
        click.echo(f"{level}{finding.subject}: {printable(finding.text)}")
        if finding.fix:
            click.echo(f"{'':<8}fix: {printable(finding.fix)}")
    return status
