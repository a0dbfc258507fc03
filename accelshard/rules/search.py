"""Finding a project's configuration file."""

from __future__ import annotations

import os

from accelshard.devices import sysfs
from accelshard.rules.rules import Rules


def project_rules() -> Rules:
    """The rules in the nearest configuration file, from the working directory upward."""
    try:
        directory = os.getcwd()
    except FileNotFoundError:
        return Rules()
    while True:
        for name in ("accelshard.toml", "pyproject.toml"):
            path = os.path.join(directory, name)
            if os.path.lexists(path) and (name == "accelshard.toml" or _may_configure_us(path)):
                from accelshard.rules.file import read_rules

                if rules := read_rules(path):
                    return rules
        if directory == "/":
            return Rules()
        directory = os.path.dirname(directory)


def _may_configure_us(pyproject: str) -> bool:
    """Search a pyproject.toml for our name, to spare most projects the TOML parser's import."""
    text = "".join(sysfs.read(pyproject).lower().split()).replace('"', "").replace("'", "")
    return "tool.accelshard" in text or "[tool]" in text
