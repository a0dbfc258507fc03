"""`accelshard doctor`."""

from __future__ import annotations

import os
from typing import Any

import click

from accelshard.cli import options
from accelshard.cli.doctor import machine, workspace
from accelshard.cli.doctor.finding import Finding
from accelshard.errors import Error, printable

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
    findings: list[Finding] = []
    for subject, check in (
        ("configuration", machine.check_configuration),
        ("state directory", machine.check_state_directory),
        ("devices", machine.check_devices),
        ("bazel", workspace.check),
    ):
        try:
            for finding in check(options.given(values), dict(os.environ)):
                findings.append(finding)
        except Error as error:
            # One cause, such as a bad variable, may stop several checks.
            if not any(finding.text == error.cause for finding in findings):
                findings.append(Finding("error", subject, error.cause, error.fix))
    for finding in findings:
        level = click.style(f"{finding.level:<8}", fg=_COLOURS[finding.level])
        click.echo(f"{level}{finding.subject}: {printable(finding.text)}")
        if finding.fix:
            click.echo(f"{'':<8}fix: {printable(finding.fix)}")
    return int(any(finding.level == "error" for finding in findings))
