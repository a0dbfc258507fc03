"""What the driver says before Bazel runs any test."""

from __future__ import annotations

from accelshard.base.errors import counted, say, some
from accelshard.bazel.driver.plan import Plan
from accelshard.devices import Device
from accelshard.needs.tags import meaning_of


def announce(plan: Plan, devices: list[Device], bazels_jobs: int | None) -> None:
    for device in devices:
        if device.faulty:
            say(f"warning: {device.title} is faulty, and no test will get it: {device.reason}")
    for why, labels in plan.left_out.items():
        say(f"left out {some(labels)}: {why.reason}")
    if plan.not_built:
        say(f"not building {some(plan.not_built)}: filtered, excluded or for other hardware")
    if plan.steps:
        at_once = min(plan.jobs, plan.in_view)
        say(f"running {counted(len(plan.steps), 'test')}, at most {at_once} at a time")
        if bazels_jobs and bazels_jobs < min(at_once, len(plan.steps)):
            say(f"your --jobs lowers that to {bazels_jobs}")


def warn_of_filter(tag_filters: str) -> None:
    """Warn of hardware tags in the filter, often a two-phase job's: Bazel obeys them in silence."""
    entries = [entry.strip() for entry in tag_filters.split(",")]
    if of_hardware := [entry for entry in entries if meaning_of(entry.removeprefix("-"))]:
        say(
            f"warning: --test_tag_filters has {of_hardware[0]}, and the tests that it drops are "
            "neither run nor counted; accelshard needs no filter for the hardware"
        )
