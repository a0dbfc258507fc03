"""Running every check."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from accelshard.doctor import machine, workspace
from accelshard.doctor.finding import Finding
from accelshard.errors import Error
from accelshard.rules.rules import Rules
from accelshard.rules.search import project_rules
from accelshard.run.settings import read_settings, read_surroundings


def examine(options: dict[str, str], environ: dict[str, str]) -> list[Finding]:
    findings = list(machine.check_variables(environ))
    # Each check reads no more than it needs, so that one mistake does not hide the others.
    checks: dict[str, Callable[[], Iterator[Finding]]] = {
        "configuration": lambda: machine.check_configuration(
            read_settings(options, environ, project_rules())
        ),
        "state directory": lambda: machine.check_state_directory(
            read_surroundings(environ, Rules()).pool
        ),
        "devices": lambda: machine.check_devices(read_settings(options, environ, Rules())),
        "bazel": lambda: workspace.check(options, environ),
    }
    for subject, check in checks.items():
        try:
            for finding in check():
                findings.append(finding)
        except Error as error:
            # One cause, such as a bad variable, may stop several checks.
            if not any(finding.text == error.cause for finding in findings):
                findings.append(Finding("error", subject, error.cause, error.fix))
    return findings
