"""The commands, one file each. Only the one that is called gets imported."""

from __future__ import annotations

import importlib
import sys

import click

from accelshard import __version__
from accelshard.base.errors import Error
from accelshard.cli.output import guard_streams

_COMMANDS = (
    "exec pytest devices status doctor tags exclusions bazelrc bazel plan report merge "
    "merge-durations"
)
_OWN_OPTIONS = ("-h", "--help", "--version")


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return _COMMANDS.split()

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            if ctx.resilient_parsing:
                return None
            import difflib

            [nearest] = difflib.get_close_matches(cmd_name, _COMMANDS.split(), 1) or ["--help"]
            raise Error(
                f"no command {cmd_name!r}",
                f"try `accelshard {nearest}`, or run a program with "
                f"`accelshard exec -- {cmd_name}`",
            )
        module = importlib.import_module(f"{__name__}.{cmd_name.replace('-', '_')}")
        command: click.Command = module.command
        return command


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="accelshard %(version)s")
def accelshard() -> None:
    """Lease each test a share of this host's accelerators.

    `accelshard [RUN OPTIONS] PATH [ARG]...`, where PATH has a slash, is short for
    `accelshard exec`. That is the form that Bazel's --run_under calls.

    \b
    Examples:
      bazel test --run_under="$(command -v accelshard)" //...
      accelshard exec -- pytest -n auto
      accelshard exec --simulate 4xh100 --gpus 2 -- printenv CUDA_VISIBLE_DEVICES
    """


def main(arguments: list[str]) -> None:
    guard_streams()
    misplaced = []
    if arguments and arguments[0].startswith("-") and arguments[0] not in _OWN_OPTIONS:
        arguments = ["exec", *arguments]
        misplaced = _COMMANDS.split()  # after options, these are no program's name
    try:
        status = accelshard.main(
            arguments or ["--help"], "accelshard", standalone_mode=False, obj=misplaced
        )
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "accelshard"
        message = error.format_message().removesuffix(".")
        raise Error(message, f"see `{command} --help`") from None
    sys.exit(status)
