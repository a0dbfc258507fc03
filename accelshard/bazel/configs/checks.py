"""The flags that bring checks.bzl into a run, and the Bazel package that holds it.

The module has that package as a repository. Without the module it is written to the user's cache,
and joins the workspace by --package_path: no flag adds a repository in both Bazel 7 and 9.
"""

from __future__ import annotations

import hashlib
import json
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import accelshard
from accelshard.base import files
from accelshard.base.errors import Error
from accelshard.bazel import flags, rcfiles
from accelshard.bazel.configs import freshness
from accelshard.bazel.host import Host
from accelshard.bazel.recipe import RECIPE_DEFINE, Recipe
from accelshard.needs.spelling import spell
from accelshard.rules import FILE_NAMES, labels
from accelshard.wrapper.settings import variable_for

PATH_FLAG = "--package_path=%workspace%:"
_PACKAGE = "accelshard_checks"
_SOURCES = Path(__file__).parent


def build_flags(recipe: Recipe, host: Host, config: str) -> list[str]:
    """Give the flags that every command needs alike, or Bazel would load and analyse again."""
    defines = {
        RECIPE_DEFINE: recipe.encode(),
        "accelshard_digest": freshness.digest(host.rules),
        "accelshard_width": host.width,
        "accelshard_needs": " ".join(_needs(host)),
    }
    added = [f"--define={name}={value}" for name, value in defines.items()]
    added.append(f"--test_env={flags.CONFIG_VARIABLE}={config}")
    # Or a test could start, and pass, before the aspect has refused it.
    added.append(flags.ANALYSE_FIRST)
    if flags.wrapper_of(host) != flags.LABEL:
        return [*added, f"{PATH_FLAG}{package_root(host)}"]
    if (folder := os.path.relpath(_folder(host), _root())) != ".":
        added.append(f"--repo_env=ACCELSHARD_FOLDER={folder}")
    return added


def test_flags(host: Host, config: str) -> list[str]:
    package = f"{flags.LABEL}//bazel" if flags.wrapper_of(host) == flags.LABEL else f"//{_PACKAGE}"
    return [
        f"--aspects={package}:checks.bzl%{config}",
        "--strategy=AccelshardCheck=local",
        flags.CHECKS_OUTPUT,
    ]


def _needs(host: Host) -> Iterator[str]:
    """Give each size that a [[need]] states as VARIABLE=VALUE=GLOB, over MODULE//PACKAGE:NAME."""
    for rule in host.rules_for_tests.needs:
        sizes = {k: v for k, v in spell(rule.need).items() if k in ("gpus", "memory", "exclusive")}
        for pattern in rule.targets:
            for glob in labels.as_globs(pattern):
                yield from (f"{variable_for(name)}={text}={glob}" for name, text in sizes.items())


def _root() -> Path:
    return rcfiles.workspace_root() or Path.cwd()


def _folder(host: Host) -> Path:
    """Give the folder from which the same configuration file is found again."""
    folder = Path(host.rules.path).parent
    return folder if host.rules.path and folder.is_relative_to(_root()) else _root()


def _files(host: Host) -> dict[str, str]:
    copies = {name: (_SOURCES / name).read_text() for name in ("checks.bzl", "tags.bzl")}
    values = {
        "folder": str(_folder(host)),
        "path": str(Path(accelshard.__path__[0]).parent),
        "program": flags.program_of(host),
        "python": sys.executable,
    }
    escaped = {name: json.dumps(text, ensure_ascii=False)[1:-1] for name, text in values.items()}
    return copies | {"BUILD.bazel": (_SOURCES / "checks.BUILD").read_text().format(**escaped)}


def package_root(host: Host) -> Path:
    """Give a folder that is named for its content, so that it is never changed while in use."""
    import platformdirs

    name = hashlib.sha256(repr(_files(host)).encode()).hexdigest()[:16]
    return platformdirs.user_cache_path("accelshard") / "checks" / name


def write_package(host: Host) -> None:
    """Write whatever the package lacks, if the configs do not take it from the module."""
    if flags.wrapper_of(host) == flags.LABEL:
        return
    if ":" in str(package := package_root(host) / _PACKAGE):
        raise Error(f"Bazel cannot load from {package}, which has a colon", "set XDG_CACHE_HOME")
    folder = _folder(host)
    places = [each / name for each in (folder, *folder.parents) for name in FILE_NAMES]
    try:
        package.mkdir(parents=True, exist_ok=True)
        for number, place in enumerate(places):
            with suppress(FileExistsError):
                (package / f"{number}.toml").symlink_to(place)
    except OSError as error:
        raise Error(
            f"cannot write the configs' checks to {package}: {error.strerror}",
            "set XDG_CACHE_HOME to a folder that you can write",
        ) from None
    for name, text in _files(host).items():
        if not (package / name).exists():
            files.rewrite(package / name, partial(os.fsencode, text))
