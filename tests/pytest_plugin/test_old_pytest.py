"""Real releases of pytest that are too old for some or all of the plugin."""

import subprocess
import sys

from support.machine import assert_refused

EXITS_EARLY = "import os\ndef test_a(): pass\ndef test_exits(): os._exit(0)"


def use_pytest(machine, version):
    folder = machine.folder / "old"
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-compile", "--target", folder]
    subprocess.run([*install, f"pytest=={version}"], check=True, capture_output=True)
    machine.simulate("1xh100").write("test_it.py", EXITS_EARLY)
    machine.env |= {
        "PATH": f"{folder}/bin:{machine.env['PATH']}",
        "PYTHONPATH": str(folder),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTEST_PLUGINS": "",
        "PYTEST_ADDOPTS": "-p accelshard --assert=plain",
    }


def test_pytest_6_runs_without_the_plugin_and_is_told_so_once(machine):
    use_pytest(machine, "6.2.5")
    plain = machine.call("pytest", "-k", "test_a")
    assert (plain.returncode, plain.stderr, "pytest-6.2.5" in plain.stdout) == (0, "", True)
    wrapped = machine.run("exec", "--", "pytest", "-k", "test_a")
    _leased, warning = wrapped.stderr.splitlines()
    assert (wrapped.returncode, "1 passed" in wrapped.stdout) == (0, True)
    assert "needs pytest 7.0 or later, and this is 6.2.5" in warning
    assert_refused(machine.run("pytest"), "this is 6.2.5")
    assert_refused(machine.call("pytest", "--accelshard"), "this is 6.2.5")
    assert_refused(machine.run("exec", "--gpus=0", "--require-all", "--", "pytest"), "6.2.5")


def test_pytest_7_0_has_the_plugin_but_not_the_one_command(machine):
    use_pytest(machine, "7.0.0")
    assert_refused(machine.run("pytest"), "needs pytest 7.3.2 or later, and this is 7.0.0")
    machine.ok("exec", "--shards=2", "--", "pytest", "-k", "test_a")
    result = machine.run("exec", "--", "pytest")
    assert (result.returncode, "test_it.py::test_exits" in result.stderr) == (1, True)
