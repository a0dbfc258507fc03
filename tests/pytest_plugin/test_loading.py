"""The plugin loads, or the log says that it did not; and `pytest --accelshard` as a wrapper."""

import sys

import pytest

from support import pythons
from support.machine import is_running

AUTOLOAD_OFF = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
WARNING = "no pytest loaded accelshard's plugin"


@pytest.fixture(autouse=True)
def _few_plugins():
    """Unlike the rest of this folder, these tests leave pytest to find its plugins."""


@pytest.fixture
def _excluding(machine):
    machine.simulate("3xh100").write("accelshard.toml", "[[exclude]]\ncases='test_bad'\nreason='r'")
    machine.write(
        "test_it.py",
        """
        import os
        with open("masks", "a") as log: log.write(os.environ["CUDA_VISIBLE_DEVICES"])
        def test_fine(): pass
        def test_bad(): pass
        """,
    )


@pytest.mark.usefixtures("_excluding")
@pytest.mark.parametrize(
    ("command", "variables"),
    [
        (["pytest"], AUTOLOAD_OFF),
        (["python", "-m", "pytest"], AUTOLOAD_OFF),
        (["pytest", "--disable-plugin-autoload"], {}),
        (["pytest", "-Werror"], AUTOLOAD_OFF | {"PYTEST_ADDOPTS": "-p accelshard.pytest_plugin"}),
        (["pytest", "-p", "accelshard"], AUTOLOAD_OFF),
        (["pytest", "-p", "accelshard.pytest_plugin", "-Werror"], AUTOLOAD_OFF),
    ],
)
@pytest.mark.sampled
def test_it_loads_with_autoload_off(machine, command, variables):
    result = machine.run("exec", "--exclusive", "--", *command, "-p", "xdist", "-n3", **variables)
    assert "1 passed, 1 skipped" in result.stdout, result.stderr
    assert sorted((machine.cwd / "masks").read_text()) == ["0", "1", "2"]
    assert WARNING not in result.stderr


@pytest.mark.oldest
@pytest.mark.usefixtures("_excluding")
def test_a_script_that_runs_pytest_without_it_is_warned(machine):
    script = machine.write("check.sh", "#!/bin/sh\npytest", 0o755)
    result = machine.run("exec", "--", script, **AUTOLOAD_OFF)
    assert "2 passed" in result.stdout
    assert WARNING in result.stderr
    assert WARNING not in machine.run("exec", "--", script).stderr


@pytest.mark.usefixtures("_excluding")
@pytest.mark.parametrize("workers", ["0", "2"])
def test_under_an_isolated_python_it_loads_only_if_installed(machine, workers):
    arguments = ["-I", "-m", "pytest", "-n", workers]
    installed = machine.run("exec", "--", sys.executable, *arguments)
    assert "1 passed, 1 skipped" in installed.stdout
    assert WARNING not in installed.stderr
    python = pythons.without_accelshard(machine, machine.folder / "other")
    lacking = machine.run("exec", "--", python, *arguments, TMPDIR=str(machine.driver))
    assert "2 passed" in lacking.stdout
    assert WARNING in lacking.stderr
    assert not list(machine.driver.glob("accelshard-*"))


@pytest.mark.parametrize("command", [["pytest"], ["python", "-m", "pytest"]])
@pytest.mark.parametrize(("ending", "status"), [("pass", 0), ("os.kill(os.getpid(), 9)", -9)])
def test_with_the_option_leaks_are_ended_as_under_exec(machine, command, ending, status):
    machine.simulate("1xh100").write(
        "test_it.py",
        f"""
        import os, subprocess
        def test_leak():
            node = open("{machine.sysroot}/dev/kfd", "w")
            child = subprocess.Popen(["sleep", "600"], stdin=node, start_new_session=True)
            open("leaked", "w").write(str(child.pid))
            {ending}
        """,
    )
    result = machine.call(*command, "--accelshard")
    assert result.returncode == status
    assert not is_running(int((machine.cwd / "leaked").read_text()))
    assert [(run["status"], run["leaks"]) for run in machine.runs()] == [(status, 1)]


@pytest.mark.oldest
def test_a_program_that_calls_pytest_goes_on_in_its_own_process(machine):
    machine.simulate("1xh100").write("test_it.py", "def test_it(accelerators): assert accelerators")
    program = "import os, pytest; me = os.getpid(); assert not pytest.main(['--accelshard'])"
    assert machine.call("python", "-c", f"{program}; assert os.getpid() == me").returncode == 0
    assert len(machine.runs()) == 1


@pytest.mark.parametrize(
    ("variable", "value", "status"),
    [("WAIT", "0", 4), ("GPUS", "2", 4), ("MEMORY", "lots", 4), ("MIN_DEVICES", "2", 125)],
)
def test_the_options_exit_statuses_are_those_in_the_reference(machine, variable, value, status):
    machine.simulate("1xh100").hold("--exclusive")
    result = machine.call("pytest", "--accelshard", **{f"ACCELSHARD_{variable}": value})
    assert (result.returncode, "Traceback" in result.stderr) == (status, False)


@pytest.mark.parametrize("options", [[], ["--shards", "2"]])
def test_without_a_report_to_replay_those_modules_are_not_imported(machine, options):
    machine.simulate("1xh100").load_plugins()
    machine.write(
        "test_it.py",
        """
        import sys
        def test_it():
            assert "accelshard.pytest_plugin.session" in sys.modules
            assert "accelshard.pytest_plugin.report_log" not in sys.modules
            assert "accelshard.merging.replay" not in sys.modules
        """,
    )
    machine.ok("exec", *options, "--", "pytest")
