"""The Bazel flags that put the wrapper around each test and carry settings to it."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import accelshard
from accelshard.base.errors import Error, say
from accelshard.bazel.host import Host
from accelshard.devices.masks import mask_variables
from accelshard.devices.vendors import vendor
from accelshard.wrapper.inherited import LEASE_VARIABLE

LABEL = "@accelshard"
CONFIG_VARIABLE = "ACCELSHARD_CONFIG"  # the generated config in use, for its checks
PATTERNS_DEFINE = "accelshard_patterns"  # and the negative patterns that it adds
_OLD_SCRIPTS = ("parallel_accelerator_execute", "parallel_gpu_execute")
_LONGEST_SCRIPT = 1 << 16


def wrapper_of(host: Host) -> str:
    """Give the wrapper's label or absolute path: Bazel 9 gives tests only the system's PATH."""
    if host.wrapper:
        return host.wrapper
    if host.choices.remote or host.under_bazel_run:
        return LABEL
    script = shutil.which("accelshard", path=os.path.dirname(sys.executable))
    if Path(sys.argv[0]).name != "__main__.py":
        script = sys.argv[0]
    if not script:
        raise Error("Bazel needs the accelshard command", "install the package with pip or pipx")
    return os.path.abspath(script)


def program_of(host: Host) -> str:
    """Give the command by which a user calls the accelshard that is this host's wrapper."""
    if host.wrapper == LABEL or (host.under_bazel_run and not host.wrapper):
        return shlex.join([host.settings.bazel, "run", LABEL, "--"])
    path = wrapper_of(host)
    return "accelshard" if path in (LABEL, shutil.which("accelshard")) else shlex.quote(path)


def is_wrapper(run_under: str) -> bool:
    words = split_words(run_under)
    return bool(words) and (words[0].startswith(LABEL) or Path(words[0]).name == "accelshard")


def with_own_wrapper(host: Host, run_under: str) -> str:
    """Give the flag for a planned run. Another release's wrapper might misread the plan."""
    words = split_words(run_under)
    for place in (0, 1) if words and words[0].startswith(("//", "@")) else (0,):
        if is_wrapper(shlex.join(words[place : place + 1])):
            words[place] = wrapper_of(host)
            return f"--run_under={shlex.join(words)}"
    return run_under_flag(host, run_under)


def is_old_script(run_under: str) -> bool:
    return any(script in run_under for script in _OLD_SCRIPTS)


def split_words(run_under: str) -> list[str]:
    try:
        return shlex.split(run_under)
    except ValueError as error:
        raise Error(f"cannot read the wrapper {run_under!r}: {error}", "mend its quotes") from None


def _without_old_script(run_under: str) -> str:
    """Remove a script that accelshard replaces from --run_under, and keep what is chained to it.

    That may be a sanitizer, without which a failing test would pass.
    """
    kept: list[str] = []
    for word in split_words(run_under):
        is_a_command_line = re.search(r"[\s;&|]", word)
        if is_a_command_line or not is_old_script(word):
            kept.append(word)
            continue
        say(f"leaving out {word}, which accelshard replaces: it would overwrite the lease's mask")
        if kept and Path(kept[-1]).name in ("sh", "bash"):
            kept.pop()
    if is_old_script(rest := shlex.join(kept)):
        raise Error(
            f"--run_under seems to call a script that accelshard replaces: {run_under}",
            "take that script out of it",
        )
    return rest


def _warn_if_it_sets_a_mask(run_under: str) -> None:
    """A team's own script for picking devices runs inside our wrapper, and so has the last word."""
    text = run_under
    for path in filter(os.path.isfile, split_words(run_under)):
        with suppress(OSError), open(path, errors="replace") as script:
            text += f"\n{script.read(_LONGEST_SCRIPT)}"
    if found := re.search(rf"\b({'|'.join(mask_variables())})=", text):
        say(
            f"warning: your --run_under sets {found[1]}, so tests may use devices that are not "
            "leased to them; if it picks devices, drop it, since accelshard does that"
        )


def run_under_flag(host: Host, other: str) -> str:
    wrapper = wrapper_of(host)
    if is_old_script(other):
        other = _without_old_script(other)
    if not split_words(other):
        return f"--run_under={shlex.quote(wrapper)}"
    if not split_words(other)[0].startswith(("//", "@")):
        _warn_if_it_sets_a_mask(other)
        return f"--run_under={shlex.quote(wrapper)} exec -- {other}"
    if wrapper == LABEL:
        raise Error("Bazel takes one label in --run_under", f"give {other} as a command or path")
    return f"--run_under={other} {shlex.quote(wrapper)}"  # only the first word can be a label


def environment_flags(host: Host) -> list[str]:
    """Give the flags that pass settings and masks to tests, whose environment Bazel clears."""
    if host.choices.remote:
        return setting_flags(host)
    # By name, so that the mask in force when Bazel runs is the one obeyed.
    by_name = [f"--test_env={name}" for name in inherited_variables()]
    return [*setting_flags(host), *by_name, *sandbox_flags(host)]


def inherited_variables() -> list[str]:
    """List the variables that say which devices a run may use."""
    return [*mask_variables(), LEASE_VARIABLE]


def setting_flags(host: Host) -> list[str]:
    by_value = [f"--test_env={name}={text}" for name, text in host.variables_for_tests.items()]
    if host.choices.remote:
        return by_value
    libraries = {vendor(device.vendor).LIBRARY for device in host.devices if not device.simulated}
    library_path = host.settings.pool.loader.get("LD_LIBRARY_PATH", "")
    folders = filter(None, library_path.split(":"))
    if any(Path(folder, library).is_file() for folder in folders for library in libraries):
        by_value.append(f"--test_env=LD_LIBRARY_PATH={library_path.strip()}")
    return by_value


def paths_for_tests(host: Host) -> list[str]:
    """List the paths that a wrapper needs, apart from the system's."""
    needed = [host.settings.pool.state_dir, host.settings.pool.sysroot]
    if (wrapper := wrapper_of(host)) != LABEL:
        needed += [os.path.dirname(wrapper), sys.prefix, sys.base_prefix, accelshard.__path__[0]]
    return [path for path in needed if path]


def sandbox_flags(host: Host) -> list[str]:
    """Give flags that open our paths to the sandbox, which hides /tmp and is read-only elsewhere.

    Only /dev/shm is writable there without a flag.
    """
    hidden = [path for path in paths_for_tests(host) if path.startswith("/tmp/")]
    flags = [mount_flag(path) for path in outermost(hidden)]
    if not (state := host.settings.pool.state_dir).startswith("/dev/shm/"):
        flags.append(f"--sandbox_writable_path={state}")
    return flags


def outermost(paths: list[str]) -> list[str]:
    return sorted({path for path in paths if not any(path.startswith(f"{p}/") for p in paths)})


def mount_flag(path: str) -> str:
    return "--sandbox_add_mount_pair=" + path.replace(":", r"\:")
