"""The one way through: request, lease, launch, record."""

from __future__ import annotations

import os

from accelshard.devices import sysfs
from accelshard.devices.device import Device
from accelshard.errors import say
from accelshard.pool.pool import Lease, Pool
from accelshard.pool.request import WHOLE, Request
from accelshard.rules.rules import RULES_VARIABLE, Rules, rules_for_test, under_bazel
from accelshard.run import launch, settings
from accelshard.run.environment import Grant, lease_variables, plugin_variables
from accelshard.run.supervise import supervise
from accelshard.statedir import state_path


def run_test(command: list[str], options: dict[str, str], environ: dict[str, str]) -> int:
    """Gives the test's exit status, negative for a signal."""
    rules = rules_for_test(environ)
    environ = rules.context.masks | environ
    request = settings.resolve(options, environ, rules)
    program = launch.find_program(command[0], environ)
    by_value = {RULES_VARIABLE: rules.encode()} if rules.path and rules.exclusions else {}
    lease = take_lease(request, label_for(command, environ), environ)
    environ = environ | lease_variables(request, lease, environ)
    offered = _offer_exclusions(rules, lease, command, environ)
    environ |= by_value | offered | plugin_variables(command, environ, bool(offered))
    status, leaks = supervise(program, command, environ, lease)
    if lease:
        lease.release(status, leaks)
    return status


def open_pool(request: Request, environ: dict[str, str]) -> Pool:
    parent = Grant.inherited(environ)
    return Pool(request, environ, parent.root if parent else "")


def runs_on_cpu(request: Request, devices: list[Device]) -> bool:
    return not (request.mandatory or any(device.usable or device.faulty for device in devices))


def take_lease(request: Request, label: str, environ: dict[str, str]) -> Lease | None:
    """Wait for the request's lease and announce it. None for a test that runs on the CPU."""
    if request.gpus == 0:
        return None
    pool = open_pool(request, environ)
    if under_bazel(environ) and _sandbox_hides(state_path(environ), environ):
        say(
            f"warning: Bazel's sandbox makes {state_path(environ)} private to each test, so tests "
            "cannot see each other's leases; keep ACCELSHARD_STATE_DIR under a shared /dev/shm"
        )
    devices = pool.devices()
    if runs_on_cpu(request, devices):
        why = f"{devices[0].title} is left out: {devices[0].reason}" if devices else "none found"
        say(f"no accelerator ({why}); running on the CPU")
        return None
    lease = pool.lease(label, devices)
    say(_announcement(request, lease))
    return lease


def label_for(command: list[str], environ: dict[str, str]) -> str:
    """What other users see of this test. Arguments from the first option on may hold secrets."""
    words = [os.path.basename(command[0])]
    for word in command[1:]:
        if (word.startswith("-") and word != "-m") or "=" in word:
            break
        words.append(word)
    label = (environ.get("TEST_TARGET") or " ".join(words))[:200]
    if total := environ.get("TEST_TOTAL_SHARDS"):
        label += f" (shard {environ.get('TEST_SHARD_INDEX', '')[:9]}/{total[:9]})"
    return label


def _announcement(request: Request, lease: Lease) -> str:
    first = lease.devices[0]
    share = request.share(first)
    portion = "all" if share == WHOLE else f"1/{WHOLE // share}"
    if request.states_memory and share < WHOLE:
        portion = f"{100 * share / WHOLE:.3g}%"
    notes = [*dict.fromkeys(device.name for device in lease.devices)]
    notes += ["simulated"] * first.simulated
    text = f"{', '.join(device.title for device in lease.devices)} ({', '.join(notes)})"
    if lease.claim.entry.parent:
        return f"using {text} inside the parent's lease"
    return f"leased {portion} of {text}" + (
        f" after {lease.waited:.1f} s" if lease.waited >= 0.1 else ""
    )


def _sandbox_hides(path: str, environ: dict[str, str]) -> bool:
    sandbox = sysfs.read("/proc/1/cmdline").split("\0")
    private = ["/tmp", environ.get("TEST_TMPDIR", "/tmp")]
    if sandbox[0].endswith("linux-sandbox"):  # its -e is --sandbox_tmpfs_path
        private += [sandbox[n + 1] for n, word in enumerate(sandbox[:-1]) if word == "-e"]
    return any(
        # A deeper mount, from --sandbox_add_mount_pair, is the host's again.
        f"{path}/".startswith(f"{directory}/") and len(sysfs.mount_of(path)[0]) <= len(directory)
        for directory in private
    )


def _offer_exclusions(
    rules: Rules, lease: Lease | None, command: list[str], environ: dict[str, str]
) -> dict[str, str]:
    # Frameworks deal cases out after filtering, so shards with different filters would lose some.
    is_sharded = environ.get("TEST_TOTAL_SHARDS", "1") != "1"
    devices = [] if not lease else lease.candidates if is_sharded else lease.devices
    matching = rules.exclusions_for(environ.get("TEST_TARGET", ""), devices)
    if not (exclusions := [exclusion for exclusion in matching if exclusion.cases]):
        return {}
    from accelshard.rules import frameworks

    for line in frameworks.describe_offer(exclusions, command):
        say(line)
    return frameworks.exclusion_variables(exclusions, environ)
