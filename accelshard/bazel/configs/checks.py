"""The flags that bring counts.bzl and freshness.bzl into a run, and the repository that holds them.

The module makes that repository itself. Without the module, it is written to the user's cache.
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

# Bazel 7 has no --inject_repository, and later ones let a flag replace only a repository that
# exists. Every workspace has this one, through @bazel_tools, for the sake of `bazel mod tidy`.
_BORROWED_NAME = "buildozer+"
REPOSITORY_FLAG = f"--override_repository={_BORROWED_NAME}="
_WORKSPACE = Path("/proc/self/cwd")  # as Bazel's server reads it, so a copy checks its own files
_SOURCES = Path(__file__).parent


def build_flags(recipe: Recipe, host: Host, config: str) -> list[str]:
    """Give the flags that every command needs alike, or Bazel would load and analyse again."""
    needs = list(_needs(host))
    defines = {
        RECIPE_DEFINE: recipe.encode(),
        "accelshard_digest": freshness.digest(host.rules),
        "accelshard_width": host.width,
        "accelshard_named_needs": "".join(f"{word} " for word in needs if "*" not in word),
        "accelshard_glob_needs": "".join(f"{word} " for word in needs if "*" in word),
    }
    added = [f"--define={name}={value}" for name, value in defines.items()]
    added.append(f"--test_env={flags.CONFIG_VARIABLE}={config}")
    if flags.wrapper_of(host) != flags.LABEL:
        added.append(f"{REPOSITORY_FLAG}{_repository(host)}")
    elif _folder(host).parts:
        added.append(f"--repo_env=ACCELSHARD_FOLDER={_folder(host)}")
    return added


def aspect_flag(host: Host, config: str, check: str) -> str:
    is_module = flags.wrapper_of(host) == flags.LABEL
    package = f"{flags.LABEL}//bazel" if is_module else f"@@{_BORROWED_NAME}//"
    return f"--aspects={package}:{check}.bzl%{config}"


def test_flags(host: Host, config: str) -> list[str]:
    aspects = [aspect_flag(host, config, check) for check in ("counts", "freshness")]
    return [*aspects, "--output_groups=+_accelshard", "--strategy=AccelshardCheck=local"]


def _needs(host: Host) -> Iterator[str]:
    """Give each size in a [[need]] as PLACE=VARIABLE=VALUE=GLOB, over MODULE//PACKAGE:NAME."""
    for place, rule in enumerate(host.rules_for_tests.needs):
        globs = [glob for pattern in rule.targets for glob in labels.as_globs(pattern)]
        for name, text in spell(rule.need).items():
            if name in ("gpus", "memory", "exclusive"):
                yield from (f"{place}={variable_for(name)}={text}={glob}" for glob in globs)


def _root() -> Path:
    return rcfiles.workspace_root() or Path.cwd()


def _folder(host: Host) -> Path:
    """Give the folder of the workspace from which the same configuration file is found again."""
    folder = Path(host.rules.path).parent
    return folder.relative_to(_root()) if folder.is_relative_to(_root()) else Path()


def _places(host: Host) -> list[Path]:
    """List where a configuration file would be found."""
    inside = [_WORKSPACE / each for each in (_folder(host), *_folder(host).parents)]
    return [each / name for each in (*inside, *_root().parents) for name in FILE_NAMES]


def _files(host: Host) -> dict[str, str]:
    copies = {file.name: file.read_text() for file in sorted(_SOURCES.glob("*.bzl"))}
    values = {
        "folder": str(_folder(host)),
        "path": str(Path(accelshard.__path__[0]).parent),
        "program": flags.program_of(host),
        "python": sys.executable,
    }
    escaped = {name: json.dumps(text, ensure_ascii=False)[1:-1] for name, text in values.items()}
    build = (_SOURCES / "checks.BUILD").read_text().format(**escaped)
    return copies | {"BUILD.bazel": build, "REPO.bazel": ""}


def _repository(host: Host) -> Path:
    """Give a folder that is named for its content, so that it is never changed while in use."""
    import platformdirs

    name = hashlib.sha256(ascii((_files(host), _places(host))).encode()).hexdigest()[:16]
    return platformdirs.user_cache_path("accelshard") / "checks" / name


def write_repository(host: Host) -> None:
    """Write whatever the repository lacks, if the configs do not take it from the module."""
    if flags.wrapper_of(host) == flags.LABEL:
        return
    folder = _repository(host)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for number, place in enumerate(_places(host)):
            with suppress(FileExistsError):
                (folder / f"{number}.toml").symlink_to(place)
    except OSError as error:
        raise Error(
            f"cannot write the configs' checks to {folder}: {error.strerror}",
            "set XDG_CACHE_HOME to a folder that you can write",
        ) from None
    for name, text in _files(host).items():
        if not (folder / name).exists():
            files.rewrite(folder / name, partial(os.fsencode, text))
