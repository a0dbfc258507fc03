"""`accelshard plan`."""

from __future__ import annotations

import json
from typing import Any

import click

from accelshard.base.errors import counted, duration, printable
from accelshard.cli import bazel, options, pytest
from accelshard.needs import WHOLE, percentage
from accelshard.report import display
from accelshard.results.forecast import Forecast
from accelshard.wrapper import launch

_HEADINGS = ("TEST", "GPUS", "SHARE", "TIME", "MEMORY", "NEED FROM", "LEFT OUT")
_WIDEST = 80  # one long cell must not push every row apart


@click.group("plan")
@options.as_json
def command(as_json: bool) -> None:
    """Show what each test of a run would get, and why. No test is run.

    \b
    Examples:
      accelshard plan bazel test --preset xla //xla/...
      accelshard plan --json pytest --simulate 2xh100 tests
    """


def _plan_bazel(words: tuple[str, ...], results: str | None, **values: Any) -> None:
    from accelshard.bazel.driver.forecasts import forecast

    environ = launch.original_environment()
    _show(forecast(bazel.host_for(values, environ), bazel.arguments(words), environ))


def _plan_pytest(words: tuple[str, ...], **values: Any) -> None:
    from accelshard.pytest_driver.run import forecast

    _show(forecast(*pytest.request(words, values), launch.original_environment()))


for _run, _plan in ((bazel.command, _plan_bazel), (pytest.command, _plan_pytest)):
    command.add_command(
        type(_run)(
            _run.name,
            _run.context_settings,
            _plan,
            _run.params,
            help=f"Plan `accelshard {_run.name}`, which takes the same arguments.",
        )
    )


def _show(tests: list[Forecast]) -> None:
    group = click.get_current_context().parent
    if group and group.params["as_json"]:
        click.echo(json.dumps({"version": 1, "tests": [*map(_describe, tests)]}, indent=2))
        return
    # Not rich's table, which takes a minute for a large suite.
    rows = [_HEADINGS, *map(_row, tests)]
    widths = [min(max(map(len, column)), _WIDEST) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    left_out = sum(bool(test.cause) for test in tests)
    count = f"{counted(len(tests), 'test')}: {len(tests) - left_out} to run, {left_out} left out"
    click.echo("\n".join([*lines, count]))


def _row(test: Forecast) -> tuple[str, ...]:
    cells = (
        test.name,
        str(test.gpus),
        "all" if test.share == WHOLE else percentage(test.share) if test.share else "-",
        duration(test.seconds) if test.seconds else "-",
        display.size(test.peak) if test.peak else "-",
        test.source,
        test.reason,
    )
    return tuple(map(printable, cells))


def _describe(test: Forecast) -> dict[str, object]:
    return {
        "name": test.name,
        "gpus": test.gpus,
        "share": test.share / WHOLE,
        "archs": test.archs,
        "source": test.source,
        "seconds": test.seconds or None,
        "peak_bytes": test.peak or None,
        "left_out": test.reason if test.cause else None,
        "cause": test.cause or None,
    }
