"""The generated config mixed_gpu, under `accelshard bazel test`.

Its tag filter and its patterns would drop tests in silence. So they are taken back, and the plan
leaves those tests out by the same choices, with a reason for each.
"""

from __future__ import annotations

from dataclasses import replace

from accelshard.bazel import flags
from accelshard.bazel.driver.client import MIXED, Client
from accelshard.bazel.driver.events import Events
from accelshard.bazel.host import Host
from accelshard.bazel.recipe import RECIPE_DEFINE, Recipe
from accelshard.rules import labels

_FILTER = "--test_tag_filters="


def is_in_use(request: Events) -> bool:
    return request.test_env().get(flags.CONFIG_VARIABLE) == MIXED


def with_its_choices(host: Host, request: Events) -> Host:
    """Add the options that the config was generated with. Its settings come by --test_env."""
    defines = dict(entry.partition("=")[::2] for entry in request.values("define"))
    if not (recipe := Recipe.decode(defines.get(RECIPE_DEFINE, ""))):
        return host
    own, its = host.choices, recipe.choices
    merged = replace(
        own,
        preset=own.preset or its.preset,
        capability=own.capability or (None if its.remote else its.capability),
        tags=its.tags + own.tags,
    )
    return host if merged == own else host.choosing(merged)


def undo_selection(client: Client, request: Events, host: Host) -> None:
    """Make the request, and the client's later calls, select what the user's own arguments do."""
    options = request.options
    places = [place for place, word in enumerate(options) if word.startswith(_FILTER)]
    is_filtered = places and options[places[-1] - 1] == flags.CHECKS_OUTPUT
    if is_filtered:
        client.append(_FILTER)
        options.append(_FILTER)
    excluded = [f"-{pattern}" for pattern in host.excluded_targets(host.main_devices)]
    users = [
        pattern
        for pattern in request.patterns
        if pattern[0] != "-" or not any(labels.matches(e[1:], pattern[1:]) for e in excluded)
    ]
    if is_filtered or users != request.patterns:
        request.targets = client.ask(users if users != request.patterns else ()).targets
