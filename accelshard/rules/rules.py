"""The rules, and their journey by value into a Bazel test."""

from __future__ import annotations

import os

from accelshard.devices.device import Device
from accelshard.errors import Error
from accelshard.record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

FORMAT = 1
RULES_VARIABLE = "ACCELSHARD_RULES"
MAX_ENCODED_BYTES = 100_000  # the kernel refuses a variable of 128 KiB


class Need(Record):
    targets: tuple[str, ...] = ()  # none: every target
    settings: dict[str, str] = {}


class Exclusion(Record):
    targets: tuple[str, ...] = ()  # none: every target
    cases: tuple[str, ...] = ()  # none: the whole target
    vendors: tuple[str, ...] = ()
    archs: tuple[str, ...] = ()
    reason: str = ""

    def holds_on(self, devices: list[Device]) -> bool:
        return not (self.vendors or self.archs) or any(
            device.vendor in (self.vendors or [device.vendor])
            and device.arch in (self.archs or [device.arch])
            for device in devices
        )


class Context(Record):
    format: int = 0
    defaults: dict[str, str] = {}  # settings of the file, below all others
    fallback: dict[str, str] = {}  # a Bazel config's need for tests that state none
    all: int = 0  # what `all` means, fixed so that it is in Bazel's cache key
    archs: tuple[str, ...] = ()  # likewise, and no other may run the test
    masks: dict[str, str] = {}  # those inherited when the Bazel config was generated
    workers: tuple[
        str, ...
    ] = ()  # only for the cache key: remote hardware known by capability alone


class Rules:
    def __init__(self) -> None:
        self.path = ""
        self.context = Context(format=FORMAT)
        self.needs: list[Need] = []
        self.exclusions: list[Exclusion] = []
        self.jobs = 0
        self.tags: list[str] = []

    def need_of(self, target: str) -> dict[str, str]:
        """A target's settings. Where several needs match, a later one's keys win."""
        settings: dict[str, str] = {}
        for need in self.needs:
            if _names(need.targets, target):
                settings |= need.settings
        return settings

    def exclusions_for(self, target: str, devices: list[Device]) -> Iterator[Exclusion]:
        for exclusion in self.exclusions:
            if _names(exclusion.targets, target) and exclusion.holds_on(devices):
                yield exclusion

    def encode(self, needs: list[Need] | None = None, **context: object) -> str:
        """What can change a test's result, as one line of ASCII."""
        records = [("rules", self.context.replace(**context).encode())]
        records += [("need", need.encode()) for need in (self.needs if needs is None else needs)]
        records += [("exclude", rule.encode()) for rule in self.exclusions if rule.cases]
        text = "|".join(f"{kind}:" + line.replace("|", r"\x7c") for kind, line in records)
        if len(text) > MAX_ENCODED_BYTES:
            raise Error(
                f"{self.path}: the rules take {len(text) // 1000} KB, over the limit of "
                f"{MAX_ENCODED_BYTES // 1000} KB",
                "replace lists of names with globs",
            )
        return text

    @staticmethod
    def decode(text: str) -> Rules:
        rules = Rules()
        rules.context = Context()
        try:
            for kind, line in (record.split(":", 1) for record in text.split("|")):
                if kind == "rules":
                    rules.context = Context.decode(line)
                elif kind == "need":
                    rules.needs.append(Need.decode(line))
                elif kind == "exclude":
                    rules.exclusions.append(Exclusion.decode(line))
        except ValueError:
            rules.context = Context()
        if rules.context.format != FORMAT:
            raise Error(
                f"{RULES_VARIABLE} is damaged or from a later release", "regenerate the bazelrc"
            )
        return rules


def _names(patterns: tuple[str, ...], target: str) -> bool:
    from accelshard.rules.labels import matches

    return not patterns or any(matches(pattern, target) for pattern in patterns)


def under_bazel(environ: dict[str, str]) -> bool:
    return "BAZEL_TEST" in environ or "TEST_SRCDIR" in environ


def rules_for_test(environ: dict[str, str]) -> Rules:
    if text := environ.get(RULES_VARIABLE):
        return Rules.decode(text)
    return Rules() if under_bazel(environ) else project_rules()


def project_rules() -> Rules:
    """The rules in the nearest configuration file, from the working directory upward."""
    try:
        directory = os.getcwd()
    except FileNotFoundError:
        return Rules()
    while True:
        for name in ("accelshard.toml", "pyproject.toml"):
            path = os.path.join(directory, name)
            if os.path.lexists(path) and (name == "accelshard.toml" or _may_configure_us(path)):
                from accelshard.rules.file import read_rules

                if rules := read_rules(path):
                    return rules
        if directory == "/":
            return Rules()
        directory = os.path.dirname(directory)


def _may_configure_us(pyproject: str) -> bool:
    """A cheap look, which spares most projects the import of a TOML parser."""
    from accelshard.devices.sysfs import read

    text = "".join(read(pyproject).lower().split()).replace('"', "").replace("'", "")
    return "tool.accelshard" in text or "[tool]" in text
