"""Whether a generated file means what it would if it were generated now."""

from __future__ import annotations

import re
import shlex
from collections import defaultdict

from accelshard.base.errors import Error
from accelshard.bazel import flags
from accelshard.bazel.configs.bazelrc import RULES_FLAG, Recipe, render
from accelshard.bazel.host import Host
from accelshard.rules.rules import decode_rules, encode_rules

_JOB_COUNT = re.compile(rf"--local_(?:test_jobs|resources={flags.TESTS_RESOURCE})=(\d+)")
# These change how fast a run is and what else it builds, but not what a test gets.
_SCHEDULING = re.compile(r"--(jobs|local_test_jobs|default_test_resources|build_tests_only)\b")
# In a filter. The old layout's filters lack these spellings.
_NEWER_TAG = re.compile(r",-?requires-[\w-]+(-full(:\d+)?|:1)(?=,|$)")


def is_current(text: str, recipe: Recipe, host: Host) -> bool:
    fresh = render(recipe, host)
    if text.partition("\n")[0] != fresh.partition("\n")[0]:
        return False
    try:
        found, wanted = _lines(text, host), _lines(fresh, host)
        if not has_old_layout(text):
            return found == wanted
        found = _with_todays_rules(found, host)
        return _essence(found, recipe, host) == _essence(wanted, recipe, host)
    except (ValueError, Error):
        return False


def has_old_layout(text: str) -> bool:
    """Release 701dc07 wrote only `test:` lines."""
    return "\nbuild:" not in text


def wrapper_in(text: str) -> str:
    """The label or path by which the file calls accelshard, or "" if it is damaged."""
    try:
        words = shlex.split(text.partition("\n")[2])
        command = next((word for word in words if word.startswith("--run_under=")), "")
        first, *rest = shlex.split(command.partition("=")[2]) or [""]
    except ValueError:
        return ""
    follows_label = first.startswith(("//", "@")) and rest and rest[0].startswith("/")
    return rest[0] if follows_label else first


def _lines(text: str, host: Host) -> list[tuple[str, str]]:
    """Each word, after the head of its line."""
    lines = filter(None, map(shlex.split, text.splitlines()[1:]))
    words = [(head, word) for head, *rest in lines for word in rest]
    if host.wrapper not in ("", flags.LABEL):  # where its Python lives is not known here
        mount = "--sandbox_add_mount_pair="
        return [(head, word) for head, word in words if not word.startswith(mount)]
    return words


def _with_todays_rules(old: list[tuple[str, str]], host: Host) -> list[tuple[str, str]]:
    """In the old layout the rules are whole, and needs are spelled as they were typed."""
    lines = []
    for head, word in old:
        if word.startswith(RULES_FLAG):
            rules = decode_rules(word.removeprefix(RULES_FLAG))
            word = RULES_FLAG + encode_rules(host.for_tests(rules))
        lines.append((head, word))
    return lines


def _essence(lines: list[tuple[str, str]], recipe: Recipe, host: Host) -> dict[str, set[str]]:
    """What the old layout has in common with today's, for each config."""
    configs = defaultdict(set)
    for head, word in lines:
        name = head.partition(":")[2]
        if count := _JOB_COUNT.fullmatch(word):
            if not (host.preset.multi_gpu_jobs and name == recipe.config_name("multi_gpu")):
                configs[name].add(count[1])
        elif name and not _SCHEDULING.match(word):
            configs[name].add(_NEWER_TAG.sub("", word))
    return configs
