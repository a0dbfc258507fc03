"""xdist workers, each on its own lease."""

import json
import os
import re
from collections import Counter

import pytest

from support import pythons, suites
from support.machine import ACCELSHARD
from support.workflows import run_steps

CONFTEST = """
import os
if "PYTEST_XDIST_WORKER" in os.environ:
    with open("seen", "a") as log:
        print(os.getenv("ROCR_VISIBLE_DEVICES") or os.environ["CUDA_VISIBLE_DEVICES"], file=log)
"""


@pytest.fixture(autouse=True)
def _suite(machine):
    machine.write("conftest.py", CONFTEST)
    machine.write("test_suite.py", suites.PYTEST_SUITE)
    machine.env["RAN"] = "ran"


def workers(machine):
    return Counter((machine.cwd / "seen").read_text().split())


@pytest.mark.parametrize(
    "command", [[ACCELSHARD, "exec", "--", "pytest"], ["pytest", "--accelshard"]]
)
def test_two_workers_on_each_device_as_a_conftest_sees_at_import(machine, command):
    result = machine.simulate("4xh100", slots=2).call(*command, "-n", "8")
    assert "7 passed" in result.stdout
    assert workers(machine) == dict.fromkeys("0123", 2)
    assert "8 workers on nvidia:0, nvidia:1, nvidia:2, nvidia:3\n" in result.stdout
    assert (machine.status()["leases"], len(machine.runs())) == ([], 8)


@pytest.mark.oldest
def test_workers_that_have_all_devices_start_on_different_ones(machine):
    machine.simulate("3xh100").ok("exec", "--gpus", "all", "--", "pytest", "-n", "3")
    assert workers(machine) == dict.fromkeys(["0,1,2", "1,2,0", "2,0,1"], 1)


def test_each_worker_has_a_slot_of_its_own(machine):
    machine.write("conftest.py", CONFTEST.replace("CUDA_VISIBLE_DEVICES", "ACCELSHARD_SLOT"))
    machine.simulate("1xh100").ok("exec", "--", "pytest", "-n", "3")
    assert workers(machine) == dict.fromkeys("012", 1)


def test_the_rocm_workflow(machine):
    machine.load_installed_plugins()
    summary = machine.cwd / "summary.md"
    machine.simulate("4xmi210").env["GITHUB_STEP_SUMMARY"] = str(summary)
    run_steps(machine, "rocm_pytest.yml")
    assert workers(machine) == dict.fromkeys("0123", 2)
    assert "8 leases" in summary.read_text()


def test_workers_are_lowered_to_the_leases_that_are_free(machine):
    machine.simulate("4xh100").hold("--exclusive")
    options = ["--slots-per-device", "1", "--", "pytest", "-n", "8"]
    output = machine.ok("exec", *options, CUDA_VISIBLE_DEVICES="0,1,3")
    assert "-n 8 lowered to 2" in output
    assert "7 passed" in output
    assert workers(machine) == {"1": 1, "3": 1}


@pytest.mark.oldest
def test_a_crashed_workers_replacement_inherits_its_lease(machine):
    machine.write(
        "test_suite.py",
        """
        import os, pytest
        @pytest.mark.parametrize("n", range(8))
        def test_crash(n):
            if os.environ["PYTEST_XDIST_WORKER"] == "gw1":
                os._exit(1)
        """,
    )
    result = machine.simulate("2xh100", slots=1).run("exec", "--", "pytest", "-n", "2")
    assert "1 failed, 7 passed" in result.stdout
    assert workers(machine) == {"0": 1, "1": 2}


@pytest.mark.parametrize("configuration", ["", "jobs = 3", "jobs = 64"])
def test_auto_is_the_job_count_of_the_bazelrc(machine, configuration):
    machine.simulate("2xh100", slots=2).write("accelshard.toml", configuration)
    jobs = re.search(r"single_gpu --local_resources=\w+=(\d+)", machine.ok("bazelrc"))[1]
    assert "lowered" not in machine.ok("exec", "--", "pytest", "-n", "auto")
    assert workers(machine).total() == int(jobs)


def test_auto_obeys_the_job_count_on_the_cpu_too(machine):
    machine.write("accelshard.toml", "jobs = 3")
    machine.ok("exec", "--gpus", "0", "--", "pytest", "-n", "auto")
    assert (machine.cwd / "seen").read_text() == "\n" * 3


def test_workers_of_a_nested_run_stay_within_the_parents_share(machine):
    inner = ["accelshard", "exec", "--", "pytest", "-n", "3"]
    machine.simulate("2xh100", slots=4)
    assert "lowered to 2" in machine.ok("exec", "--memory", "50%", "--", *inner)
    assert workers(machine) == {"0": 2}


@pytest.mark.parametrize("wrapper", [[], ["accelshard", "exec", "--"]])
def test_discovery_inside_pytest_imports_nothing_of_the_tests(machine, wrapper):
    machine.autoload_plugins()
    machine.nvidia({}, {})
    machine.write("pynvml.py", "raise SystemExit('shadowed')")
    forget = 'rm -f "$ACCELSHARD_STATE_DIR"/inventory.*; python -m pytest --accelshard -n 2'
    assert "7 passed" in machine.call(*wrapper, "sh", "-c", forget).stdout
    assert workers(machine) == {"0": 1, "1": 1}


@pytest.mark.oldest
def test_merely_installing_the_plugin_changes_no_run(machine):
    machine.autoload_plugins()
    variables = {"TEST_TOTAL_SHARDS": "2", "TEST_SHARD_INDEX": "0", "XML_OUTPUT_FILE": "out.xml"}
    assert "7 passed" in machine.simulate("1xh100").call("pytest", **variables).stdout
    assert not machine.state.exists()
    assert not (machine.cwd / "out.xml").exists()


@pytest.fixture
def python(machine):
    machine.autoload_plugins()
    return pythons.without_accelshard(machine, machine.folder / "other")


def test_the_plugin_reaches_a_python_that_lacks_accelshard(machine, python):
    machine.nvidia({}, {})
    machine.ok("exec", "--exclusive", "--", python, "-m", "pytest", "-n", "2", "-W", "error")
    assert workers(machine) == {"0": 1, "1": 1}


def test_auto_counts_the_hosts_cores_in_such_a_python(machine, python):
    command = ["taskset", "-c", str(min(os.sched_getaffinity(0))), python, "-m", "pytest"]
    machine.simulate("2xh100").ok("exec", "--", *command, "-n", "auto")
    assert workers(machine) == {"0": 1}


def test_runs_at_once_in_such_a_python_lose_no_durations_and_no_report(machine, python):
    store = [python, "-m", "pytest", "--accelshard-store-durations"]
    runs = []
    for n in range(6):
        file = machine.write(f"test_{n}.py", "def test_it(): pass")
        arguments = [*store, file, f"--junitxml={n}.xml"]
        runs.append(machine.start("exec", "--", *arguments, XML_OUTPUT_FILE=f"bazel{n}.xml"))
    assert [run.wait() for run in runs] == [0] * 6
    recorded = json.loads((machine.cwd / ".accelshard-durations.json").read_text())
    assert recorded.keys() == {f"test_{n}.py::test_it" for n in range(6)}
    assert "test_5" in (machine.cwd / "5.xml").read_text()
    refused = machine.run("exec", "--", *store, "--accelshard-durations=/proc/d/d.json")
    assert (refused.returncode, "cannot write /proc/d/d.json" in refused.stderr) == (4, True)
