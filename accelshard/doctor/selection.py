"""Checks that need the workspace's tests and their tags, which only Bazel knows."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from accelshard.base.errors import Error, some
from accelshard.bazel import filters, flags
from accelshard.bazel.configs.querier import INCOMPLETE, Querier
from accelshard.bazel.configs.unselected import describe_unselected, gets_too_few
from accelshard.bazel.host import Choices, Host
from accelshard.bazel.rcfiles import Flag
from accelshard.bazel.recipe import Recipe
from accelshard.doctor.finding import Finding
from accelshard.rules import Rules
from accelshard.wrapper.settings import read_settings

_NAMED = 20


def check(
    found: list[Flag],
    recipes: dict[Path, Recipe],
    options: dict[str, str],
    environ: dict[str, str],
    querier: Querier,
) -> Iterator[Finding]:
    """Find tests that get too few devices, or no config. `found` has the user's own rc flags."""
    wrappers = [f for f in found if f.name == "run_under" and flags.is_wrapper(f.value)]
    if not (wrappers or recipes):
        return
    try:
        querier.tests()
    except Error as error:
        yield Finding("warning", "bazel", f"the tests' tags are unknown: {error.cause}", error.fix)
        return
    if not querier.is_complete:
        yield Finding("warning", "bazel", INCOMPLETE, "see `bazel query //...`")
    for flag in wrappers:
        yield from _bare_wrapper(flag, found, Host(Choices(options), environ), querier)
    for file, recipe in recipes.items():
        for line in describe_unselected(Host(recipe.choices, environ), querier, _NAMED):
            yield Finding("ok", "bazel", f"{file.name}: {line}")


def _bare_wrapper(
    wrapper: Flag, found: list[Flag], host: Host, querier: Querier
) -> Iterator[Finding]:
    in_force = _expanded("", found) + (_expanded(wrapper.config, found) if wrapper.config else [])
    typed = ["", *(flag.value for flag in in_force if flag.name == "test_tag_filters")][-1]
    entries = [entry.strip().removeprefix("+") for entry in typed.split(",")]
    passed = [flag.value.partition("=") for flag in in_force if flag.name == "test_env"]
    variables = {name: value for name, equals, value in passed if equals}
    option = re.search(r"--gpus[= ]+(\w+)", wrapper.value)
    count = read_settings({"gpus": option[1]} if option else {}, variables, Rules()).need().count
    short = [
        test.label
        for test in querier.tests()
        if filters.passes(test.tags, entries) and gets_too_few(test, count, max(host.width, 2))
    ]
    if short and count:
        yield Finding(
            "error",
            "bazel",
            f"{wrapper.where}: this --run_under sees no tags, so it would give too few devices to "
            f"{some(short)}",
            "use `accelshard bazel test` or the generated configs; or else filter those tests out "
            "there, or state their needs with accelerator_attrs",
        )


def _expanded(config: str, found: list[Flag], outer: tuple[str, ...] = ()) -> list[Flag]:
    """List a config's flags in the order that Bazel reads them, with those that it brings in."""
    expanded = []
    for flag in sorted((f for f in found if f.config == config), key=lambda f: f.rank):
        if flag.name != "config":
            expanded.append(flag)
        elif flag.value not in (config, *outer):
            expanded += _expanded(flag.value, found, (config, *outer))
    return expanded
