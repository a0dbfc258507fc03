"""Flags that keep planned tests on this host, and let their sandbox reach the pool and the plan."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from accelshard.base.errors import Error
from accelshard.bazel import flags
from accelshard.bazel.driver.events import Events
from accelshard.bazel.host import Host
from accelshard.wrapper import plan_file

_LOCAL = "sandboxed,local"
_UNSANDBOXED = {"local", "standalone", "processwrapper-sandbox"}


def _test_strategies(request: Events) -> list[str]:
    by_mnemonic = dict(entry.partition("=")[::2] for entry in request.values("strategy"))
    listed = by_mnemonic.get("TestRunner") or request.value("spawn_strategy")
    return listed.split(",") if listed else []


def strategy_flags(request: Events) -> list[str]:
    """Give tests a local strategy where the user's flags allow only the remote one."""
    added = []
    if set(_test_strategies(request)) == {"remote"}:
        added.append(f"--strategy=TestRunner={_LOCAL}")
    # The last expression that matches wins, so all are repeated if one has to be.
    by_regexp = request.values("strategy_regexp")
    mended = [f"{entry},{_LOCAL}" if entry.endswith("=remote") else entry for entry in by_regexp]
    return added + [f"--strategy_regexp={entry}" for entry in mended if mended != by_regexp]


def require_shared(host: Host, request: Events, takes_leases: bool) -> None:
    """Refuse a sandbox that covers the pool with a tmpfs: no mount can bring back what it hides."""
    local = [each for each in _test_strategies(request) if each not in ("remote", "worker")]
    if local and local[0] in _UNSANDBOXED:
        return
    state_dir = host.settings.pool.state_dir
    needed = [path for path in flags.paths_for_tests(host) if path != state_dir]
    state_dir = request.test_env().get("ACCELSHARD_STATE_DIR") or state_dir
    for covered in request.values("sandbox_tmpfs_path"):
        flag = f"--sandbox_tmpfs_path={covered}"
        if takes_leases and Path(state_dir).is_relative_to(covered):
            raise Error(
                f"{flag} would hide the leases in {state_dir} from each test",
                "drop that flag, or set ACCELSHARD_STATE_DIR to another folder for every job "
                "of this host",
            )
        for path in needed:
            if Path(path).is_relative_to(covered):
                raise Error(
                    f"{flag} would hide {path} from each test", "move it, or drop that flag"
                )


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
