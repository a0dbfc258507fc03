"""`accelshard exec`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from accelshard.base.errors import Error
from accelshard.base.values import parse
from accelshard.cli import options
from accelshard.wrapper import launch, run_test
from accelshard.wrapper.settings import read_settings


@click.command("exec", context_settings={"allow_interspersed_args": False})
@options.settings(*options.RUN_SETTINGS, "measure", "require-all")
@click.option("--shards", metavar="N|auto", help="Run all N shards here, each on its own lease.")
@click.option("--shard", metavar="I/N", help="Run only shard I of N, counting from 0.")
@click.option(
    "--junit-xml",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    help="With shards: write their results as one JUnit file.",
)
@options.settings("results")
@click.argument("words", metavar="-- COMMAND [ARG]...", nargs=-1, type=click.UNPROCESSED)
@click.pass_obj
def command(
    misplaced: list[str],
    /,
    words: tuple[str, ...],
    shards: str | None,
    shard: str | None,
    junit_xml: Path | None,
    results: str | None,
    **values: Any,
) -> None:
    """Run a command on leased devices.

    Each run option but --label is also a variable: --gpus is ACCELSHARD_GPUS.
    In a shard, {shard} in an argument becomes the shard's number.

    \b
    Examples:
      accelshard exec -- pytest -n auto
      accelshard exec --gpus 2 --exclusive -- ./allreduce_benchmark
      accelshard exec --shards auto --junit-xml report.xml -- ./sort_test
    """
    if not words:
        raise Error("there is nothing to run", "give a command, as in `accelshard exec -- pytest`")
    if words[0] in misplaced:
        raise Error("options go after the command", f"see `accelshard {words[0]} --help`")
    if shards is not None and shard is not None:
        raise Error("--shards runs them all, and --shard runs one", "give either, not both")
    if results is not None and shard is None:
        raise Error(
            "--results keeps one shard's journal", "add --shard I/N, or --shard 0/1 for all"
        )
    environ = launch.original_environment()
    test = (list(words), read_settings(options.given(values), environ), environ)
    if shards is not None:
        from accelshard.cli.shard_output import ShardOutput
        from accelshard.shards.run import read_total, run_all

        status = run_all(*test, parse(read_total, shards, "--shards"), junit_xml, ShardOutput)
    elif shard is not None:
        from accelshard.shards.run import read_position, run_one

        status = run_one(*test, parse(read_position, shard, "--shard"), junit_xml, results)
    elif junit_xml:
        raise Error("--junit-xml merges shards' results", "add --shards N or --shard I/N")
    else:
        status = run_test(*test)
    launch.exit_like(status)
