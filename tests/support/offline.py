"""Real Bazel from conda-forge, with no network: a local registry stands in for its modules."""

import hashlib
import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from filelock import FileLock

# Not under /tmp, which the sandbox replaces.
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "accelshard-tests"

# Dependencies that conda-forge cannot supply at this version. They serve only Java's rules.
_DONE_WITHOUT = {"8.7.0": {"ijar", "singlejar"}}

# The little that Bazel's built-in packages load from the modules that they depend on.
_STAND_IN_FILES = {
    "rules_license/rules/license.bzl": "def license(**_): pass",
    "rules_cc/cc/defs.bzl": "def _none(**_): pass\ncc_library = _none\ncc_binary = _none\n"
    "cc_test = _none",
    "rules_shell/shell/sh_binary.bzl": """
def _link(ctx):
    script = ctx.actions.declare_file(ctx.attr.name)
    ctx.actions.symlink(output = script, target_file = ctx.files.srcs[0], is_executable = True)
    return DefaultInfo(executable = script)

sh_binary = rule(_link, executable = True, attrs = {"srcs": attr.label_list(allow_files = True)})
""",
}

# Bazel 7 has the C++ rules built in, and its own packages reach them through rules_cc.
_BUILT_IN_CC = "\n".join(
    f"def cc_{kind}(**kwargs): native.cc_{kind}(**kwargs)"
    for kind in ("binary", "library", "test", "toolchain", "toolchain_suite")
)

# Without bzlmod, Bazel 8 ends every WORKSPACE by loading these, from repositories to download.
_WORKSPACE_SYMBOLS = {
    "bazel_features/deps.bzl": "bazel_features_deps",
    "com_google_protobuf/protobuf_deps.bzl": "protobuf_deps",
    "rules_cc/cc/private/toolchain/cc_configure.bzl": "cc_configure",
    "rules_cc/cc/toolchains/toolchain_config_utils.bzl": "MSVC_ENVVARS",
    "rules_java/java/repositories.bzl": "rules_java_toolchains",
    "rules_java/java/rules_java_deps.bzl": "rules_java_dependencies",
    "rules_python/python/repositories.bzl": "py_repositories",
}


def unavailable(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def _conda(*arguments):
    if not (tool := next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)):
        unavailable("Bazel comes from conda-forge, and micromamba is not on PATH")
    command = [tool, *map(str, arguments), "-c", "conda-forge"]
    if (result := subprocess.run(command, capture_output=True, text=True)).returncode:
        unavailable(f"{shlex.join(command)} failed: {(result.stderr or result.stdout)[-500:]}")
    return result.stdout


def _installed(version):
    """The prefix that holds this Bazel, installed on first use."""
    prefix, spec = CACHE / f"bazel-{version}", f"bazel={version}"
    if (prefix / "installed").exists():
        return prefix
    shutil.rmtree(prefix, ignore_errors=True)
    if left_out := _DONE_WITHOUT.get(version):
        found = json.loads(_conda("search", "--json", spec))
        builds = found["result"]["pkgs"] if "result" in found else found["bazel"]  # mamba, conda
        if not builds:
            unavailable(f"conda-forge has no {spec} for this machine")
        build = max(builds, key=lambda build: build["build_number"])
        # A name such as __glibc describes the host, and cannot be installed.
        needed = [
            entry
            for entry in build["depends"]
            if entry.split()[0] not in left_out and not entry.startswith("__")
        ]
        _conda("create", "-qy", "-p", prefix, *needed)
        _conda("install", "-qy", "-p", prefix, build["url"])  # an address bypasses the solver
    else:
        _conda("create", "-qy", "-p", prefix, spec)
    (prefix / "installed").touch()
    return prefix


def launcher(version, startup_options=()):
    """A `bazel` of this version. Workers and checkouts share the cache, so they take turns."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(CACHE / "setup.lock"):
        return _set_up(version, startup_options)


def _set_up(version, startup_options):
    prefix = _installed(version)
    # Named for the code that fills it, so checkouts that share the cache each get what they wrote.
    recipe = Path(__file__).read_text() + shlex.join(startup_options)
    folder = prefix / f"offline-{hashlib.sha256(recipe.encode()).hexdigest()[:12]}"
    script = folder / "bazel"
    if not os.access(script, os.X_OK):
        # The package's own script forces --batch. Its helpers find their libraries only when
        # they are unpacked under the prefix.
        command = [
            f"{prefix}/bin/bazel-real",
            f"--server_javabase={prefix}/lib/jvm",
            f"--output_user_root={prefix}/share/bazel",
            "--max_idle_secs=600",
            *startup_options,
        ]
        subprocess.run(
            [*command, "--batch", "version"], cwd=prefix, check=True, capture_output=True
        )
        [tools] = prefix.glob("share/bazel/install/*/embedded_tools")
        _write_registry(folder / "registry", tools)
        options = (
            "--lockfile_mode=off --repository_disable_download --incompatible_autoload_externally="
        )
        without_bzlmod = ["--noenable_bzlmod", "--enable_workspace"]
        if version.startswith("7."):
            _put(folder / "registry/sources/rules_cc/cc/defs.bzl", _BUILT_IN_CC)
        if version.startswith("8."):
            without_bzlmod += _write_repositories(folder / "registry/sources")
        _put(
            folder / "rc",
            f"common --registry=file://{folder}/registry {options}\n"
            f"common:without_bzlmod {shlex.join(without_bzlmod)}",
        )
        _put(script, f'#!/bin/sh\nexec {shlex.join(command)} --bazelrc="{folder}/rc" "$@"')
        script.chmod(0o755)
    return script


def _put(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text + "\n")


def _write_registry(registry, tools):
    declared = (tools / "MODULE.bazel").read_text()
    versions = dict(re.findall(r'bazel_dep\(name = "([^"]+)", version = "([^"]+)"', declared))
    _put(registry / "bazel_registry.json", json.dumps({"module_base_path": "sources"}))
    shutil.copytree(
        tools.with_name("platforms"), registry / "sources/platforms", dirs_exist_ok=True
    )
    for name, version in [("platforms", "0.0.7"), *versions.items()]:
        module = f'module(name = "{name}", version = "{version}")'
        if name == "platforms":
            module += f"""
bazel_dep(name = "rules_license", version = "{versions["rules_license"]}")
use_repo(use_extension("//host:extension.bzl", "host_platform"), "host_platform")"""
        else:
            _put(registry / "sources" / name / "BUILD")
        entry = registry / "modules" / name / version
        _put(entry / "source.json", json.dumps({"type": "local_path", "path": name}))
        for folder in (entry, registry / "sources" / name):
            _put(folder / "MODULE.bazel", module)
    for name, text in _STAND_IN_FILES.items():
        _put(registry / "sources" / name, text)
        _put((registry / "sources" / name).with_name("BUILD"))


def _write_repositories(sources):
    """Gives the flags that put the stand-ins in the place of a WORKSPACE's downloads."""
    for name, symbol in _WORKSPACE_SYMBOLS.items():
        _put(sources / name, f"def {symbol}(): pass")
        _put((sources / name).with_name("BUILD"))
    for source in sources.iterdir():
        _put(source / "REPO.bazel")
    return [f"--override_repository={source.name}={source}" for source in sorted(sources.iterdir())]
