"""The resources by which Bazel holds tests back, before their clocks start.

A --local_test_jobs number would be simpler, but it makes Bazel ignore every `resources:` tag.
"""

from __future__ import annotations

from accelshard.bazel.host import Host
from accelshard.needs import WHOLE, divide_up
from accelshard.pool.placement import Ticket

JOBS_CONFIG = "accelshard_jobs"
_TESTS = "accelshard_tests"
TEST_CHARGES = (f"{_TESTS}=1", "cpu=0", "memory=0")  # what each test takes
# The tags of accelerator_attrs take 1 of either: all the host, or a slot on each of its devices.
_HOST, _ROWS = "accelshard_host", "accelshard_slot_on_each"
HOST_TAG, ROW_TAG = f"resources:{_HOST}:1", f"resources:{_ROWS}:1"
_PLENTY = 1_000_000
# A test that Bazel holds back keeps one of its --jobs, which the other tests then lack.
SPARE_JOBS = 100


def job_flags(tests_at_once: int) -> list[str]:
    return [
        f"--local_resources={_TESTS}={tests_at_once}",
        *(f"--default_test_resources={amount}" for amount in TEST_CHARGES),
    ]


def unlimited_flags() -> list[str]:
    """Declare the tags' resources, as Bazel demands, so that they hold nothing back."""
    return [f"--local_resources={name}={_PLENTY}" for name in (_HOST, _ROWS)]


def weight_flags(host: Host, ordinary: Ticket | None, tests_at_once: int) -> list[str]:
    """Let Bazel start only a test that has room. `ordinary` is for one that states no need.

    Bazel knows only sums, and room that adds up may be on the wrong devices. So a larger test runs
    alone, unless it takes a slot on each device and the ordinary tests always leave one.
    """
    weight = f"{10**9 // tests_at_once / 10**9:.9f}"  # rounded down, so that all of them fit
    rows = _spare_rows(host, ordinary, tests_at_once)
    return [
        f"--local_resources={_HOST}=1",
        f"--default_test_resources={_HOST}={weight}",
        f"--local_resources={_ROWS}={rows or 1}",
        f"--default_test_resources={_ROWS}={0 if rows else weight}",
    ]


def _spare_rows(host: Host, ordinary: Ticket | None, tests_at_once: int) -> int:
    """Count the slots that stay free on every device, as each test goes to the least loaded."""
    shares = list(ordinary.acceptable.values()) if ordinary and ordinary.count == 1 else []
    if len(set(shares)) != 1:
        return 0
    spare = max(WHOLE // shares[0] - divide_up(tests_at_once, len(shares)), 0)
    return min(spare, host.preset.multi_gpu_jobs or spare)
