"""Journal entries that say what a result is a result of. There is no I/O here."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Iterable

from accelshard.base.errors import some
from accelshard.base.record import Record
from accelshard.devices import GIB, Device


def digest(lines: Iterable[str]) -> str:
    """Give a short stand-in for a set of lines, by which processes compare them."""
    return hashlib.sha256(ascii(sorted(lines)).encode()).hexdigest()


class Origin(Record):
    KIND = "origin"

    # Results are merged only if these agree.
    commit: str = ""
    sources: str = ""  # a digest of the files that differ from the commit, or of all
    files: tuple[str, ...] = ()  # the first of those, each as a digest, a space and a path
    selection: str = ""  # a digest, since arguments may hold secrets
    arguments: str = ""  # the part of the selection that may be shown
    # A result is reused only if these digests agree too. Unlike hosts differ in them.
    packages: str = ""
    variables: str = ""
    settings: str = ""

    def difference(self, other: Origin) -> str:
        """Say why their results cannot be merged, or give ""."""
        if self.commit != other.commit:
            commits = (each.commit[:12] or "none that git could tell" for each in (self, other))
            return f"different commits ({' and '.join(commits)})"
        if self.sources != other.sources:
            names = {line.partition(" ")[2] for line in {*self.files} ^ {*other.files}}
            return f"different sources ({some(sorted(names), 3) or 'among many files'})"
        if self.selection == other.selection:
            return ""
        if self.arguments == other.arguments:
            return f"different selections (by a value in `{self.arguments}`)"
        return f"different selections (`{self.arguments}` and `{other.arguments}`)"

    def difference_in_environment(self, other: Origin) -> str:
        differences = {
            "different Python packages": self.packages != other.packages,
            "different variables for the frameworks": self.variables != other.variables,
            "different settings for the devices": self.settings != other.settings,
        }
        return next((words for words, differs in differences.items() if differs), "")


class Hardware(Record):
    """The most devices that any of a job's cases could see."""

    KIND = "hardware"

    devices: tuple[str, ...] = ()  # each one's kind and memory
    lack: str = ""  # why all of its cases fell back to the CPU

    @staticmethod
    def of(devices: list[Device]) -> Hardware:
        kinds = (f"{device.kind} {round(device.memory_bytes / GIB)}GiB" for device in devices)
        return Hardware(devices=tuple(sorted(kinds)))

    def includes(self, other: Hardware) -> bool:
        return Counter(other.devices) <= Counter(self.devices)
