"""`accelshard pytest`."""

from __future__ import annotations

from typing import Any

import click

from accelshard.base.values import parse
from accelshard.cli import options
from accelshard.pytest_driver.run import run_suite
from accelshard.pytest_driver.suite_settings import SuiteSettings
from accelshard.wrapper import launch


class _PassesToPytest(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # What follows `--` is for pytest, even if one of our options has that name.
        end = args.index("--") if "--" in args else len(args)
        ctx.meta["tail"] = args[end + 1 :] if "--" in args else None
        return super().parse_args(ctx, args[:end])


@click.command(
    "pytest",
    cls=_PassesToPytest,
    context_settings={"ignore_unknown_options": True, "help_option_names": ["--help"]},
)
@options.settings(*options.RUN_SETTINGS, "max-gpus", "case-timeout", "require-all", "retry-oom")
@options.settings("results", "resume")
@click.option("--shard", metavar="I/N", help="Run only shard I of N, counting from 0.")
@click.argument("words", metavar="[PYTEST ARG]...", nargs=-1, type=click.UNPROCESSED)
def command(words: tuple[str, ...], **values: Any) -> None:
    """Run a whole pytest suite, each case on the devices that it needs.

    pytest is the one on PATH, or else the one beside accelshard, and needs pytest-xdist. It gets
    every argument not listed here, and all that follow `--`. --gpus, --memory and --exclusive
    set what a case does not state.

    \b
    Examples:
      accelshard pytest
      accelshard pytest --require-all -n 16 --junitxml=report.xml tests
      accelshard pytest --shard 0/4 -k "not slow"
      accelshard pytest --shard 0/4 --results results --resume
    """
    launch.exit_like(run_suite(*request(words, values), launch.original_environment()))


def request(
    words: tuple[str, ...], values: dict[str, Any]
) -> tuple[list[str], SuiteSettings, tuple[int, int] | None]:
    """Give pytest's arguments, our own settings, and the shard's position."""
    tail = click.get_current_context().meta["tail"]
    suite = SuiteSettings(options=options.given(values), has_separator=tail is not None)
    position = None
    if "shard" in suite.options:
        from accelshard.shards.run import read_position

        position = parse(read_position, suite.options["shard"], "--shard")
    return [*words, *(tail or ())], suite, position
