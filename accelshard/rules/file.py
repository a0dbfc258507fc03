"""Reading accelshard.toml, or [tool.accelshard] in pyproject.toml."""

from __future__ import annotations

import re
import sys

from accelshard.base import values
from accelshard.base.errors import Error
from accelshard.needs import UNSTATED
from accelshard.needs.spelling import TEST_SETTINGS, parse_need
from accelshard.rules import CaseNeed, Exclusion, NeedRule, Rules, is_node_id, labels

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

MAX_FILE_BYTES = 1 << 20


def read_rules(path: str) -> Rules | None:
    """Read a configuration file. Gives None for a pyproject.toml with no table of ours."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(MAX_FILE_BYTES + 1)
        if len(text) > MAX_FILE_BYTES:
            raise Error(f"{path}: larger than the limit of 1 MiB", "replace lists with globs")
        document = tomllib.loads(text)
    except OSError as error:
        raise Error(f"{path}: {error.strerror}", "make it a readable file, or remove it") from None
    except UnicodeDecodeError:
        raise Error(f"{path}: not UTF-8", "save it in that encoding") from None
    except (ValueError, RecursionError) as error:
        raise Error(f"{path}: not valid TOML: {error}", "mend the file there") from None
    if path.endswith("pyproject.toml"):
        for key in ("tool", "accelshard"):
            found = [v for k, v in document.items() if k.lower() == key and isinstance(v, dict)]
            if not found:
                return None
            document = found[0]
    return _rules(document, path)


def parse_tags(texts: list[str], source: str) -> list[str]:
    tags = [tag.strip().removeprefix("+") for text in texts for tag in text.split(",")]
    for tag in filter(None, tags):
        if not re.fullmatch(r"-?[!-,.-~][!-~]*", tag):
            raise Error(f"{source}: {tag!r} is not a tag", "write gpu or -no_oss, in ASCII")
    return list(filter(None, tags))


def _rules(document: dict[str, Any], path: str) -> Rules:
    table = _table(document, ("slots-per-device", "jobs", "tags", "need", "exclude"), path)
    tags = _texts(table, "tags", path) if table.get("tags") != [] else []
    needs = [_need(*entry) for entry in _entries(table, "need", path)]
    return Rules(
        path=path,
        default=parse_need(table, lambda setting: f"{path}: {setting}"),
        jobs=values.parse(values.count, table["jobs"], f"{path}: jobs") if "jobs" in table else 0,
        tags=tuple(parse_tags(tags, f"{path}: tags")),
        needs=tuple(rule for rule in needs if isinstance(rule, NeedRule)),
        case_needs=tuple(rule for rule in needs if isinstance(rule, CaseNeed)),
        exclusions=tuple(_exclusion(*entry) for entry in _entries(table, "exclude", path)),
    )


def _table(value: object, known: tuple[str, ...], where: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise Error(f"{where}: expected a table", f"its keys are {', '.join(known)}")
    table = {}
    for typed, item in value.items():
        key = typed.strip().lower().replace("_", "-")
        if key not in known:
            raise Error(f"{where}: unknown key {typed!r}", f"the keys here are {', '.join(known)}")
        if key in table:
            raise Error(f"{where}: {key} is given twice", "keep one")
        table[key] = item
    return table


def _entries(table: dict[str, Any], key: str, path: str) -> list[tuple[object, str]]:
    entries = table.get(key, [])
    entries = entries if isinstance(entries, list) else [entries]
    return [(entry, f"{path}: [[{key}]] number {n}") for n, entry in enumerate(entries, 1)]


def _texts(table: dict[str, Any], key: str, where: str) -> list[str]:
    """A list of strings, for which one string may stand."""
    if key not in table:
        return []
    items = table[key] if isinstance(table[key], list) else [table[key]]
    # An empty list must not read as a missing key, which means "every".
    if not items or not all(isinstance(item, str) and item.strip() for item in items):
        raise Error(
            f"{where}: {key}: give one or more strings", "write none empty, or leave the key out"
        )
    return [item.strip() for item in items]


def _targets(table: dict[str, Any], where: str) -> tuple[str, ...]:
    patterns = []
    for text in _texts(table, "targets", where):
        try:
            patterns.append(labels.normalize(text))
        except ValueError as error:
            raise Error(f"{where}: targets: {text!r} is not valid", f"{error}") from None
    return tuple(patterns)


def _need(entry: object, where: str) -> NeedRule | CaseNeed:
    settings = (*TEST_SETTINGS, "fresh-process")
    table = _table(entry, ("targets", "cases", "markers", "marker", *settings), where)
    targets = _targets(table, where)
    cases = tuple(_case(text, where) for text in _texts(table, "cases", where))
    names = _texts(table, "markers", where) + _texts(table, "marker", where)
    markers = tuple(_marker(text, where) for text in names)
    need = parse_need(table, lambda setting: f"{where}: {setting}")
    if (fresh := table.get("fresh-process")) is not None:
        fresh = values.parse(values.switch, fresh, f"{where}: fresh-process")
    if not (targets or cases or markers) or (need == UNSTATED and fresh is None):
        raise Error(
            f"{where} is incomplete",
            f"give targets, cases or markers, and one or more of {', '.join(settings)}",
        )
    if not targets:
        return CaseNeed(cases=cases, markers=markers, need=need, fresh_process=fresh)
    if cases or markers or fresh is not None:
        raise Error(
            f"{where}: a Bazel test has one lease and one process for all its cases",
            "give targets for Bazel, and cases or markers for pytest, in separate needs",
        )
    return NeedRule(targets=targets, need=need)


def _marker(text: str, where: str) -> str:
    name = text.removeprefix("@").removeprefix("pytest.mark.")
    if not re.fullmatch(r"[\w-]+", name):
        raise Error(
            f"{where}: markers: {text!r} is not valid", "write one marker's name a string, as gpu_2"
        )
    return name


def _exclusion(entry: object, where: str) -> Exclusion:
    table = _table(entry, ("targets", "cases", "when", "reason"), where)
    when = _table(table.get("when", {}), ("vendor", "arch"), f"{where}: when")
    exclusion = Exclusion(
        targets=_targets(table, where),
        cases=tuple(_case(text, where) for text in _texts(table, "cases", where)),
        vendors=tuple(
            parse_need({"vendor": text}, lambda _: f"{where}: when.vendor").vendor
            for text in _texts(when, "vendor", f"{where}: when")
        ),
        archs=tuple(_arch(text, where) for text in _texts(when, "arch", f"{where}: when")),
        reason=" ".join(" ".join(_texts(table, "reason", where)).split()),
    )
    if not exclusion.reason:
        raise Error(f"{where}: reason is missing", "say why it is excluded")
    if not (exclusion.targets or exclusion.cases):
        raise Error(f"{where} excludes nothing", "give targets, cases or both")
    for pattern in exclusion.targets:
        if not (exclusion.cases or labels.is_bazel_pattern(pattern)):
            raise Error(f"{where}: targets: Bazel cannot leave out {pattern}", "list the targets")
    return exclusion


def _case(text: str, where: str) -> str:
    name = text.partition("[")[0]  # pytest's parameters may hold anything
    is_one = not re.search(r"[:\s]", name) or re.fullmatch(r"[^:]+(::[^:\s]+)+", name)
    if not text.isprintable() or name.startswith("-") or not is_one:
        raise Error(
            f"{where}: cases: {text!r} is not valid",
            "write one Class.method glob, or one node id, a string",
        )
    if is_node_id(text) and not re.search(r"[./*]", text.partition("::")[0]):
        raise Error(
            f"{where}: cases: {text!r} names no file", "write Class.method, or a whole node id"
        )
    if "|" in name or name.startswith((".*", "^")) or name.endswith("$"):
        raise Error(
            f"{where}: cases: {text!r} is a regular expression", "write globs, as in *Test.a"
        )
    return text.removeprefix("./")


def _arch(text: str, where: str) -> str:
    arch = text.lower().replace("sm_", "sm")
    if not re.fullmatch(r"sm\d{2,3}|gfx[0-9a-f]{3,4}|(?!sm|gfx)(?=.*[a-z])[a-z0-9]{2,3}", arch):
        raise Error(
            f"{where}: when.arch: {text!r} is not valid",
            "write it as `accelshard devices` does, as in sm90 or gfx90a",
        )
    return arch
