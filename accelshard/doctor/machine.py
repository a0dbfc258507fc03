"""Checks of the configuration, the state directory and the devices."""

from __future__ import annotations

import difflib
import fcntl
import os
import time
from collections import Counter
from collections.abc import Iterable, Iterator

import psutil

from accelshard.base import processes
from accelshard.base.errors import counted
from accelshard.base.statedir import StateDir, lock
from accelshard.devices import Device, DriverError
from accelshard.devices.masks import describe_masks, mask_variables
from accelshard.doctor import memory
from accelshard.doctor.finding import Finding
from accelshard.needs import Need
from accelshard.pool import Pool, PoolSettings, check_min_devices
from accelshard.pool.ledger import NESTED, Entry, Ledger
from accelshard.pool.placement import ticket_for
from accelshard.rules import encode_rules
from accelshard.wrapper.settings import SETTING_VARIABLES, Settings

_OTHER_VARIABLES = (
    "BAZEL CONFIG ESTIMATES LEASE MAX_GPUS MEASURE PYTEST REQUIRE_ALL RESULTS RULES SLOT"
)
_LOW_SPACE = 16 << 20


def check_variables(names: Iterable[str]) -> Iterator[Finding]:
    known = [*SETTING_VARIABLES, *(f"ACCELSHARD_{name}" for name in _OTHER_VARIABLES.split())]
    for name in names:
        if name.upper().startswith("ACCELSHARD_") and name not in known:
            [nearest] = difflib.get_close_matches(name.upper(), known, 1, 0)
            yield Finding(
                "warning", "configuration", f"{name} is not read", f"did you mean {nearest}?"
            )


def check_configuration(settings: Settings) -> Iterator[Finding]:
    rules = settings.rules
    encode_rules(rules)
    needs = len(rules.needs) + len(rules.case_needs)
    contents = f"{counted(needs, 'need')}, {counted(len(rules.exclusions), 'exclusion')}"
    yield Finding("ok", "configuration", f"{rules.path}: {contents}" if rules.path else "defaults")


def check_state_directory(pool: PoolSettings) -> Iterator[Finding]:
    state = StateDir(pool.state_dir)
    try:
        lock(state.fd, 0)
        fcntl.flock(state.fd, fcntl.LOCK_UN)
        # It is inside no lease, so it blocks nobody.
        Ledger(state).publish(NESTED, Entry(), time.time_ns()).close()
    except OSError as error:
        raise state.unusable(error) from None
    problems = dict(_state_problems(state, pool.sysroot))
    yield from (Finding("warning", "state directory", *problem) for problem in problems.items())
    if not problems:
        yield Finding("ok", "state directory", f"{state.path} can be locked, and is shared")


def _state_problems(state: StateDir, sysroot: str) -> Iterator[tuple[str, str]]:
    path = state.path
    if _is_private_to_container(path, sysroot):
        yield (
            f"{path} is private to this container, so tests outside it will not see its leases",
            f"start the container with `-v {path}:{path}`, or with --ipc=host",
        )
    if f"{path}/".startswith("/tmp/"):
        yield (
            f"Bazel's sandbox gives each test its own {path}",
            "unset ACCELSHARD_STATE_DIR, or use `accelshard bazelrc`, whose configs mount it",
        )
    if os.fstat(state.fd).st_mode & 0o777 != 0o777:
        yield f"other users cannot take leases in {path}", f"chmod 777 {path}"
    space = psutil.disk_usage(path)
    if space.total and space.free < _LOW_SPACE:
        yield f"the file system of {path} is nearly full", "free some space, or raise --shm-size"


def _is_private_to_container(path: str, root: str) -> bool:
    """Say whether `path` is in a container's own /dev/shm or on its overlay root."""
    _, subtree, kind, source = processes.mount_of(path)
    in_container = any(os.path.exists(f"{root}/{f}") for f in (".dockerenv", "run/.containerenv"))
    is_own_shm = source == "shm" and subtree == "/"
    return is_own_shm or (in_container and kind == "overlay")


def check_devices(settings: Settings) -> Iterator[Finding]:
    need = settings.need()
    try:
        devices = Pool(settings.pool).devices(fresh=True)
    except DriverError as error:
        if not settings.pool.does_without_driver:
            raise
        text = f"{error.cause}; with ACCELSHARD_GPUS=0, only tests that ask for a device fail"
        yield Finding("warning", "devices", text, error.fix)
        return
    usable = [device for device in devices if device.usable]
    for (name, simulated), count in Counter((d.name, d.simulated) for d in usable).items():
        note = " (simulated)" if simulated else ""
        yield Finding("ok", "devices", f"{count} x {name}{note}")
    for device in devices:
        for problem, fix in _device_problems(device, need):
            yield Finding("warning", "devices", f"{device.title} {problem}", fix)
    yield from memory.check(usable, settings)
    masks = describe_masks(tuple(mask_variables()), settings.pool.masks)
    hidden = [device for device in devices if device.masked]
    if hidden and usable:
        yield Finding("ok", "masks", f"{masks} leaves {len(usable)} and hides {len(hidden)}")
    elif hidden:
        fix = "if that is not meant, unset it, or list indices from `accelshard devices`"
        yield Finding("warning", "masks", f"{masks} hides every device", fix)
    check_min_devices(settings.pool, devices)
    if not need.runs_on_cpu(devices):
        ticket_for(need, devices)
    elif not usable:
        yield Finding("ok", "devices", "no accelerator in use; tests run on the CPU")


def _device_problems(device: Device, need: Need) -> Iterator[tuple[str, str]]:
    if device.faulty or device.unlisted:
        rejoins = "" if device.unlisted else "; it rejoins the pool by itself"
        yield f"is left out: {device.reason}", device.fix + rejoins
    if not device.usable:
        return
    if device.crowded:
        yield (
            "is mostly filled by a process outside the pool",
            "end it, or start it under `accelshard exec`",
        )
    if device.memory_error:
        one_slot = "" if need.slots_per_device or device.one_process else "has one slot, and "
        yield (
            f"{one_slot}serves no test that states bytes, since {device.trouble}",
            "see what the vendor's own tool says; meanwhile set `slots-per-device` in "
            "accelshard.toml, and state memory as a percentage",
        )
