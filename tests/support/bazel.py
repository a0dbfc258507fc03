"""Workspaces for a real Bazel, and what it says of them."""

import json
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from xml.etree import ElementTree

from support.machine import ROOT
from support.offline import CACHE, launcher
from support.offline import unavailable as unavailable

VERSIONS = ("7.7.1", "8.7.0", "9.0.0")
NATIVE_VERSION = "7.7.1"  # later ones download py_test, cc_test and sh_test
EXAMPLE = ROOT / "examples/bazel"


class Servers:
    """Workspaces at fixed paths, so that one Bazel server serves many tests."""

    def __init__(self, version, *startup_options):
        self.launcher = launcher(version, startup_options)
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
        # Bazel keeps the shards' logs of an earlier test's target that had the same name.
        for earlier in ("test.log", "test.xml"):
            for file in list((path / "bazel-testlogs").rglob(earlier)):
                file.unlink()
        for entry in path.iterdir():  # the folder itself is the server's working directory
            shutil.rmtree(entry) if entry.is_dir() and not entry.is_symlink() else entry.unlink()
        machine.env["PATH"] = f"{launcher.parent}:{machine.env['PATH']}"
        machine.use_package_index()
        machine.env["XDG_CACHE_HOME"] = str(machine.folder / "cache")  # for estimates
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
        """In `text`, `test`, `gpu_test` and `attrs_test` declare tests that run `script`."""
        self.machine.write("test.sh", f"#!/bin/sh\n{script}\n", 0o755)
        self.machine.write(
            "macros.bzl",
            """
            load("@accelshard//bazel:defs.bzl", "accelerator_attrs", "accelerator_test")
            load(":script_test.bzl", "script_test")
            def test(name, src = "test.sh", **kwargs):
                script_test(name = name, src = src, **kwargs)
            def gpu_test(name, src = "test.sh", **kwargs):
                accelerator_test(script_test, name = name, src = src, **kwargs)
            def attrs_test(name, src = "test.sh", exec_properties = None, **need):
                test(name, src, exec_properties = exec_properties, **accelerator_attrs(**need))
            """,
        )
        lines = [line.strip() for line in text.splitlines()]
        load = 'load(":macros.bzl", "attrs_test", "gpu_test", "test")'
        self.machine.write("BUILD.bazel", "\n".join([load, *lines]))

    def add_module(self, name, repo_name, tests):
        """A dependency whose tests run the script of `build_file`."""
        self.machine.write("dep/MODULE.bazel", f'module(name = "{name}")')
        for file in ("script_test.bzl", "test.sh"):
            shutil.copy(self.path / file, self.path / "dep")
        self.machine.write(
            "dep/BUILD.bazel",
            f"""
            load(":script_test.bzl", "script_test")
            [script_test(name = name, src = "test.sh") for name in {tests}]
            """,
        )
        with (self.path / "MODULE.bazel").open("a") as module:
            module.write(f'bazel_dep(name = "{name}", repo_name = "{repo_name}")\n')
            module.write(f'local_path_override(module_name = "{name}", path = "dep")\n')

    def use_native_rules(self, python):
        """Let py_test run on this interpreter. Only for NATIVE_VERSION."""
        self.machine.write(
            "python/toolchain.bzl",
            """
            def _runtimes(ctx):
                runtime = ctx.attr.runtime[PyRuntimeInfo]
                return platform_common.ToolchainInfo(py2_runtime = None, py3_runtime = runtime)

            runtimes = rule(_runtimes, attrs = {"runtime": attr.label()})
            """,
        )
        self.machine.write(
            "python/BUILD.bazel",
            f"""
            load(":toolchain.bzl", "runtimes")
            py_runtime(name = "runtime", interpreter_path = "{python}", python_version = "PY3")
            runtimes(name = "runtimes", runtime = ":runtime")
            toolchain(
                name = "python",
                toolchain = ":runtimes",
                toolchain_type = "@bazel_tools//tools/python:toolchain_type",
            )
            """,
        )
        with (self.path / "MODULE.bazel").open("a") as module:
            module.write('register_toolchains("//python")\n')

    def generate(self, *options, **variables):
        self.machine.ok("bazelrc", "-o", "accelshard.bazelrc", *options, **variables)

    def bazel(self, *arguments, **variables):
        return Outcome(self.machine.call(self.launcher, *arguments, **variables))

    def drive(self, *arguments, **variables):
        return Outcome(self.machine.run("bazel", "test", *arguments, **variables))

    def drives(self, *arguments, **variables):
        """Run `accelshard bazel test`, which must succeed."""
        outcome = self.drive("--test_output=errors", *arguments, **variables)
        assert outcome.status == 0, outcome.output
        return outcome

    def passes(self, *arguments, **variables):
        """Run `bazel test`, which must succeed. Gives the names of the tests that passed."""
        outcome = self.bazel("test", "--test_output=errors", *arguments, **variables)
        assert outcome.status == 0, outcome.output
        return outcome.named("PASSED")

    def log(self, name):
        folder = self.path / "bazel-testlogs" / name
        return "".join(path.read_text() for path in sorted(folder.rglob("test.log")))

    def reported_cases(self, name):
        """The `testcase` elements of all the test's shards."""
        reports = sorted((self.path / "bazel-testlogs" / name).rglob("test.xml"))
        return [case for path in reports for case in ElementTree.parse(path).iter("testcase")]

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
