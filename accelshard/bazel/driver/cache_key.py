"""Putting each test's need into its cache key, with flags that no choice of targets changes.

What a need is made from is in ACCELSHARD_RULES, for all tests alike, except for tags. Bazel's own
action cache knows tags, but a disk or remote cache does not. For those, the need is a salt.
"""

from __future__ import annotations

import hashlib
from pathlib import Path

from accelshard.bazel.driver import scrubbing
from accelshard.bazel.driver.events import Events
from accelshard.bazel.driver.fit import Fit, Fitter, Requirements
from accelshard.bazel.driver.plan import Plan
from accelshard.bazel.host import Host, architectures
from accelshard.devices import GIB
from accelshard.needs import UNSTATED
from accelshard.rules import RULES_VARIABLE, Rules, encode_rules

_SCRUBBING = "experimental_remote_scrubbing_config"


def rules_flag(host: Host) -> str:
    rules = host.rules_for_tests
    needs = [(rule.targets, sorted(vars(UNSTATED.over(rule.need)).items())) for rule in rules.needs]
    # What the devices are like, and not which they are. Drivers differ by a few MiB.
    devices = sorted((device.kind, round(device.memory_bytes / GIB)) for device in host.devices)
    sources = repr((needs, host.choices.preset, host.capability, host.runs_count, devices))
    shared = Rules(
        path=rules.path,
        default=rules.default,
        exclusions=rules.exclusions,
        archs=architectures(host.devices),
        all=host.width,
        plan=hashlib.sha256(sources.encode()).hexdigest()[:32],
    )
    return f"--test_env={RULES_VARIABLE}={encode_rules(shared)}"


def salt_flags(host: Host, plan: Plan, request: Events, folder: Path) -> list[str]:
    """Give flags that salt a disk or remote cache's keys with each test's need.

    Bazel never sends a salted action to a remote worker, which suits a plan for this host.
    """
    if not any(map(request.value, ("disk_cache", "remote_cache", "remote_executor"))):
        return []
    untagged = Fitter(host).fit(Requirements())
    ordinary = untagged.rules if isinstance(untagged, Fit) else ""
    labels: dict[str, list[str]] = {}
    for step in plan.steps:
        if step.fit.rules != ordinary:
            labels.setdefault(step.fit.rules, []).append(step.target.label)
    salts = {".*": "accelshard"} | {scrubbing.any_of(its): salt for salt, its in labels.items()}
    users = request.value(_SCRUBBING)
    text = (request.workspace / users).read_text(encoding="latin-1") if users else ""
    (file := folder / "salts").write_text(scrubbing.with_salts(text, salts), encoding="latin-1")
    return [f"--{_SCRUBBING}={file}"]
