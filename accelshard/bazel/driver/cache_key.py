"""Putting each test's need into its cache key, with flags that no choice of targets changes.

What a need is made from is in ACCELSHARD_RULES, for all tests alike, except for tags. Bazel's own
action cache knows tags, but a disk or remote cache does not. For those, the need is a salt.
"""

from __future__ import annotations

import hashlib
import json
import re
from pathlib import Path

from accelshard.bazel.driver.events import Events
from accelshard.bazel.driver.fit import Fit, Fitter
from accelshard.bazel.driver.plan import Plan
from accelshard.bazel.host import Host, architectures
from accelshard.needs import UNSTATED
from accelshard.rules import RULES_VARIABLE, Rules, encode_rules

_SCRUBBING = "experimental_remote_scrubbing_config"


def rules_flag(host: Host) -> str:
    rules = host.rules_for_tests
    needs = [(rule.targets, sorted(vars(UNSTATED.over(rule.need)).items())) for rule in rules.needs]
    sources = repr((needs, host.choices.preset, host.capability))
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
    untagged = Fitter(host).fit((), UNSTATED)
    ordinary = untagged.rules if isinstance(untagged, Fit) else ""
    labels: dict[str, list[str]] = {}
    for step in plan.steps:
        if step.fit.rules != ordinary:
            labels.setdefault(step.fit.rules, []).append(step.target.label)
    users = request.value(_SCRUBBING)
    # The last rule that matches wins.
    rules = [
        _rule(".*", "accelshard"),
        (request.workspace / users).read_text() if users else "",
        *(_rule(_any_of(named), salt) for salt, named in labels.items()),
    ]
    (file := folder / "salts").write_text("\n".join(rules))
    return [f"--{_SCRUBBING}={file}"]


def _rule(label_regex: str, salt: str) -> str:
    matcher = f'matcher {{ mnemonic: "TestRunner" label: {json.dumps(label_regex)} }}'
    return f"rules {{ {matcher} transform {{ salt: {json.dumps(salt)} }} }}"


def _any_of(labels: list[str]) -> str:
    """Give a Java regex for any of the labels, in Latin-1 too, as some Bazels hold UTF-8 so."""
    bare = [label.lstrip("@") for label in labels]
    spellings = dict.fromkeys([*bare, *(label.encode().decode("latin-1") for label in bare)])
    escaped = (re.sub(r"[^A-Za-z0-9/:_]", _code_point, spelling) for spelling in spellings)
    return f"@*(?:{'|'.join(escaped)})"


def _code_point(character: re.Match[str]) -> str:
    return f"\\x{{{ord(character[0]):x}}}"
