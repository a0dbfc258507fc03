"""Real Bazel from conda-forge, with no network: a local registry stands in for its modules."""

import json
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from support.machine import ROOT

VERSIONS = ("7.7.1", "9.0.0")
# Not under /tmp, which the sandbox replaces.
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "accelshard-tests"
EXAMPLE = ROOT / "examples/bazel"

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


def unavailable(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def conda_package(spec):
    """The prefix of a conda-forge package, installed on first use."""
    prefix = CACHE / spec.replace("=", "-")
    if not (prefix / "installed").exists():
        if not (
            tool := next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
        ):
            unavailable(f"{spec} comes from conda-forge, and micromamba is not on PATH")
        shutil.rmtree(prefix, ignore_errors=True)
        command = [tool, "create", "-qy", "-p", prefix, "-c", "conda-forge", spec]
        if (result := subprocess.run(command, capture_output=True, text=True)).returncode:
            unavailable(f"cannot install {spec}: {result.stderr[-500:]}")
        (prefix / "installed").touch()
    return prefix


def launcher(version):
    prefix = conda_package(f"bazel={version}")
    script = prefix / "offline/bazel"
    if not script.exists():
        # The package's own script forces --batch. Its helpers find their libraries only when
        # they are unpacked under the prefix.
        command = [
            f"{prefix}/bin/bazel-real",
            f"--server_javabase={prefix}/lib/jvm",
            f"--output_user_root={prefix}/share/bazel",
            "--max_idle_secs=600",
        ]
        subprocess.run(
            [*command, "--batch", "version"], cwd=prefix, check=True, capture_output=True
        )
        [tools] = prefix.glob("share/bazel/install/*/embedded_tools")
        _write_registry(prefix / "registry", tools)
        options = (
            "--lockfile_mode=off --repository_disable_download --incompatible_autoload_externally="
        )
        _put(script.with_name("rc"), f"common --registry=file://{prefix}/registry {options}")
        _put(script, f'#!/bin/sh\nexec {shlex.join(command)} --bazelrc="{script.parent}/rc" "$@"')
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


class Servers:
    """Workspaces at fixed paths, so that one Bazel server serves many tests."""

    def __init__(self, version):
        self.launcher = launcher(version)
        self.folder = Path(tempfile.mkdtemp(prefix="workspaces-", dir=CACHE))

    def workspace(self, machine, name="main"):
        return Workspace(self.launcher, self.folder / name, machine)

    def shut_down(self):
        for path in self.folder.iterdir():
            subprocess.run([self.launcher, "clean", "--expunge"], cwd=path, capture_output=True)
        shutil.rmtree(self.folder)


class Workspace:
    def __init__(self, launcher, path, machine):
        self.launcher = launcher
        self.path = machine.cwd = path
        self.machine = machine
        path.mkdir(exist_ok=True)
        for entry in path.iterdir():  # the folder itself is the server's working directory
            shutil.rmtree(entry) if entry.is_dir() and not entry.is_symlink() else entry.unlink()
        machine.env["PATH"] = f"{launcher.parent}:{machine.env['PATH']}"
        machine.use_package_index()
        for name in (
            "MODULE.bazel",
            "WORKSPACE",
            "WORKSPACE.bzlmod",
            ".bazelrc",
            "script_test.bzl",
        ):
            text = (EXAMPLE / name).read_text().replace('"../.."', json.dumps(str(ROOT)))
            (path / name).write_text(text)

    def copy_example(self):
        for name in ("BUILD.bazel", "accelshard.toml", "expect_devices.sh"):
            shutil.copy(EXAMPLE / name, self.path)

    def build_file(self, text, script='echo "mask=$CUDA_VISIBLE_DEVICES"'):
        """In `text`, `test(...)` and `gpu_test(...)` declare tests that run `script`."""
        self.machine.write("test.sh", f"#!/bin/sh\n{script}\n", 0o755)
        self.machine.write(
            "macros.bzl",
            """
            load("@accelshard//bazel:defs.bzl", "accelerator_test")
            load(":script_test.bzl", "script_test")
            def test(name, src = "test.sh", **kwargs):
                script_test(name = name, src = src, **kwargs)
            def gpu_test(name, src = "test.sh", **kwargs):
                accelerator_test(script_test, name = name, src = src, **kwargs)
            """,
        )
        lines = [line.strip() for line in text.splitlines()]
        self.machine.write(
            "BUILD.bazel", "\n".join(['load(":macros.bzl", "gpu_test", "test")', *lines])
        )

    def generate(self, *options, **variables):
        self.machine.ok("bazelrc", "-o", "accelshard.bazelrc", *options, **variables)

    def bazel(self, *arguments, **variables):
        return Outcome(self.machine.call(self.launcher, *arguments, **variables))

    def passes(self, *arguments, **variables):
        """Run `bazel test`, which must succeed. Gives the names of the tests that passed."""
        outcome = self.bazel("test", "--test_output=errors", *arguments, **variables)
        assert outcome.status == 0, outcome.output
        return outcome.named("PASSED")

    def log(self, name):
        folder = self.path / "bazel-testlogs" / name
        return "".join(path.read_text() for path in sorted(folder.rglob("test.log")))

    def mask(self, name):
        return re.search("^mask=(.*)", self.log(name), re.MULTILINE)[1]


class Outcome:
    def __init__(self, result):
        self.status = result.returncode
        self.output = result.stdout + result.stderr

    def named(self, result):
        """The tests whose line in Bazel's summary has this in it."""
        lines = re.findall(r"^//\S*:(\S+) +(.*)", self.output, re.MULTILINE)
        return {name for name, rest in lines if result in rest}
