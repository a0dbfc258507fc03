"""Bazel labels and target patterns."""

import re

from accelshard.rules.globs import glob_matches

_WHOLE_PACKAGE = ("all", "*", "all-targets")
_PATTERN = re.compile(
    r"(?P<repo>@@?[\w.~+-]*)?//(?P<package>[^\s:*\\]*)(?::(?P<name>[^\s:\\]+))?", re.ASCII
)


def normalize(text: str) -> str:
    """A pattern in its one spelling, `[@repo]//package:name`. Raises ValueError with the fix."""
    parts = _PATTERN.fullmatch(text.strip())
    if not parts or not parts[0].isascii() or not parts[0].isprintable():
        raise ValueError("write //package:name, //package:all or //package/..., in ASCII")
    repo, package, name = parts["repo"] or "", parts["package"].removesuffix("/"), parts["name"]
    folders = package.split("/") if package else []
    recursive = folders[-1:] == ["..."]
    named_folders = folders[:-1] if recursive else folders
    if any(not folder.strip(".") for folder in named_folders):
        raise ValueError("a package has no empty or dotted parts, and ... comes last")
    if recursive and name not in (None, *_WHOLE_PACKAGE):
        raise ValueError("no name can follow ...")
    if not (name or folders):
        raise ValueError("name a target, or write //... for all")
    repo = repo if repo.strip("@") else ""
    return f"{repo}//{package}" if recursive else f"{repo}//{package}:{name or folders[-1]}"


def is_bazel_pattern(pattern: str) -> bool:
    """Say whether Bazel accepts a pattern: it allows no * inside a name."""
    name = pattern.partition(":")[2]
    return name == "*" or "*" not in name


def is_recursive(pattern: str) -> bool:
    return pattern.partition(":")[0].rpartition("/")[2] == "..."


def is_wildcard(pattern: str) -> bool:
    """Whether it stands for whole packages."""
    return is_recursive(pattern) or pattern.partition(":")[2] in _WHOLE_PACKAGE


def parts(label: str) -> tuple[str, str, str]:
    """Split a label into its module, package and name."""
    repo, _, rest = label.partition("//")
    package, _, name = rest.partition(":")
    module = _module(repo) if repo else ""
    return module, package, name or package.rpartition("/")[2]


def matches(pattern: str, label: str) -> bool:
    """Whether a normalized pattern covers a label."""
    module, package, name = parts(pattern)
    its_module, its_package, its_name = parts(label)
    if "//" not in label or module != its_module:
        return False
    if is_recursive(pattern):
        return f"{its_package}/".startswith(package.removesuffix("..."))
    return package == its_package and (name in _WHOLE_PACKAGE or glob_matches(name, its_name))


def as_globs(pattern: str) -> list[str]:
    """Give globs over MODULE//PACKAGE:NAME that cover what a normalized pattern does."""
    module, package, name = parts(pattern)
    if not is_recursive(pattern):
        return [f"{module}//{package}:{'*' if name in _WHOLE_PACKAGE else name}"]
    below = f"{module}//{package.removesuffix('...')}"
    return [f"{below}*", f"{below[:-1]}:*"]


def _module(repo: str) -> str:
    """Give a repository's plain name. Under bzlmod, @xla is @@xla+, @@xla~ or @@a++b+xla."""
    return re.split("[+~]", repo.lstrip("@").rstrip("+~"))[-1]
