"""The user's own limits on tests at once, in each of Bazel's spellings. Bazel enforces them."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from itertools import pairwise

from accelshard.bazel.driver.events import Events
from accelshard.bazel.resources import JOBS_CONFIG, TEST_CHARGES
from accelshard.devices import MIB, sysfs

# What Bazel charges a test by default, by its size, and the older flag for the host's amount.
_RESOURCES = {
    "cpu": ("1", "local_cpu_resources"),
    "memory": ("20,100,300,800", "local_ram_resources"),
}


@dataclass(frozen=True)
class Limits:
    jobs: int | None = None  # --jobs; None: not given
    test_jobs: int = 0  # --local_test_jobs; 0: no limit
    charges: tuple[str, ...] = ()  # what a test takes of each resource that the user has rationed

    @staticmethod
    def of(request: Events, cores: int) -> Limits:
        jobs = None
        # A generated bazelrc's default is for its configs.
        for before, word in pairwise(["", *request.options]):
            if word.startswith("--jobs=") and not before.endswith(JOBS_CONFIG):
                jobs = _number(word.removeprefix("--jobs="), cores, auto=cores) or cores
        test_jobs = _number(request.value("local_test_jobs"), cores, auto=0)
        return Limits(jobs, test_jobs, _charges(request))

    def lower(self, tests_at_once: int) -> int:
        return min(filter(None, [tests_at_once, self.jobs, self.test_jobs]))

    def flags(self, threads: int, cores: int) -> list[str]:
        """Give flags that lift what Bazel limits by default, and restore the user's charges."""
        jobs = [] if self.jobs else [f"--jobs={max(self.lower(threads), cores)}"]
        return [*(f"--default_test_resources={charge}" for charge in self.charges), *jobs]


NO_LIMITS = Limits()


def _number(text: str, cores: int, auto: int) -> int:
    """Work out a number or a formula such as HOST_CPUS*.5, which Bazel has found valid."""
    keyword, operator, operand = [*re.split("([-*])", text, maxsplit=1), "", ""][:3]
    keywords = {"auto": auto, "HOST_CPUS": cores, "HOST_RAM": sysfs.host_memory_bytes() / MIB}
    try:
        if keyword not in keywords:
            return int(text)
        amount = keywords[keyword]
        if operator:
            amount = amount * float(operand) if operator == "*" else amount - float(operand)
    except ValueError:
        return 0
    return max(math.floor(amount + 0.5), 0)


def _charges(request: Events) -> tuple[str, ...]:
    entries = request.values("default_test_resources")
    ours = list(TEST_CHARGES)  # which a generated config has too
    users: dict[str, str] = {}
    while entries:
        if entries[: len(ours)] == ours:
            del entries[: len(ours)]
        else:
            name, _, amounts = entries.pop(0).partition("=")
            users[name] = amounts
    amounts_given = request.values("local_resources") + request.values("local_extra_resources")
    rationed = {entry.partition("=")[0] for entry in amounts_given}.union(users)
    return tuple(
        f"{name}={users.get(name, default)}"
        for name, (default, older_flag) in _RESOURCES.items()
        if name in rationed or request.value(older_flag)
    )
