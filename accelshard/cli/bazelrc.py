"""`accelshard bazelrc`."""

import os
from pathlib import Path
from typing import Any

import click

from accelshard.base.errors import Error, say
from accelshard.bazel import filters, flags
from accelshard.bazel.configs.bazelrc import Recipe, render, write
from accelshard.bazel.host import Host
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
@click.option("--run-under", default="", metavar="COMMAND", help="Chain a second wrapper.")
@click.option(
    "--no-patterns", is_flag=True, help="Omit target patterns, for --target_pattern_file."
)
@options.selection
@options.settings("slots-per-device", "ids")
def command(
    output: Path | None, prefix: str, run_under: str, no_patterns: bool, **values: Any
) -> None:
    """Write Bazel configs single_gpu, multi_gpu and cpu for this host.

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
    recipe = Recipe(options.choices(**values), prefix.strip(), run_under, not no_patterns)
    host = Host(recipe.choices, dict(os.environ))
    text = render(recipe, host)
    if output and str(output) != "-":
        write(output, text)
        say(f"wrote {output.absolute()}, with {host.rules.path or 'no accelshard.toml found'}")
    else:
        click.echo(text, nl=False)
    for warning in filters.warnings_for(host, "multi_gpu" if host.width > 1 else "single_gpu"):
        say(f"warning: {warning}")
