"""Takes a test's lease, and says on standard error what the test got."""

from __future__ import annotations

import os

from accelshard.base import processes
from accelshard.base.errors import Error, say
from accelshard.devices import Device, sysfs
from accelshard.needs import WHOLE, Need, percentage
from accelshard.pool import NO_HINT, GaveUpError, Hint, Pool
from accelshard.pool.held import HeldLease
from accelshard.results import history
from accelshard.wrapper.settings import MAX_LABEL, Settings

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable


class NoAcceleratorError(Error):
    """--require-all has refused a fallback to the CPU."""

    def __init__(self, devices: list[Device]) -> None:
        from accelshard.pool.fit import lack_of_accelerator

        super().__init__(
            f"{lack_of_accelerator(devices)}, and --require-all is set",
            "see `accelshard doctor`, or give --gpus 0 to a run that is meant for the CPU",
        )


def announce_cpu(devices: list[Device], settings: Settings) -> None:
    """Say that the test runs on the CPU, or raise Error under --require-all."""
    from accelshard.pool.fit import lack_of_accelerator

    if settings.require_all:
        raise NoAcceleratorError(devices)
    say(f"{lack_of_accelerator(devices)}; running on the CPU")


def take_lease(
    command: list[str], settings: Settings, await_turn: Callable[[], Hint] = lambda: NO_HINT
) -> HeldLease | None:
    """Wait for a lease and announce it. Give None for a test that runs on the CPU."""
    need = settings.need()
    if need.count == 0:
        if settings.pool.min_devices:
            Pool(settings.pool).devices_for_test()
        return None
    pool = Pool(settings.pool)
    state_dir = settings.pool.state_dir
    if settings.under_bazel and _sandbox_hides(state_dir, settings.test_tmpdir):
        say(
            f"warning: Bazel's sandbox makes {state_dir} private to each test, so tests "
            "cannot see each other's leases; keep ACCELSHARD_STATE_DIR under a shared /dev/shm"
        )
    devices = pool.devices_for_test()
    if need.runs_on_cpu(devices):
        announce_cpu(devices, settings)
        return None
    # Any argument may be a secret, so other users see only the program's name.
    label, private_label = label_for(command[:1], settings), label_for(command, settings)
    try:
        lease = pool.lease(need, label, devices, await_turn(), private_label)
    except GaveUpError as error:
        history.record_wait(error)
        raise
    say(_announcement(need, lease))
    return lease


def label_for(command: list[str], settings: Settings) -> str:
    """Name a test by its --label, its target, or its command up to the first option."""
    words = [os.path.basename(command[0])]
    for word in command[1:]:
        if (word.startswith("-") and word != "-m") or "=" in word:
            break
        words.append(word)
    label = (settings.label or settings.target or " ".join(words))[:MAX_LABEL]
    if settings.total_shards:
        label += f" (shard {settings.shard_index[:9]}/{settings.total_shards[:9]})"
    return label


def _announcement(need: Need, lease: HeldLease) -> str:
    first = lease.devices[0]
    share = lease.own.entry.shares[first.id]
    is_raised = share > need.share(first)
    portion = "all" if share == WHOLE else f"1/{WHOLE // share}"
    if (need.states_memory or is_raised) and share < WHOLE:
        portion = percentage(share)
    notes = [*dict.fromkeys(device.name for device in lease.devices)]
    if first.simulated:
        notes.append("simulated")
    text = f"{', '.join(device.title for device in lease.devices)} ({', '.join(notes)})"
    after = f" after {lease.waited:.1f} s" if lease.waited >= 0.1 else ""
    if lease.is_nested:
        return f"using {text} inside the parent's lease{after}"
    return f"leased {portion} of {text}{after}"


def _sandbox_hides(path: str, test_tmpdir: str) -> bool:
    sandbox = sysfs.read("/proc/1/cmdline").split("\0")
    private = ["/tmp", test_tmpdir or "/tmp"]
    if sandbox[0].endswith("linux-sandbox"):  # its -e is --sandbox_tmpfs_path
        private += [sandbox[n + 1] for n, word in enumerate(sandbox[:-1]) if word == "-e"]
    return any(
        # A deeper mount, from --sandbox_add_mount_pair, is the host's again.
        f"{path}/".startswith(f"{directory}/")
        and len(processes.mount_of(path)[0]) <= len(directory)
        for directory in private
    )
