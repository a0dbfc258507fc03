"""The flags that wrap each test of a planned run. They are in the cache key, so none may depend on
the plan, on which of the host's devices the run has, or on a lease around it."""

from __future__ import annotations

from collections.abc import Iterator

from accelshard.bazel import flags
from accelshard.bazel.driver import cache_key, clock
from accelshard.bazel.driver.events import Events
from accelshard.bazel.host import Host
from accelshard.results.journal import Problem
from accelshard.rules import RULES_VARIABLE
from accelshard.wrapper.plan_file import IN_PLAN
from accelshard.wrapper.settings import variable_for

_COUNT = variable_for("gpus")


def wrapping_flags(host: Host, request: Events, on_bazels_clock: bool) -> list[str]:
    users = request.test_env()
    left_to_plan = [name for name in flags.inherited_variables() if users.get(name, "") is None]
    # As a variable, the run's count would beat each test's tags. The plan has weighed the two.
    withheld = [_COUNT] if host.runs_count else []
    withheld.append(flags.CONFIG_VARIABLE)  # nor does the plan need a config to check its tags
    return [
        *(f for f in flags.setting_flags(host) if f.split("=")[1] not in (*users, *withheld)),
        *(f"--test_env={name}={IN_PLAN}" for name in left_to_plan),
        *(f"--test_env={name}=" for name in withheld if name in users),
        *flags.sandbox_flags(host),
        cache_key.rules_flag(host),
        *([] if on_bazels_clock else [clock.padded_timeout_flag(request)]),
        flags.with_own_wrapper(host, request.value("run_under")),
    ]


def is_outermost(host: Host, wrapping: list[str]) -> bool:
    """Say whether our wrapper has the last word on a test. A user's label runs around it."""
    return flags.split_words(wrapping[-1].partition("=")[2])[0] == flags.wrapper_of(host)


def overridden(wrapping: list[str], events: Events) -> Iterator[Problem]:
    """Report flags of ours that a launcher's later ones replaced: unwrapped tests have no lease."""
    for prefix in ("--run_under=", f"--test_env={RULES_VARIABLE}="):
        ours, last = (
            [word for word in words if word.startswith(prefix)][-1:]
            for words in (wrapping, events.options)
        )
        if ours != last:
            text = f"the launcher replaced {prefix[:-1]}, so the tests ran without the plan"
            yield Problem(text=text)
