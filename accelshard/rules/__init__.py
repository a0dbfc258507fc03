"""A project's rules: where they are found, and their encoding for a Bazel test."""

from __future__ import annotations

import os

from accelshard.base.errors import Error
from accelshard.base.record import Record
from accelshard.devices import Device, sysfs
from accelshard.needs import UNSTATED, Need
from accelshard.needs.spelling import NEED_READERS, parse_need, spell

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

FORMAT = 1
# Under `accelshard bazel test`, where a workspace's own --run_under may be of another release.
# 0.2.0's wrapper demands it, and without it 0.1.0's would ignore the plan and lease one slot.
_PLANNED_FORMAT = 2
_PACKED = "packed:"  # before rules that are compressed, which an earlier wrapper refuses too
RULES_VARIABLE = "ACCELSHARD_RULES"
FILE_NAMES = ("accelshard.toml", "pyproject.toml")
MAX_ENCODED_BYTES = 100_000  # the kernel refuses a variable of 128 KiB


def is_node_id(case: str) -> bool:
    """Say whether a case's pattern is a node id, which only pytest can match exactly."""
    return "::" in case.partition("[")[0]


class NeedRule(Record):
    targets: tuple[str, ...] = ()  # none: every target
    need: Need = UNSTATED


class CaseNeed(Record):
    """A [[need]] for pytest's cases. It never travels to a Bazel test."""

    cases: tuple[str, ...] = ()  # none: every case
    markers: tuple[str, ...] = ()  # a case needs one of them; none: it needs no marker
    need: Need = UNSTATED
    fresh_process: bool | None = None


class Exclusion(Record):
    targets: tuple[str, ...] = ()  # none: every target
    cases: tuple[str, ...] = ()  # none: the whole target
    vendors: tuple[str, ...] = ()
    archs: tuple[str, ...] = ()
    reason: str = ""

    def covers(self, target: str) -> bool:
        return _covers(self.targets, target)

    def holds_on(self, devices: list[Device]) -> bool:
        return not (self.vendors or self.archs) or any(
            (not self.vendors or device.vendor in self.vendors)
            and (not self.archs or device.arch in self.archs)
            for device in devices
        )


class Rules(Record):
    # From the file.
    path: str = ""
    default: Need = UNSTATED
    needs: tuple[NeedRule, ...] = ()
    case_needs: tuple[CaseNeed, ...] = ()
    exclusions: tuple[Exclusion, ...] = ()
    jobs: int = 0
    tags: tuple[str, ...] = ()
    # Added for Bazel's tests.
    implied: Need = UNSTATED  # by the config that selected the test
    cpu_workers: bool = False  # a test that states no need may be sent to one
    all: int = 0  # what `all` means, fixed so that it is in Bazel's cache key
    archs: tuple[str, ...] = ()  # likewise, and no other may run the test
    workers: tuple[str, ...] = ()  # only for the key: remote hardware known by capability alone
    masks: dict[str, str] = {}  # those inherited when the config was generated
    plan: str = ""  # the need is in `accelshard bazel test`'s plan; a digest of its sources

    def need_of(self, target: str) -> Need:
        """Combine the needs that match a target. A later rule's settings win."""
        need = UNSTATED
        for rule in self.needs:
            if _covers(rule.targets, target):
                need = rule.need.over(need)
        return need

    def exclusions_for(self, target: str, devices: list[Device]) -> Iterator[Exclusion]:
        for exclusion in self.exclusions:
            if exclusion.covers(target) and exclusion.holds_on(devices):
                yield exclusion


def _covers(patterns: tuple[str, ...], target: str) -> bool:
    from accelshard.rules.labels import matches

    return not patterns or any(matches(pattern, target) for pattern in patterns)


class _Heading(Record):
    format: int = 0
    defaults: dict[str, str] = {}
    fallback: dict[str, str] = {}
    cpu_workers: bool = False
    all: int = 0
    archs: tuple[str, ...] = ()
    workers: tuple[str, ...] = ()
    masks: dict[str, str] = {}
    plan: str = ""


class _SpelledNeed(Record):
    targets: tuple[str, ...] = ()
    settings: dict[str, str] = {}


def encode_rules(rules: Rules) -> str:
    """Encode the rules that can change a test's result, as one line of ASCII."""
    heading = {
        "format": _PLANNED_FORMAT if rules.plan else FORMAT,
        "defaults": spell(rules.default),
        "fallback": spell(rules.implied),
        "cpu_workers": rules.cpu_workers,
        "all": rules.all,
        "archs": rules.archs,
        "workers": rules.workers,
        "masks": rules.masks,
        "plan": rules.plan,
    }
    records: list[tuple[str, Record]] = [
        ("rules", _Heading().replace(**{name: value for name, value in heading.items() if value})),
        *(("need", _SpelledNeed(targets=r.targets, settings=spell(r.need))) for r in rules.needs),
        *(("exclude", exclusion) for exclusion in rules.exclusions if exclusion.cases),
    ]
    text = "|".join(f"{kind}:" + record.encode().replace("|", r"\x7c") for kind, record in records)
    if len(text) > MAX_ENCODED_BYTES:
        import base64
        import zlib

        text = _PACKED + base64.b64encode(zlib.compress(text.encode())).decode()
    # Names also travel to googletest and JAX, in variables that cannot be compressed.
    names = {case for rule in rules.exclusions for case in rule.cases if not is_node_id(case)}
    size = max(len(text), sum(len(f"|^{name}$".encode()) for name in names))
    if size > MAX_ENCODED_BYTES:
        raise Error(
            f"{rules.path}: the rules take {size // 1000} KB, over the limit of "
            f"{MAX_ENCODED_BYTES // 1000} KB",
            "replace lists of names with globs",
        )
    return text


def decode_rules(text: str) -> Rules:
    heading, needs, exclusions = _Heading(), [], []
    try:
        for kind, line in (record.split(":", 1) for record in _unpacked(text).split("|")):
            if kind == "rules":
                heading = _Heading.decode(line)
            elif kind == "need":
                needs.append(_SpelledNeed.decode(line))
            elif kind == "exclude":
                exclusions.append(Exclusion.decode(line))
    except ValueError:
        heading = _Heading()
    if heading.format != (_PLANNED_FORMAT if heading.plan else FORMAT):
        raise Error(
            f"{RULES_VARIABLE} is damaged or from a later release", "regenerate the bazelrc"
        )
    return Rules(
        default=_need(heading.defaults),
        needs=tuple(NeedRule(targets=rule.targets, need=_need(rule.settings)) for rule in needs),
        exclusions=tuple(exclusions),
        implied=_need(heading.fallback),
        cpu_workers=heading.cpu_workers,
        all=heading.all,
        archs=heading.archs,
        workers=heading.workers,
        masks=heading.masks,
        plan=heading.plan,
    )


def _unpacked(text: str) -> str:
    if not text.startswith(_PACKED):
        return text
    import base64
    import zlib

    try:
        return zlib.decompress(base64.b64decode(text.removeprefix(_PACKED))).decode()
    except zlib.error as error:
        raise ValueError(error) from None


def _need(settings: dict[str, str]) -> Need:
    if unknown := settings.keys() - NEED_READERS.keys():
        raise Error(
            f"{RULES_VARIABLE}: {min(unknown)} is unknown to this release", "regenerate the bazelrc"
        )
    return parse_need(settings, lambda setting: f"{RULES_VARIABLE}: {setting}")


def project_rules(root: str = "") -> Rules:
    """Give the rules in the nearest configuration file, from the working directory upward.

    `root` is pytest's root directory. It is searched from first, unless it is on that way.
    """
    try:
        here = os.getcwd()
    except FileNotFoundError:
        return Rules()
    is_elsewhere = root and os.path.commonpath([root, here]) != root
    return rules if is_elsewhere and (rules := _nearest_rules(root)).path else _nearest_rules(here)


def _nearest_rules(directory: str) -> Rules:
    while True:
        for name in FILE_NAMES:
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
