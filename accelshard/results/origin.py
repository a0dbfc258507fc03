"""Journal entries that say what a result is a result of. There is no I/O here."""

from __future__ import annotations

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Mapping

from accelshard.base.errors import some
from accelshard.base.record import Record
from accelshard.devices import GIB, Device

# What is set anew for each attempt or host. Any other variable may choose what the tests do, so
# one that is missing here costs a rerun, where one too many could give a false pass.
_VARYING = re.compile(
    # By CI services.
    r"(ACTIONS|AGENT|BUILDKITE|CI|CIRCLE|GITHUB|GITLAB|HUDSON|JENKINS|RUNNER)_|Image(OS|Version)$"
    r"|(BUILD|JOB|NODE|RUN)_(\w*(ID|NAME|NUMBER|URL)|LABELS|TAG)$|EXECUTOR_NUMBER$|\w+_TOKEN$"
    r"|SYSTEM_(JOB|PHASE|STAGE|TASK|TIMELINE)"
    # By schedulers.
    r"|(KUBERNETES|LSB|PBS|PMIX?|SLURMD?|SRUN)_"
    # By logins, terminals and shells.
    r"|(DBUS|MEMORY_PRESSURE|SSH|SYSTEMD|TMUX|VSCODE|XDG)_|(INVOCATION_ID|JOURNAL_STREAM)$"
    r"|(_|COLUMNS|HOSTNAME|KRB5CCNAME|LINES|OLDPWD|PWD|SHLVL|STY|TMPDIR|TMUX|WINDOW(ID)?)$"
    # For a lease or a shard.
    r"|ACCELSHARD_|(GPU_DEVICE_ORDINAL|ZE_AFFINITY_MASK|\w+_VISIBLE_DEVICES)$"
    r"|G?TEST_(SHARD_INDEX|SHARD_STATUS_FILE|TOTAL_SHARDS|PREMATURE_EXIT_FILE)$|XML_OUTPUT_FILE$"
)


def digest(lines: Iterable[str]) -> str:
    """Give a short stand-in for a set of lines, by which processes compare them."""
    return hashlib.sha256(ascii(sorted(lines)).encode()).hexdigest()


def _lasting(environ: Mapping[str, str], checkout: str) -> dict[str, str]:
    """Give the variables that a job's attempts share, even in checkouts at different paths."""
    lasting = ((name, value) for name, value in environ.items() if not _VARYING.match(name))
    return {name: f"{name}={value}".replace(f"{checkout}/", "./") for name, value in lasting}


def digest_of_variables(environ: Mapping[str, str], checkout: str) -> str:
    return digest(_lasting(environ, checkout).values())


def hints_of_variables(environ: Mapping[str, str], checkout: str) -> dict[str, str]:
    """Digest each to a byte: enough to name most that change, and too little to show a secret."""
    return {name: digest([line])[:2] for name, line in _lasting(environ, checkout).items()}


class Origin(Record):
    """A session's sources, selection and environment."""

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
    variable_hints: dict[str, str] = {}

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
        changed = {name for name, _ in self.variable_hints.items() ^ other.variable_hints.items()}
        named = f" ({some(sorted(changed), 5)})" if changed else ""
        differences = {
            "different Python packages": self.packages != other.packages,
            f"different environment variables{named}": self.variables != other.variables,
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
