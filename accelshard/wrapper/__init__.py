"""Runs one test under a lease: its settings, its environment and its supervision."""

from __future__ import annotations

from accelshard.base.values import for_shard

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from accelshard.wrapper.settings import Settings


def run_test(
    command: list[str],
    settings: Settings,
    environ: dict[str, str],
    admit: Callable[[], None] = lambda: None,
) -> int:
    """Give the test's exit status, negative for a signal. The test inherits `environ`."""
    if settings.total_shards:
        command = [for_shard(word, settings.shard_index) for word in command]
        # Parameters that come from a set must be in one order in all shards, on any host.
        environ = environ | {"PYTHONHASHSEED": environ.get("PYTHONHASHSEED") or "0"}
    if settings.rules.plan:
        from accelshard.wrapper.planned import run_planned

        return run_planned(command, settings, environ, admit)
    from accelshard.wrapper.attempt import Attempt

    return Attempt(command, settings, environ).run(admit).status
