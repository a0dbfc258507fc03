"""`accelshard exclusions`."""

import json
import os
from typing import Any

import click

from accelshard.bazel.configs.exclusions import negative_patterns
from accelshard.bazel.configs.querier import Querier
from accelshard.bazel.host import Choices, Host
from accelshard.cli import options
from accelshard.report import display


@click.command("exclusions")
@options.as_json
@click.option("--patterns", is_flag=True, help="Print negative patterns for a pattern file.")
@options.settings("simulate", "min-devices")
def command(as_json: bool, patterns: bool, **values: Any) -> None:
    """List what accelshard.toml excludes on this host, and why.

    \b
    Examples:
      accelshard exclusions --simulate 8xmi210
      accelshard exclusions --patterns >> targets.txt
    """
    host = Host(Choices(options.given(values)), dict(os.environ))
    rules = [rule for rule in host.rules.exclusions if rule.holds_on(host.devices)]
    if patterns:
        querier = Querier(host.settings.bazel, dict(os.environ))
        for pattern in negative_patterns(host.excluded_targets(host.main_devices), querier):
            click.echo(pattern)
    elif as_json:
        listed = [{"targets": r.targets, "cases": r.cases, "reason": r.reason} for r in rules]
        click.echo(json.dumps({"version": 1, "exclusions": listed}, indent=2))
    elif rules:
        rows = [(" ".join(r.targets) or "any", " ".join(r.cases) or "all", r.reason) for r in rules]
        display.console().print(display.table(("targets", "cases", "reason"), rows))
    else:
        click.echo("Nothing is excluded on this host.")
