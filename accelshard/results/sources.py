"""Identifies the code that a run tests, the same on every host and wherever it is checked out.

Tests write logs and reports among their sources. So a file counts only if git tracks it, or if
its name says that it is source code.
"""

from __future__ import annotations

import hashlib
import os
import subprocess
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from accelshard.base.errors import Error
from accelshard.results import durations
from accelshard.results.origin import Origin, digest

MAX_FILES = 100_000
_MOST_LISTED = 2000
CODE = tuple(f".{end}" for end in "py pyx pxd c cc cpp cu cuh h hpp hip toml ini cfg".split())  # noqa: SIM905
CODE_AND_SCRIPTS = (*CODE, ".sh", ".bzl", ".bazel", "BUILD", "WORKSPACE")
# A run may rewrite these, and they change no result.
_REWRITTEN = (durations.FILE_NAME, durations.PYTEST_SPLIT_FILE_NAME, "MODULE.bazel.lock")
_BUILT = ("__pycache__", "build", "node_modules", "site-packages")
_ENVIRONMENT_MARKS = {"pyvenv.cfg", "conda-meta", "CMakeCache.txt"}
_LIBRARYS_START = 1 << 20  # bytes, which hold its build id; it may have gigabytes


def origin_of(
    folder: Path, suffixes: tuple[str, ...] = CODE, others: Iterable[Path] = ()
) -> Origin:
    """Give the commit of the checkout around `folder`, and how its files differ from that.

    The `others` count too, wherever they are.
    """
    commit, files = _checkout(folder, suffixes)
    for path in others:
        files |= _of_part(path, os.path.relpath(path, folder), suffixes)
    listed = tuple(f"{content} {name}" for name, content in sorted(files.items()))
    return Origin(commit=commit, sources=digest(listed), files=listed[:_MOST_LISTED])


def _of_part(path: Path, name: str, suffixes: tuple[str, ...]) -> dict[str, str]:
    commit, files = _checkout(path, suffixes) if path.is_dir() else (_content(path), {})
    return {name: commit or "none"} | {f"{name}/{each}": text for each, text in files.items()}


def _checkout(folder: Path, suffixes: tuple[str, ...]) -> tuple[str, dict[str, str]]:
    answer = _git(folder, "rev-parse", "--show-toplevel", "--show-prefix", "HEAD")
    if not answer or _git(folder, "check-ignore", "."):
        return "", _digests(folder, _walk(folder, suffixes))
    top, prefix, commit, _ = answer.rsplit("\n", 3)
    status = _git(Path(top), "status", "--porcelain", "-z", "--no-renames", "-unormal")
    if status is None:
        raise Error(f"`git status` fails in {top}, so the sources are unknown", "mend the checkout")
    files = {"the folder of the tests": digest([prefix])[:16]} if prefix else {}
    for line in status.split("\0")[:-1]:
        is_tracked, name = not line.startswith("?"), line[3:]
        path = Path(top, name)
        if is_tracked and (path / ".git").exists():  # a submodule
            files |= _of_part(path, name, suffixes)
        elif name.endswith("/"):
            files |= _digests(Path(top), _walk(path, suffixes)) if _may_hold_sources(path) else {}
        elif (is_tracked or name.endswith(suffixes)) and path.name not in _REWRITTEN:
            files[name] = _content(path)
    return commit, files


def _git(folder: Path, *arguments: str) -> str | None:
    # Without optional locks, jobs that share a checkout do not meet in its index.
    command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
    try:
        answer = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True)
    except OSError:
        return None
    except subprocess.CalledProcessError as error:
        if b"safe.directory" in error.stderr:
            raise Error(
                f"git will not read the checkout around {folder}, which is another user's",
                "if you trust it, `git config --global --add safe.directory` its path",
            ) from None
        return None
    return os.fsdecode(answer.stdout)


def _may_hold_sources(folder: Path) -> bool:
    if folder.name == "build" and any(folder.glob("*.py")):  # a package, or tests of building
        return True
    is_environment = any(os.path.exists(folder / mark) for mark in _ENVIRONMENT_MARKS)
    is_built = folder.name in _BUILT or (folder.name.startswith("bazel-") and folder.is_symlink())
    return not (folder.name.startswith(".") or is_built or is_environment)


def _walk(top: Path, suffixes: tuple[str, ...]) -> Iterator[Path]:
    met: set[str] = set()
    for parent, folders, names in os.walk(f"{top}/", followlinks=True):
        found = [Path(parent, name) for name in names if name.endswith(suffixes)]
        # A link with no code of its own may well lead to a data set of millions of files.
        if (real := os.path.realpath(parent)) in met or (os.path.islink(parent) and not found):
            folders.clear()
            continue
        met.add(real)
        folders[:] = [name for name in sorted(folders) if _may_hold_sources(Path(parent, name))]
        yield from found


def _digests(top: Path, paths: Iterator[Path]) -> dict[str, str]:
    if len(listed := list(islice(paths, MAX_FILES + 1))) > MAX_FILES:
        raise Error(
            f"{top} has over {MAX_FILES:,} source files that git does not track",
            "run the tests in their project's own folder, or in a git checkout",
        )
    return {str(path.relative_to(top)): _content(path) for path in listed}


def _content(path: Path) -> str:
    if not os.path.isfile(path):
        return os.readlink(path).replace(" ", "_") if os.path.islink(path) else "none"
    content = hashlib.sha256()
    try:
        with path.open("rb") as file:
            while chunk := file.read(_LIBRARYS_START):
                content.update(chunk)
                if path.suffix == ".so":
                    return f"{content.hexdigest()[:16]}+{path.stat().st_size}"
    except OSError:
        return "unreadable"
    return content.hexdigest()[:16]


def importable(search_path: list[str], installed: tuple[str, ...]) -> list[str]:
    """Describe what Python can import: packages by version, or by content if not `installed`."""
    found: list[str] = []
    for folder in {os.path.realpath(entry) for entry in search_path if os.path.isdir(entry)}:
        entries = [*Path(folder).glob("*")]
        found += [path.name for path in entries if path.suffix == ".dist-info"]
        if not (folder.startswith(installed) or folder.endswith("-packages")):
            packages = [path for path in entries if os.path.isfile(path / "__init__.py")]
            files = [path for path in entries if path.suffix in (".py", ".so")]
            files += [path for package in packages for path in _walk(package, (".py", ".so"))]
            found += map(" ".join, _digests(Path(folder), iter(files)).items())
    return found
