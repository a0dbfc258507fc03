"""The oldest Bazel that accelshard supports."""

from __future__ import annotations

import re

from accelshard.base.errors import Error

OLDEST = "7.4.1"


def parse(label: str) -> tuple[int, ...]:
    """Give a release's three numbers, or none for a build from source or a name like `latest`."""
    found = re.match(r"(\d+)\.(\d+)\.(\d+)", label)
    return tuple(map(int, found.groups())) if found else ()


def require_supported(version: tuple[int, ...]) -> None:
    """Raise Error for a release that is too old. An unknown one is accepted."""
    if version and version < parse(OLDEST):
        raise Error(
            f"Bazel {'.'.join(map(str, version))} is too old: accelshard needs {OLDEST} or later",
            "upgrade it (under Bazelisk, in .bazelversion), or name another in ACCELSHARD_BAZEL",
        )
