"""`accelshard bazel`."""

from typing import Any

import click

from accelshard.base.run_folder import run_folder
from accelshard.bazel.driver.run import run_suite
from accelshard.bazel.host import Host
from accelshard.cli import options
from accelshard.wrapper import launch


class _PassesToBazel(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        args = _with_test_args_joined(args)
        # click would swallow Bazel's `--`, which negative patterns need.
        end = args.index("--") if "--" in args else len(args)
        ctx.meta["tail"] = args[end:]
        return super().parse_args(ctx, args[:end])


def _with_test_args_joined(args: list[str]) -> list[str]:
    """Join each --test_arg to its value, which could pass for our option, a pattern or the `--`."""
    words = iter(args)
    return [f"{word}={next(words, '')}" if word == "--test_arg" else word for word in words]


@click.command(
    "bazel",
    cls=_PassesToBazel,
    context_settings={"ignore_unknown_options": True, "help_option_names": ["--help"]},
)
@options.selection
@options.settings("require-all", "retry-oom", "strict-memory", "slots-per-device", "ids")
@click.argument("words", metavar="test [BAZEL ARG]...", nargs=-1, type=click.UNPROCESSED)
@click.pass_context
def command(context: click.Context, /, words: tuple[str, ...], **values: Any) -> None:
    """Run a whole Bazel suite, each test on the devices that it needs.

    Bazel is `bazel` from PATH, or ACCELSHARD_BAZEL. It gets every argument not listed here.

    \b
    Examples:
      accelshard bazel test //...
      accelshard bazel test --preset jax --config=cuda -- //tests/... -//tests:slow_test
    """
    environ = launch.original_environment()
    host = Host(options.choices(**values), environ)
    with run_folder() as folder:
        status = run_suite(host, [*words, *context.meta["tail"]], environ, folder)
    launch.exit_like(status)
