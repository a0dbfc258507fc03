"""The resources by which Bazel holds tests back, before their clocks start.

A --local_test_jobs number would be simpler, but it makes Bazel ignore every `resources:` tag.

Bazel knows only sums, and room that adds up may be on the wrong devices. So the weights admit only
what fits wherever the *ordinary* tests, which take one slot, have landed. Tags must suit any host:

- accelshard_host: the host has 1, which a test takes if it needs much of every device.
- accelshard_devices: a test takes 1,000,000 and its number of devices, and an ordinary one takes 1.
  The host has 1,000,000 and its own number. So one such test runs at a time, beside no more
  ordinary ones than it leaves devices.
- accelshard_slot_on_each: the host has the slots that are always spare on every device.

configs/tags.bzl writes the tags.
"""

from __future__ import annotations

from accelshard.bazel.host import Host
from accelshard.devices import GIB
from accelshard.needs import WHOLE, divide_up
from accelshard.pool.placement import Ticket

JOBS_CONFIG = "accelshard_jobs"
_TESTS = "accelshard_tests"
TEST_CHARGES = (f"{_TESTS}=1", "cpu=0", "memory=0")  # what each test takes
_HOST, _DEVICES, _SLOTS = "accelshard_host", "accelshard_devices", "accelshard_slot_on_each"
_BASE, _PLENTY = 10**6, 10**9
HOST_TAG, SLOTS_TAG = f"resources:{_HOST}:1", f"resources:{_SLOTS}:1"
# A test that Bazel holds back keeps one of its --jobs, which the other tests then lack.
SPARE_JOBS = 100


def devices_tag(count: int) -> str:
    return f"resources:{_DEVICES}:{_BASE + count}"


def job_flags(tests_at_once: int) -> list[str]:
    return [
        f"--local_resources={_TESTS}={tests_at_once}",
        *(f"--default_test_resources={amount}" for amount in TEST_CHARGES),
    ]


def unlimited_flags() -> list[str]:
    """Declare the tags' resources, as Bazel demands, so that they hold nothing back."""
    return [f"--local_resources={name}={_PLENTY}" for name in (_HOST, _DEVICES, _SLOTS)]


def weight_flags(host: Host, ordinary: Ticket | None, tests_at_once: int) -> list[str]:
    """Let Bazel start only a test that has room. `ordinary` is for one that states no need."""
    part = f"{10**9 // tests_at_once / 10**9:.9f}"  # rounded down, so that all of them fit
    count, slots = len(host.devices), _slots_if_alike(host, ordinary)
    # Each ordinary test goes to the least loaded device, so none has more than its part of them.
    spare = max(slots - divide_up(tests_at_once, count), 0) if slots else 0
    spare = min(spare, host.preset.multi_gpu_jobs or spare)
    amounts_and_defaults = {
        _HOST: (1, part),
        _DEVICES: (_BASE + count, 1 if slots else count + 1),
        _SLOTS: (spare, 0) if spare else (1, part),
    }
    return [
        flag
        for name, (amount, default) in amounts_and_defaults.items()
        for flag in (
            f"--local_resources={name}={amount}",
            f"--default_test_resources={name}={default}",
        )
    ]


def _slots_if_alike(host: Host, ordinary: Ticket | None) -> int:
    """Give each device's slots, if any device will do for any test. If not, give 0."""
    if not ordinary or ordinary.count != 1:
        return 0
    kinds = {
        (d.kind, round(d.memory_bytes / GIB), d.position, d.slice_of, ordinary.acceptable.get(d.id))
        for d in host.devices
    }
    return WHOLE // max(ordinary.acceptable.values()) if len(kinds) == 1 else 0
