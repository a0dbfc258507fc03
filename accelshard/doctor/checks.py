"""Running every check."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from accelshard.base.errors import Error
from accelshard.doctor import machine, verify, workspace
from accelshard.doctor.finding import Finding
from accelshard.needs import UNSTATED
from accelshard.rules import Rules, project_rules
from accelshard.wrapper.settings import Settings, read_settings, read_surroundings


def examine(options: dict[str, str], environ: dict[str, str], verifies: bool) -> Iterator[Finding]:
    yield from machine.check_variables(environ)
    # Each check reads no more than it needs, so that one mistake does not hide the others.
    checks: dict[str, Callable[[], Iterator[Finding]]] = {
        "configuration": lambda: machine.check_configuration(
            read_settings(options, environ, project_rules())
        ),
        "state directory": lambda: machine.check_state_directory(
            read_surroundings(environ, Rules()).pool
        ),
        "devices": lambda: machine.check_devices(_device_settings(options, environ)),
        "bazel": lambda: workspace.check(options, environ),
    }
    if verifies:
        checks["verify"] = lambda: verify.check(_device_settings(options, environ), environ)
    causes = set()
    for subject, check in checks.items():
        try:
            yield from check()
        except Error as error:
            if error.cause not in causes:  # one, such as a bad variable, may stop several checks
                yield Finding("error", subject, error.cause, error.fix)
            causes.add(error.cause)


def _device_settings(options: dict[str, str], environ: dict[str, str]) -> Settings:
    try:
        default = project_rules().default
    except Error:  # the check of the configuration reports it
        default = UNSTATED
    return read_settings(options, environ, Rules(default=default))
