"""The one way through: need, lease, launch, record."""

from __future__ import annotations

import os

from accelshard.base.errors import say
from accelshard.base.values import for_shard
from accelshard.needs.need import Need
from accelshard.pool.held import HeldLease
from accelshard.pool.pool import NO_HINT
from accelshard.results import history
from accelshard.results.outcome import Outcome
from accelshard.rules.rules import RULES_VARIABLE, encode_rules
from accelshard.wrapper import launch, plugin_offer
from accelshard.wrapper.environment import lease_variables
from accelshard.wrapper.leasing import take_lease
from accelshard.wrapper.settings import Settings
from accelshard.wrapper.supervise import Supervisor

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from accelshard.wrapper.planned import PlannedTest


def run_test(
    command: list[str],
    settings: Settings,
    environ: dict[str, str],
    admit: Callable[[], None] = lambda: None,
) -> int:
    """Gives the test's exit status, negative for a signal. The test inherits `environ`.

    `admit` is called after the wait, and may raise Error to keep the test from starting.
    """
    if settings.total_shards:
        command = [for_shard(word, settings.shard_index) for word in command]
        # Parameters that come from a set must be in one order in all shards, on any host.
        environ = environ | {"PYTHONHASHSEED": environ.get("PYTHONHASHSEED") or "0"}
    planned = None
    if settings.rules.plan:
        from accelshard.wrapper.planned import PlannedTest

        planned = PlannedTest(settings)
        settings, environ = planned.settings, environ | planned.variables
    program = launch.find_program(command[0], environ)
    if settings.rules.path and settings.rules.exclusions:  # here, so that a refusal does not wait
        environ = environ | {RULES_VARIABLE: encode_rules(settings.rules)}
    status = _attempt(program, command, settings, environ, admit, planned)
    if planned and planned.must_retry:
        environ |= planned.prepare_retry(environ)
        status = _attempt(program, command, settings, environ, admit, planned)
    return status


def _attempt(
    program: str,
    command: list[str],
    settings: Settings,
    environ: dict[str, str],
    admit: Callable[[], None],
    planned: PlannedTest | None,
) -> int:
    need = settings.need()
    lease = take_lease(command, settings, planned.line_up if planned else lambda: NO_HINT)
    admit()
    environ, receipt = _environment(need, lease, command, settings, environ)
    command = plugin_offer.with_plugin(command, environ)
    shard = watch = None
    if settings.owns_shard:
        from accelshard.wrapper.bazel_shard import BazelShard

        shard = BazelShard(settings)
        environ |= shard.variables
    if lease and settings.measures(need):
        from accelshard.wrapper.memory_watch import MemoryWatch

        watch = MemoryWatch(lease, need, settings, environ)
    # Bazel 7 names this file but never looks for it. One that is there already is an outer test's.
    flag = settings.premature_exit_file
    is_watched = flag and not os.path.exists(flag)
    limit = planned.start() if planned else None
    supervisor = Supervisor()
    if not supervisor.fork():
        launch.become(program, command, environ, lease.own.fd if lease else None)
    status, leaks = supervisor.wait(lease, limit)
    out_of_memory = planned.ran_out_of_memory(status) if planned else None
    if receipt:
        plugin_offer.check_receipt(receipt)
    has_lost_cases = shard and shard.finish(status)
    has_left_flag = is_watched and os.path.exists(flag)
    if status == 0 and (has_lost_cases or has_left_flag):
        say("the test exited with 0 before its cases had run; look for a call to exit in the last")
        status = 1
    is_retry = bool(planned and planned.is_retry)
    verdict = watch.finish(status, out_of_memory, is_retry) if watch else None
    status = verdict.status if verdict else status
    if lease:
        outcome = Outcome.of_exit(status, leaks)
        history.release(
            lease, outcome.replace(peak=verdict.peak if verdict else 0, is_measured=True)
        )
    if planned:
        planned.finish(lease, status, verdict, was_cancelled=supervisor.close())
    return status


def _environment(
    need: Need,
    lease: HeldLease | None,
    command: list[str],
    settings: Settings,
    environ: dict[str, str],
) -> tuple[dict[str, str], str]:
    """With the file that pytest's plugin should remove, or ""."""
    environ = settings.rules.masks | environ
    environ |= lease_variables(need, lease, settings, environ)
    offered = _offer_exclusions(settings, lease, command, environ)
    environ |= offered or {}
    environ |= plugin_offer.plugin_variables(command, environ, excluding=offered is not None)
    if receipt := plugin_offer.ask_for_receipt(command, environ, excluding=offered is not None):
        environ[plugin_offer.RECEIPT_VARIABLE] = receipt
    return environ, receipt


def _offer_exclusions(
    settings: Settings, lease: HeldLease | None, command: list[str], environ: dict[str, str]
) -> dict[str, str] | None:
    """None if no case is excluded."""
    # Frameworks deal cases out after filtering, so shards with different filters would lose some.
    is_sharded = settings.total_shards not in ("", "1")
    devices = []
    if lease:
        devices = lease.candidates if is_sharded else lease.devices
    matching = settings.rules.exclusions_for(settings.target, devices)
    if not (exclusions := [exclusion for exclusion in matching if exclusion.cases]):
        return None
    from accelshard.rules import frameworks

    for line in frameworks.describe_offer(exclusions, command):
        say(line)
    return frameworks.exclusion_variables(exclusions, environ)
