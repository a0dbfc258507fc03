"""`accelshard tags`."""

import os
from typing import Any

import click

from accelshard.base.errors import say
from accelshard.bazel import filters
from accelshard.bazel.host import Host
from accelshard.cli import options


@click.command("tags")
@click.option(
    "--config",
    type=click.Choice(filters.CONFIGS, case_sensitive=False),
    help="Which tests to select. [default: all that this host can run]",
)
@options.selection
def command(config: str | None, **values: Any) -> None:
    """Print the --test_tag_filters value that fits this host.

    \b
    Examples:
      filters=$(accelshard tags --config single_gpu)
      accelshard tags --config multi_gpu --preset xla --simulate 8xh100
    """
    host = Host(options.choices(**values), dict(os.environ))
    click.echo(",".join(filters.tag_filter(host, config)))
    for warning in filters.warnings_for(host, config):
        say(f"warning: {warning}")
