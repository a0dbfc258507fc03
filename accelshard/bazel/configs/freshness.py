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
from accelshard.needs.spelling import spell
from accelshard.rules import Rules, project_rules

# In the output base, two folders above where an action runs. It has the workspace's path.
_WORKSPACE_FILE = Path("../../DO_NOT_BUILD_HERE")


def digest(rules: Rules) -> str:
    """Give a digest of what the file says to Bazel. Comments and pytest's needs are not in it.

    Generated files hold it, and may be checked in, so a change here makes them all stale.
    """
    needs = [(rule.targets, spell(rule.need)) for rule in rules.needs]
    exclusions = [
        (rule.targets, rule.cases, rule.vendors, rule.archs, rule.reason if rule.cases else "")
        for rule in rules.exclusions
    ]
    said = (rules.default.slots_per_device, rules.jobs, rules.tags, needs, exclusions)
    return hashlib.sha256(ascii(said).encode()).hexdigest()[:16]


def main(folder: str, program: str, output: str, expected: str, recipe: str) -> None:
    """Fail unless the configuration file, searched for from `folder`, has the `expected` digest."""
    passed = Path(output).absolute()
    root = Path(os.fsdecode(_WORKSPACE_FILE.read_bytes()))
    os.chdir(root / folder if (root / folder).is_dir() else root)
    try:
        if digest(rules := project_rules()) != expected:
            file, command = _regeneration(root, program, expected, recipe)
            subject = rules.path or "a configuration file that has gone"
            raise Error(f"{file} is stale against {subject}", f"run `{command}`")
    except Error as error:
        say(str(error))
        sys.exit(FAILED)
    passed.touch()


def _regeneration(root: Path, program: str, expected: str, encoded: str) -> tuple[str, str]:
    """Give the stale file and the command that rewrites it. A config does not know its own file."""
    from accelshard.bazel.recipe import Recipe, generated_files

    recipe = Recipe.decode(encoded)
    assert recipe
    matching = (
        str(file)
        for file, its_recipe in generated_files(root).items()
        if its_recipe == recipe and expected in file.read_text(errors="replace")
    )
    file = next(matching, "")
    command = recipe.command("accelshard" if recipe.choices.remote else program, file or "FILE")
    if not root.samefile("."):
        command = f"cd {shlex.quote(os.getcwd())} && {command}"
    return file or "the generated bazelrc", command
