"""Who times a planned test: its wrapper, from the lease on, or under mixed_gpu Bazel itself."""

from __future__ import annotations

from collections.abc import Iterator

from accelshard.base.errors import some
from accelshard.bazel import resources
from accelshard.bazel.driver.events import Events
from accelshard.bazel.driver.limits import Limits
from accelshard.bazel.driver.plan import Plan, Step
from accelshard.pool.placement import Ticket

_TIMEOUTS = {"short": 60, "moderate": 300, "long": 900, "eternal": 3600}
_TIME_TO_WAIT = 1_000_000  # added to Bazel's own timeout, which runs while a test waits


def timeouts(request: Events) -> dict[str, int]:
    """Give each category's timeout. --test_timeout has one for all, or four; -1 is the default."""
    given = [int(word) for word in request.value("test_timeout").split(",") if word.strip()]
    stated = given if len(given) == len(_TIMEOUTS) else (given or [0]) * len(_TIMEOUTS)
    return {
        category: seconds if seconds > 0 else default
        for (category, default), seconds in zip(_TIMEOUTS.items(), stated, strict=False)
    }


def padded_timeout_flag(request: Events) -> str:
    """Pad --test_timeout, which runs during waits. Adding keeps the true value in the cache key."""
    padded = (min(seconds + _TIME_TO_WAIT, 2**31 - 1) for seconds in timeouts(request).values())
    return f"--test_timeout={','.join(map(str, padded))}"


def remarks(plan: Plan, request: Events, limits: Limits) -> Iterator[str]:
    """Say where the times that Bazel reports will not be the tests' own."""
    if not plan.on_bazels_clock:
        if request.value("bes_backend") and plan.steps:
            yield (
                "the build event service will count each wait for a device as the test's time, and "
                "show a timeout as FAILED; for Bazel's own times, add --config=mixed_gpu"
            )
    elif limits.test_jobs:
        yield (
            "warning: --local_test_jobs makes Bazel ignore resources, so tests may wait on its "
            "clock; set `jobs` in accelshard.toml instead"
        )
    elif unweighted := [step.target.label for step in plan.steps if _may_wait(step, plan)]:
        yield (
            f"warning: tests may wait on Bazel's clock, for want of a resource tag on "
            f"{some(unweighted)}; state those needs with accelerator_attrs, or add the tag "
            f"{resources.HOST_TAG}"
        )


def _may_wait(step: Step, plan: Plan) -> bool:
    """Say whether a test takes more room than Bazel keeps for it, or room on certain devices."""
    ticket, ordinary, tags = step.ticket, plan.ordinary or Ticket(), step.target.tags
    if not ticket or resources.HOST_TAG in tags or resources.devices_tag(ticket.count) in tags:
        return False
    fits_a_slot = all(0 < ticket.acceptable.get(d, 0) <= s for d, s in ordinary.acceptable.items())
    return not (fits_a_slot and (ticket.count <= ordinary.count or resources.SLOTS_TAG in tags))
