"""Bazel's rc files: reading a workspace's in Bazel's order, and writing words for one."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from accelshard.base.errors import Error

_ROOT_FILES = ("MODULE.bazel", "REPO.bazel", "WORKSPACE", "WORKSPACE.bazel")
_IMPORTS = ("import", "try-import", "try-import-if-bazel-version")
_REACHES_TESTS = ("always", "common", "build", "test", "coverage")  # in the order read


@dataclass(frozen=True)
class Flag:
    file: Path
    line: int
    command: str
    config: str
    name: str
    value: str

    @property
    def where(self) -> str:
        return f"{self.file}:{self.line}"

    @property
    def rank(self) -> int:
        """Its place in Bazel's reading, which goes by command and only then by line."""
        return _REACHES_TESTS.index(self.command)

    @property
    def precedes_test_lines(self) -> bool:
        return self.rank < _REACHES_TESTS.index("test")


def workspace_root() -> Path | None:
    try:
        folders = [Path.cwd(), *Path.cwd().parents]
    except FileNotFoundError:  # the working directory was removed
        return None
    return next((f for f in folders if any((f / name).is_file() for name in _ROOT_FILES)), None)


def read_flags(root: Path) -> list[Flag]:
    users = Path(os.path.expanduser("~/.bazelrc"))  # a user may have no home
    files = [Path("/etc/bazel.bazelrc"), root / ".bazelrc", users]
    seen: set[Path] = set()
    return [flag for file in files for flag in _flags(file, root, seen)]


def imports_of(file: Path) -> list[Flag]:
    flags = read_flags(root) if (root := workspace_root()) else []
    return [flag for flag in flags if flag.name == "import" and Path(flag.value) == file.resolve()]


def require_one_import(file: Path) -> None:
    """Raise Error if a generated file is imported twice, for then Bazel refuses its aspects."""
    imports = imports_of(file)
    if imports[1:]:
        raise Error(
            f"{imports[0].where} and {imports[1].where} both import {file.name}", "remove one"
        )


def _words(line: str) -> list[str]:
    lexer = shlex.shlex(line, posix=True)
    lexer.whitespace_split = True
    words: list[str] = []
    try:
        words.extend(lexer)
    except ValueError:  # Bazel closes an open quote at the end of the line
        words.append(lexer.token)
    return words


def _flags(file: Path, root: Path, seen: set[Path]) -> Iterator[Flag]:
    if file.resolve() in seen or not file.is_file():
        return
    seen.add(file.resolve())
    pending = ""
    for number, line in enumerate(file.read_text(errors="replace").splitlines(), 1):
        line, pending = pending + line, ""
        if line.endswith("\\"):
            pending = line[:-1]
            continue
        head, *words = _words(line) or [""]
        command, _, config = head.partition(":")
        if command in _IMPORTS and words:
            imported = root / words[-1].replace("%workspace%", str(root))
            if len(words) == 1:  # it does not depend on Bazel's version
                yield Flag(file, number, "always", "", "import", str(imported.resolve()))
            yield from _flags(imported, root, seen)
        elif command in _REACHES_TESTS:
            for word, following in zip(words, [*words[1:], ""], strict=False):
                name, equals, value = word.partition("=")
                if name.startswith("--"):
                    value = value if equals else following
                    yield Flag(file, number, command, config, name[2:], value)


def quote(word: str) -> str:
    """Quote a word so that Bazel reads it from an rc file as one word."""
    if not word.isprintable():
        raise Error(
            f"a bazelrc cannot hold the line break or control character in {word!r}", "remove it"
        )
    if re.fullmatch(r"[\w@%+=:,./-]+", word, re.ASCII):
        return word
    return '"' + word.replace("\\", "\\\\").replace('"', '\\"') + '"'


def pattern_line(name: str, patterns: list[str]) -> str:
    """Write a config's patterns as one line, its last: Bazel reads all after `--` as patterns."""
    return f"test:{name} -- " + " ".join(map(quote, patterns))
