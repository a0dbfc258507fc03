"""The generated config mixed_gpu, under `accelshard bazel test`.

Its tag filter and its patterns would drop tests in silence. So they are taken back, and the plan
leaves those tests out by the same choices, with a reason for each.
"""

from __future__ import annotations

from dataclasses import replace

from accelshard.bazel import filters, flags
from accelshard.bazel.driver.client import MIXED, Client
from accelshard.bazel.driver.events import Events
from accelshard.bazel.host import Host
from accelshard.bazel.recipe import RECIPE_DEFINE, Recipe

_NO_FILTER = "--test_tag_filters="


def is_in_use(request: Events) -> bool:
    return request.test_env().get(flags.CONFIG_VARIABLE) == MIXED


def with_its_choices(host: Host, request: Events) -> Host:
    """Add the options that the config was generated with. Its settings come by --test_env."""
    if not (recipe := Recipe.decode(_defined(request, RECIPE_DEFINE))):
        return host
    own, its = host.choices, recipe.choices
    merged = replace(
        own,
        preset=own.preset or its.preset,
        capability=own.capability or (None if its.remote else its.capability),
        tags=its.tags + own.tags,
    )
    return host if merged == own else host.choosing(merged)


def undo_selection(client: Client, request: Events) -> None:
    """Make the request, and the client's later calls, select what the user's own arguments do."""
    is_filtered = filters.CONFIG_MARK in request.value("test_tag_filters").split(",")
    if is_filtered:
        client.append(_NO_FILTER)
        request.options.append(_NO_FILTER)
    excluded = set(_defined(request, flags.PATTERNS_DEFINE).split())
    if is_filtered or excluded:
        # Given again after the config's, the user's patterns bring back what those took away.
        again = [pattern for pattern in request.patterns if pattern not in excluded]
        request.targets = client.ask(again if excluded else ()).targets


def _defined(request: Events, name: str) -> str:
    return dict(entry.partition("=")[::2] for entry in request.values("define")).get(name, "")
