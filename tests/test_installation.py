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


def test_the_readme_installs_and_runs_with_one_command(machine, checkout):
    machine.cwd = checkout
    machine.use_package_index()
    result = machine.call("sh", "-c", readme_blocks("sh")[0], PIP_COMPILE="0")
    assert (result.returncode, result.stdout.splitlines()[-1:]) == (0, ["0,1"]), result.stderr


def test_the_readme_shows_real_output(machine):
    transcript = re.split(r"^\$ (.*)\n", "".join(readme_blocks("console")), flags=re.MULTILINE)
    assert transcript[1:]
    for command, shown in zip(transcript[1::2], transcript[2::2], strict=True):
        output = machine.call("sh", "-c", f"{command} 2>&1").stdout
        assert [line.rstrip() for line in output.splitlines()] == shown.splitlines()


def test_the_readmes_bazel_and_pytest_commands(workspace, machine):
    _, bazel, pytest_commands, tests = readme_blocks("sh")
    workspace.copy_example()
    machine.simulate("4xh100").write("test_suite.py", suites.PYTEST_SUITE)
    machine.write("pytest.ini", "[pytest]\ntestpaths = test_suite.py")
    result = machine.call("sh", "-ec", bazel + pytest_commands)
    assert result.returncode == 0, result.stdout + result.stderr
    assert tests.strip() in (ROOT / ".ci/run").read_text()


def test_every_configuration_in_the_docs_is_valid(machine):
    pages = [path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]]
    examples = re.findall(r"```toml\n(.*?)```", "".join(pages), re.DOTALL)
    assert examples
    for example in examples:
        machine.write("accelshard.toml", example)
        machine.ok("bazelrc", "--simulate", "2xmi210")
