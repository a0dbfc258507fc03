"""Installing as a user does, and the commands in the README."""

import importlib.util
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import suites
from support.machine import ROOT


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.sampled
def test_installed_elsewhere_it_runs_a_pytest_suite(machine, checkout, source):
    home = machine.folder / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", home], check=True)
    # Installing pip, and compiling what it installs, would take half of this test's time.
    [site] = home.glob("lib/*/site-packages")
    (site / "pip").symlink_to(Path(importlib.util.find_spec("pip").origin).parent)
    pip = [home / "bin/python", "-m", "pip", "-q"]
    requirement = f"git+file://{checkout}"
    if source == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "-w", home, checkout], check=True)
        [requirement] = home.glob("*.whl")
    subprocess.run([*pip, "install", "--no-compile", requirement, "pytest"], check=True)
    shutil.rmtree(checkout)
    machine.simulate("2xh100").write("test_suite.py", suites.PYTEST_SUITE)
    result = machine.call(
        home / "bin/accelshard", "exec", "--shards=2", "--", home / "bin/pytest", "-s"
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert suites.cases_in(result.stdout) == suites.PYTEST_CASES


def readme_blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)


def test_the_readme_installs_and_shows_what_its_example_prints(machine, checkout):
    _, install = readme_blocks("sh")
    [transcript] = readme_blocks("console")
    framework = checkout / "examples/pytest/framework.py"
    framework.write_text(framework.read_text().replace("KERNEL_SECONDS = 1", "KERNEL_SECONDS = 0"))
    machine.cwd = checkout
    machine.use_package_index()
    # The commands must come from the README's environment, and not from ours.
    machine.write("bin/python3", f'#!/bin/sh\nexec {sys.executable} "$@"', 0o755)
    machine.env["PATH"] = f"{checkout}/bin:/usr/bin:/bin"
    commands = re.findall(r"^\$ (.*)", transcript, re.MULTILINE)
    result = machine.call("sh", "-ec", "\n".join([install, *commands]), PIP_COMPILE="0")
    assert result.returncode == 0, result.stdout + result.stderr
    summary = re.compile(r"^(\d+ \w+.*) in [\d.]+s", re.MULTILINE)
    plain, ours = summary.findall(result.stdout)
    assert summary.findall(transcript) == [plain, ours] == [plain, plain]
    assert "2 cases needed more devices" in result.stderr


def test_the_readmes_one_command_forms(workspace, machine):
    commands, _ = readme_blocks("sh")
    workspace.copy_example()
    machine.simulate("4xh100").write("test_suite.py", suites.PYTEST_SUITE)
    machine.write("pytest.ini", "[pytest]\ntestpaths = test_suite.py")
    result = machine.call("sh", "-ec", commands)
    assert result.returncode == 0, result.stdout + result.stderr
    # The Bazel page opens with this run.
    shown = re.search(r"```console\n(.*?)```", (ROOT / "docs/bazel.md").read_text(), re.DOTALL)[1]
    assert set(re.findall(r"^accelshard: .*", shown, re.MULTILINE)) <= {*result.stderr.splitlines()}


def test_the_readmes_test_command_is_the_one_that_ci_runs():
    assert "`./run-tests`" in (ROOT / "README.md").read_text()
    assert "./run-tests" in (ROOT / ".ci/run").read_text()


def test_every_configuration_in_the_docs_is_valid(machine):
    pages = [path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]]
    examples = re.findall(r"```toml\n(.*?)```", "".join(pages), re.DOTALL)
    assert examples
    for example in examples:
        machine.write("accelshard.toml", example)
        machine.ok("bazelrc", "--simulate", "2xmi210")
