"""The names that a workspace gives to repositories, which a test's own label does not use."""

from __future__ import annotations

import ast
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from accelshard.rules import Rules

_MAIN = ""


@dataclass(frozen=True)
class _Call:
    """A function call in a Starlark file, with only the arguments that are plain strings."""

    function: str
    positional: list[str]
    named: dict[str, str]


def with_module_names(rules: Rules, root: Path) -> Rules:
    aliases = read_aliases(root)

    def spelled(patterns: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(s for pattern in patterns for s in spellings(pattern, aliases)))

    return rules.replace(
        needs=tuple(rule.replace(targets=spelled(rule.targets)) for rule in rules.needs),
        exclusions=tuple(rule.replace(targets=spelled(rule.targets)) for rule in rules.exclusions),
    )


def spellings(pattern: str, aliases: dict[str, str]) -> tuple[str, ...]:
    """Give a pattern as typed, and with its repository's own name in place of an alias.

    The original stays, since a project that has a MODULE.bazel may build with WORKSPACE.
    """
    parts = re.fullmatch(r"@([^@/]+)(//.*)", pattern)
    if not parts or parts[1] not in aliases:
        return (pattern,)
    name = aliases[parts[1]]
    return pattern, (f"@{name}" if name else "") + parts[2]


def read_aliases(root: Path) -> dict[str, str]:
    """Map each alias in the workspace to its repository's own name, or "" for the main one."""
    workspace = root / "WORKSPACE.bazel"
    files = [workspace if workspace.is_file() else root / "WORKSPACE", root / "MODULE.bazel"]
    names: dict[str, str] = {}
    for call in (call for file in files for call in _calls(file, root, set())):
        name = call.named.get("name", "")
        if call.function in ("workspace", "module"):
            names |= dict.fromkeys([name, call.named.get("repo_name", "")], _MAIN)
        elif call.function == "bazel_dep" and name:
            names[call.named.get("repo_name") or name] = name
        elif call.function == "use_repo":
            names |= {name: name for name in call.positional} | call.named
    return {alias: name for alias, name in names.items() if alias not in ("", name)}


def _calls(file: Path, root: Path, seen: set[Path]) -> Iterator[_Call]:
    seen.add(file)
    constants: dict[str, str] = {}
    for statement in _statements(file):
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)], value=value):
                constants[name] = _text(value, constants)
            case ast.Expr(value=ast.Call(func=ast.Name(id=function)) as node):
                positional = [text for value in node.args if (text := _text(value, constants))]
                yield _Call(function, positional, _named(node, constants))
                if function == "include" and positional:
                    included = root / positional[0].replace(":", "/").lstrip("@/")
                    if included not in seen:
                        yield from _calls(included, root, seen)


def _statements(file: Path) -> list[ast.stmt]:
    """Parse Starlark, nearly a subset of Python. A bad file gives nothing: Bazel reports it."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(file.read_text("utf-8-sig", errors="replace")).body
    except (OSError, SyntaxError, ValueError, RecursionError, MemoryError):
        return []


def _named(call: ast.Call, constants: dict[str, str]) -> dict[str, str]:
    named = {}
    for keyword in call.keywords:
        if keyword.arg:
            named[keyword.arg] = _text(keyword.value, constants)
        elif isinstance(table := keyword.value, ast.Dict):  # **{"not-an-identifier": "name"}
            for key, value in zip(table.keys, table.values, strict=True):
                named[_text(key, constants)] = _text(value, constants)
    return {key: text for key, text in named.items() if text}


def _text(node: ast.expr | None, constants: dict[str, str]) -> str:
    match node:
        case ast.Constant(value=str(text)):
            return text
        case ast.Name(id=name):
            return constants.get(name, "")
    return ""
