"""Decides whether a generated bazelrc is what would be generated now."""

from __future__ import annotations

import os
import shlex

from accelshard.bazel import flags
from accelshard.bazel.configs.bazelrc import render
from accelshard.bazel.configs.checks import REPOSITORY_FLAG
from accelshard.bazel.configs.querier import Querier
from accelshard.bazel.host import Host
from accelshard.bazel.recipe import Recipe


def is_current(text: str, recipe: Recipe, host: Host, querier: Querier) -> bool:
    fresh = render(recipe, host, querier)
    if text.partition("\n")[0] != fresh.partition("\n")[0]:
        return False
    try:
        return _lines(text, host) == _lines(fresh, host) and _has_its_checks(text)
    except ValueError:  # a quotation is not closed
        return False


def wrapper_in(text: str) -> str:
    """Give the label or path by which the file calls accelshard, or "" if it is damaged."""
    try:
        words = shlex.split(text.partition("\n")[2])
        command = next((word for word in words if word.startswith("--run_under=")), "")
        first, *rest = shlex.split(command.partition("=")[2]) or [""]
    except ValueError:
        return ""
    follows_label = first.startswith(("//", "@")) and rest and rest[0].startswith("/")
    return rest[0] if follows_label else first


def _has_its_checks(text: str) -> bool:
    words = shlex.split(text.partition("\n")[2])
    named = [word for word in words if word.startswith(REPOSITORY_FLAG)]
    return all(os.path.isdir(word.removeprefix(REPOSITORY_FLAG)) for word in named)


def _lines(text: str, host: Host) -> list[tuple[str, str]]:
    """Pair each flag or pattern with the head of its line, such as `test:cpu`."""
    lines = filter(None, map(shlex.split, text.splitlines()[1:]))
    words = [(head, word) for head, *rest in lines for word in rest]
    unknown = [REPOSITORY_FLAG]  # it is in the cache of whoever generated the file
    if host.wrapper not in ("", flags.LABEL):  # where its Python lives is not known here
        unknown.append("--sandbox_add_mount_pair=")
    return [(head, word) for head, word in words if not word.startswith(tuple(unknown))]
