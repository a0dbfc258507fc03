"""The build action that fails a run whose config is stale against the configuration file.

It may run on the system's Python, so it needs no package but a TOML parser.
"""

from __future__ import annotations

import hashlib
import os
import shlex
import sys
from pathlib import Path

from accelshard.base.errors import FAILED, Error, say
from accelshard.bazel import rcfiles
from accelshard.rules import Rules, project_rules


def digest(rules: Rules) -> str:
    """Give a digest of what the file says to Bazel. Comments and pytest's needs are not in it."""
    needs = [(rule.targets, sorted(vars(rule.need).items())) for rule in rules.needs]
    exclusions = [
        (rule.targets, rule.cases, rule.vendors, rule.archs, rule.reason if rule.cases else "")
        for rule in rules.exclusions
    ]
    said = (rules.default.slots_per_device, rules.jobs, rules.tags, needs, exclusions)
    return hashlib.sha256(ascii(said).encode()).hexdigest()[:16]


def main(folder: str, program: str, output: str, expected: str, recipe: str) -> None:
    passed = Path(output).absolute()
    try:
        if not os.path.isdir(folder):
            raise _stale(f"{folder}, which has gone", program, expected, recipe)
        os.chdir(folder)
        if digest(rules := project_rules()) != expected:
            subject = rules.path or "the configuration file, which has gone"
            raise _stale(subject, program, expected, recipe)
    except Error as error:
        say(str(error))
        sys.exit(FAILED)
    passed.touch()


def _stale(subject: str, program: str, expected: str, encoded: str) -> Error:
    from accelshard.bazel.recipe import Recipe, generated_files

    recipe, root = Recipe.decode(encoded), rcfiles.workspace_root()
    assert recipe
    files = [
        str(file)
        for file, its in (generated_files(root) if root else {}).items()
        if its == recipe and expected in file.read_text(errors="replace")
    ]
    file = files[0] if files else "FILE"
    command = recipe.command("accelshard" if recipe.choices.remote else program, file)
    if root and Path.cwd() != root:
        command = f"cd {shlex.quote(os.getcwd())} && {command}"
    name = file if files else "the generated bazelrc"
    return Error(f"{name} is stale against {subject}", f"run `{command}`")
