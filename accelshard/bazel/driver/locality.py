"""Flags that keep planned tests on this host, and let their sandbox reach the pool and the plan."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from accelshard.base.errors import Error, some
from accelshard.bazel import flags
from accelshard.bazel.driver.events import Events
from accelshard.bazel.driver.plan import Plan
from accelshard.bazel.host import Host
from accelshard.pool.fit import HARDWARE
from accelshard.wrapper import plan_file

_UNSANDBOXED = {"local", "standalone", "processwrapper-sandbox"}


def _test_strategies(request: Events) -> str:
    by_mnemonic = dict(entry.partition("=")[::2] for entry in request.values("strategy"))
    general = by_mnemonic.get("") or request.value("spawn_strategy")
    return by_mnemonic.get("TestRunner") or general


def _with_fallback(strategies: str) -> str:
    listed = strategies.split(",")
    if "remote" not in listed or "local" in listed:
        return strategies
    return ",".join(dict.fromkeys([*listed, "sandboxed", "local"]))


def strategy_flags(request: Events) -> list[str]:
    """Give tests a local strategy where the user's flags leave some of them to the remote one."""
    users = _test_strategies(request)
    added = [f"--strategy=TestRunner={ours}"] if (ours := _with_fallback(users)) != users else []
    # The last expression that matches wins, so all are repeated if one has to be.
    by_regexp = [entry.rpartition("=")[::2] for entry in request.values("strategy_regexp")]
    mended = [(regexp, _with_fallback(listed)) for regexp, listed in by_regexp]
    return added + [f"--strategy_regexp={'='.join(each)}" for each in mended if mended != by_regexp]


def refuse_remote_suite(host: Host, request: Events, plan: Plan) -> None:
    """Refuse to leave out, for want of any GPU, tests that plain Bazel would send to a worker."""
    lacking = [
        test for why, tests in plan.left_out.items() if why.cause == HARDWARE for test in tests
    ]
    if lacking and not host.devices and request.value("remote_executor"):
        raise Error(
            f"this command runs tests on this host, which has no GPU for {some(lacking, 5)}",
            "for the executor's workers, use plain Bazel with the remote configs of "
            "`accelshard bazelrc --remote`; for a CPU job, filter those tests out with --tags",
        )


def require_shared(host: Host, request: Events, takes_leases: bool) -> None:
    """Refuse a sandbox that covers the pool with a mount: no other can bring back what it hides."""
    listed = _test_strategies(request).split(",")
    if next((each for each in listed if each not in ("remote", "worker")), "") in _UNSANDBOXED:
        return
    state_dir = host.settings.pool.state_dir
    needed = [path for path in flags.paths_for_tests(host) if path != state_dir]
    state_dir = request.test_env().get("ACCELSHARD_STATE_DIR") or state_dir
    for covered in request.values("sandbox_tmpfs_path"):
        for path in needed:
            if _is_within(path, covered):
                raise Error(
                    f"--sandbox_tmpfs_path={covered} would hide {path} from each test",
                    "move it, or drop that flag",
                )
    for flag, covered in _covering_mounts(request):
        if takes_leases and _is_within(state_dir, covered):
            raise Error(
                f"{flag} would hide the leases in {state_dir} from each test",
                "drop that flag, or set ACCELSHARD_STATE_DIR to another folder for every job "
                "of this host",
            )


def _covering_mounts(request: Events) -> Iterator[tuple[str, str]]:
    """Give each flag that shows tests another folder than the host has at a path, and the path."""
    for option in ("sandbox_tmpfs_path", "sandbox_block_path"):
        yield from ((f"--{option}={path}", path) for path in request.values(option))
    for pair in request.values("sandbox_add_mount_pair"):
        paths = [path.replace("\\:", ":") for path in re.split(r"(?<!\\):", pair)]
        if os.path.realpath(paths[0]) != os.path.realpath(paths[-1]):
            yield f"--sandbox_add_mount_pair={pair}", paths[-1]


def _is_within(path: str, folder: str) -> bool:
    return Path(path).resolve().is_relative_to(Path(folder).resolve())


def hermetic_flags(host: Host, request: Events, samples: Path) -> list[str]:
    """Mount what the wrapper needs into the hermetic sandbox, which otherwise has only inputs."""
    if not request.is_on("experimental_use_hermetic_linux_sandbox"):
        return []
    needed = [
        "/proc",
        "/sys",
        *flags.paths_for_tests(host),
        str(samples),
        str(request.output_base / plan_file.NAME),
    ]
    if flags.wrapper_of(host) != flags.LABEL:
        # Of the system's own prefix, only what Python loads: the tests must not gain all of /usr.
        needed = [path for path in needed if path != "/usr"]
        needed += [os.path.realpath(sys.executable), *filter(os.path.isabs, sys.path)]
    users = [entry for entry in request.values("sandbox_add_mount_pair") if ":" not in entry]
    present = flags.outermost([*users, *filter(os.path.exists, needed)])
    return [flags.mount_flag(path) for path in present if path not in users]
