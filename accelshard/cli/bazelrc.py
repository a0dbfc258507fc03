"""`accelshard bazelrc`."""

import os
from pathlib import Path
from typing import Any

import click

from accelshard.base.errors import Error, say
from accelshard.bazel import filters, flags, rcfiles
from accelshard.bazel.configs import checks
from accelshard.bazel.configs.bazelrc import render, write
from accelshard.bazel.configs.querier import INCOMPLETE, Querier
from accelshard.bazel.configs.unselected import describe_unselected
from accelshard.bazel.host import Host
from accelshard.bazel.recipe import Recipe
from accelshard.cli import options


@click.command("bazelrc")
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write this file. [default: stdout]",
)
@click.option("--prefix", default="", help="Put this before each config's name, as in gpu_.")
@click.option("--remote", is_flag=True, help="Configs for the workers that --simulate describes.")
@click.option(
    "--cpu-workers/--no-cpu-workers",
    default=None,
    help="With --remote, let a test that states no need run with no GPU. [default: with a preset]",
)
@click.option("--unselected", is_flag=True, help="Also name the tests that no config runs here.")
@click.option("--run-under", default="", metavar="COMMAND", help="Chain a second wrapper.")
@click.option(
    "--no-patterns", is_flag=True, help="Omit target patterns, for --target_pattern_file."
)
@options.selection
@options.settings("slots-per-device", "ids")
def command(
    output: Path | None,
    prefix: str,
    run_under: str,
    no_patterns: bool,
    cpu_workers: bool | None,
    unselected: bool,
    **values: Any,
) -> None:
    """Write Bazel configs single_gpu, multi_gpu, mixed_gpu and cpu for this host.

    \b
    Example:
      echo 'try-import %workspace%/accelshard.bazelrc' >> .bazelrc
      accelshard bazelrc -o accelshard.bazelrc
      bazel test --config=single_gpu //...
    """
    if flags.is_old_script(run_under):
        raise Error(
            "--run-under: accelshard replaces that script, which would overwrite its mask",
            "leave it out",
        )
    recipe = Recipe(
        options.choices(**values), prefix.strip(), run_under, not no_patterns, cpu_workers
    )
    if cpu_workers is not None and not recipe.choices.remote:
        raise Error("--cpu-workers is for remote workers", "add --remote, or leave it out")
    host = Host(recipe.choices, dict(os.environ))
    querier = Querier(host.settings.bazel, dict(os.environ))
    if output and not output.exists() and rcfiles.imports_of(output):
        write(output, "")  # Bazel answers no query while an import is missing
    text = render(recipe, host, querier)
    checks.write_repository(host)
    if output and str(output) != "-":
        write(output, text)
        say(f"wrote {output.absolute()}, with {host.rules.path or 'no accelshard.toml found'}")
        rcfiles.require_one_import(output)
    else:
        click.echo(text, nl=False)
    for warning in filters.warnings_for(host, "multi_gpu" if host.width > 1 else "single_gpu"):
        say(f"warning: {warning}")
    if unselected:
        lines = list(describe_unselected(host, querier))
        if not querier.is_complete:
            lines.append(f"warning: {INCOMPLETE}; see `bazel query //...`")
        for line in lines or ["every test is in some config"]:
            say(line)
