"""`accelshard doctor`."""

from __future__ import annotations

import os
from typing import Any

import click

from accelshard.cli import options
from accelshard.doctor.checks import examine
from accelshard.errors import printable

_COLOURS = {"ok": "green", "warning": "yellow", "error": "red"}


@click.command("doctor")
@options.settings("simulate")
def command(**values: Any) -> int:
    """Check this host and workspace, and say how to mend what is wrong.

    The exit status is 1 if a finding would break a run.

    \b
    Example:
      accelshard doctor
    """
    findings = examine(options.given(values), dict(os.environ))
    for finding in findings:
        level = click.style(f"{finding.level:<8}", fg=_COLOURS[finding.level])
        click.echo(f"{level}{finding.subject}: {printable(finding.text)}")
        if finding.fix:
            click.echo(f"{'':<8}fix: {printable(finding.fix)}")
    return int(any(finding.level == "error" for finding in findings))
