"""Globs as googletest reads them: * and ? are special, and brackets are not."""

import fnmatch


def _fnmatch_form(glob: str) -> str:
    return glob.replace("[", "[[]")


def glob_matches(glob: str, name: str) -> bool:
    return fnmatch.fnmatchcase(name, _fnmatch_form(glob))


def glob_regex(glob: str) -> str:
    """A regular expression for the whole name, which any version of Python reads alike."""
    import re

    return "^" + re.escape(glob).replace(r"\*", ".*").replace(r"\?", ".") + "$"
