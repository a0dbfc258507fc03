"""`accelshard doctor`."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from typing import Any

import click

from accelshard.cli import options
from accelshard.cli.doctor import machine, workspace
from accelshard.cli.doctor.finding import Finding
from accelshard.errors import Error, printable
from accelshard.rules.rules import Rules
from accelshard.rules.search import project_rules
from accelshard.run.settings import read_settings, read_surroundings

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
    given, environ = options.given(values), dict(os.environ)
    findings = list(machine.check_variables(environ))
    # Each check reads no more than it needs, so that one mistake does not hide the others.
    checks: dict[str, Callable[[], Iterator[Finding]]] = {
        "configuration": lambda: machine.check_configuration(
            read_settings(given, environ, project_rules())
        ),
        "state directory": lambda: machine.check_state_directory(
            read_surroundings(environ, Rules()).pool
        ),
        "devices": lambda: machine.check_devices(read_settings(given, environ, Rules())),
        "bazel": lambda: workspace.check(given, environ),
    }
    for subject, check in checks.items():
        try:
            for finding in check():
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
