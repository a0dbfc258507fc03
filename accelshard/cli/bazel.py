"""`accelshard bazel`."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

import click

from accelshard.cli import options
from accelshard.wrapper import launch

if TYPE_CHECKING:
    from accelshard.bazel.host import Host

# Bazel's options whose values are free text, such as another program's options.
_PASSES_ON = re.compile(
    r"--(test_arg|test_filter|run_under|define|(test|repo|(host_)?action)_env"
    r"|(host_)?(c|cxx|conly|link|javac|jvm|strip)opt)"
)


class _PassesToBazel(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        args = _with_values_joined(args)
        # click would swallow Bazel's `--`, which negative patterns need.
        end = args.index("--") if "--" in args else len(args)
        ctx.meta["tail"] = args[end:]
        return super().parse_args(ctx, args[:end])


def _with_values_joined(args: list[str]) -> list[str]:
    """Join a value to its option where it could pass for an option of ours, or for the `--`."""
    joined: list[str] = []
    for word in args:
        if word.startswith("--") and joined and _PASSES_ON.fullmatch(joined[-1]):
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined


def arguments(words: tuple[str, ...]) -> list[str]:
    return [*words, *click.get_current_context().meta["tail"]]


def host_for(values: dict[str, Any], environ: dict[str, str]) -> Host:
    from accelshard.bazel.host import Host

    return Host(options.choices(**values), environ)


@click.command(
    "bazel",
    cls=_PassesToBazel,
    context_settings={"ignore_unknown_options": True, "help_option_names": ["--help"]},
)
@options.selection
@options.settings("require-all", "retry-oom", "strict-memory", "slots-per-device", "ids")
@options.settings("results")
@click.argument("words", metavar="test [BAZEL ARG]...", nargs=-1, type=click.UNPROCESSED)
def command(words: tuple[str, ...], results: str | None, **values: Any) -> None:
    """Run a whole Bazel suite, each test on the devices that it needs.

    Bazel is `bazel` from PATH, or ACCELSHARD_BAZEL. It gets every argument not listed here.

    \b
    Examples:
      accelshard bazel test //...
      accelshard bazel test --preset jax --config=cuda -- //tests/... -//tests:slow_test
    """
    from accelshard.bazel.driver.client import CALLER_VARIABLE, find_bazel
    from accelshard.bazel.driver.run import run_suite

    environ = launch.original_environment()
    if environ.pop(CALLER_VARIABLE, ""):  # our own call, come back through a tools/bazel
        bazel = find_bazel(environ.get("ACCELSHARD_BAZEL") or "bazel", environ)
        launch.become(bazel, [bazel, *arguments(words)], environ, None)
    launch.exit_like(run_suite(host_for(values, environ), arguments(words), environ, results))
