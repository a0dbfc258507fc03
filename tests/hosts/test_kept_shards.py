"""`exec --shard --results`, and the example workflow."""

import os
import re
import shutil
import signal

import pytest
import yaml

from support import suites
from support.junit_schema import parse_valid
from support.machine import ROOT, eventually
from support.suites import outcomes_in


@pytest.fixture(autouse=True)
def _two_gpus(machine):
    machine.simulate("2xh100").load_plugins()


def run_shard(machine, index, *command, **variables):
    return machine.run("exec", f"--shard={index}/2", "--results=r", "--", *command, **variables)


@pytest.mark.oldest
def test_pytest_shards_may_differ_in_workers_and_in_their_own_files(machine):
    machine.write("test_suite.py", suites.PYTEST_SUITE)
    machine.write("conftest.py", "def pytest_addoption(parser): parser.addoption('--out')")
    run_shard(machine, 0, "pytest", "--out=out-{shard}", "-n2")
    run_shard(machine, 1, "pytest", "--collect-only")
    assert "shard 1/2 is missing" in machine.run("merge", "r").stderr
    run_shard(machine, 1, "pytest", "--out=out-{shard}", "-v")
    machine.ok("merge", "r", "--junit-xml=all.xml")
    places = [each.text for each in parse_valid(machine.cwd / "all.xml").iter("system-out")]
    assert len(places) == len(suites.PYTEST_CASES)
    assert all(re.match(r"accelshard: ran on nvidia:\d of \S+$", place) for place in places)


def test_a_scripts_pytests_are_kept_apart_unless_one_retries(machine):
    machine.write(
        "test_x.py",
        """
        import os
        def test_a(): assert os.environ["BACKEND"] != "bad"
        def test_b(): os.path.exists("once") or (open("once", "w"), os._exit(0))
        """,
    )
    script = "export BACKEND=bad; pytest || true; BACKEND=good pytest"
    machine.write("once", "")
    assert run_shard(machine, 1, "sh", "-c", script).returncode == 0
    assert run_shard(machine, 0, "sh", "-c", script).returncode == 0
    result = machine.run("merge", "r")
    assert (result.returncode, "3 passed, 1 failed" in result.stderr) == (1, True)
    shutil.rmtree(machine.cwd / "r")
    (machine.cwd / "once").unlink()
    command = ["exec", "--shard=0/1", "--results=r", "--", "sh", "-c"]
    machine.ok(*command, "pytest -k b; pytest -k b", BACKEND="good")
    assert "1 case from 1 job on 1 host: 1 passed" in machine.run("merge", "r").stderr
    shutil.rmtree(machine.cwd / "r")
    machine.run(*command, "pytest -k a; exit 7", BACKEND="bad")
    assert "outside any case: it ended with exit 7" in machine.run("merge", "r").stderr


def test_googletests_cases_are_kept_after_a_crash_and_replaced_by_a_retry(machine, googletest):
    command = [
        "sh",
        "-c",
        f'test -e fine || export ABORT_IN=ScanTest.Max; exec {googletest} "$@"',
        "-",
    ]
    run_shard(machine, 0, "sh", "-c", "kill $$")  # before it has shown what it is
    for index in range(2):
        run_shard(machine, index, *command)
    result = machine.run("merge", "r")
    assert (result.returncode, "ERROR ScanTest.Max, on nvidia:0" in result.stdout) == (1, True)
    machine.write("fine", "")
    run_shard(machine, 1, *command, BACKEND="another")
    assert "but not in a retry" in machine.run("merge", "r").stdout
    run_shard(machine, 1, *command, SLURM_RESTART_COUNT="1")
    result = machine.run("merge", "r", "--junit-xml=all.xml")
    assert (result.returncode, "later attempt: ScanTest.Max" in result.stderr) == (0, True)
    assert outcomes_in(machine.cwd / "all.xml") == [(c, "passed") for c in suites.GOOGLETEST_CASES]
    parse_valid(machine.cwd / "all.xml")
    run_shard(machine, 0, *command, "--gtest_filter=Scan*")
    assert "different selections" in machine.run("merge", "r").stderr


def test_absltests_finished_cases_outlive_a_sigkill(machine):
    machine.write(
        "suite.py",
        suites.ABSLTEST_SUITE.replace("test_radix(self): pass", "test_radix(self): input()"),
    )
    run = machine.start("exec", "--shard=0/1", "--results=r", "--", "python", "suite.py")
    eventually(lambda: any("test_merge" in f.read_text() for f in machine.cwd.glob("r/*.journal")))
    os.killpg(run.pid, signal.SIGKILL)
    result = machine.run("merge", "r")
    assert (result.returncode, result.stderr.endswith(": 2 passed\n")) == (125, True)
    machine.ok("exec", "--shard=0/1", "--results=r", "--", "python", "suite.py", input="\n")
    machine.ok("merge", "r", "--junit-xml=all.xml")
    assert [name for name, _ in outcomes_in(machine.cwd / "all.xml")] == suites.ABSLTEST_CASES


def test_shards_of_different_builds_are_not_merged(machine):
    for index in range(2):
        machine.write("build/test", f'#!/bin/sh\ntouch "$TEST_SHARD_STATUS_FILE" # {index}', 0o755)
        run_shard(machine, index, "./build/test")
    assert "different sources (build/test)" in machine.run("merge", "r").stderr


def test_a_run_that_has_lost_its_folder_fails(machine):
    result = run_shard(machine, 0, "sh", "-c", 'touch "$TEST_SHARD_STATUS_FILE"; rm -r r')
    assert (result.returncode, "cannot keep results" in result.stderr) == (125, True)


def test_the_example_workflow_on_runners_with_checkouts_of_their_own(machine):
    jobs = yaml.safe_load((ROOT / "examples/workflows/many_hosts.yml").read_text())["jobs"]
    machine.load_no_plugins()
    machine.env |= {"GITHUB_STEP_SUMMARY": "summary.md", "PYTEST_XDIST_AUTO_NUM_WORKERS": "1"}

    def run_job(name, shard=""):
        for step in jobs[name]["steps"]:
            if step.get("run", "").startswith("accelshard"):
                result = machine.call(
                    "bash", "-ec", step["run"].replace("${{ matrix.shard }}", shard)
                )
                assert result.returncode == 0, result.stdout + result.stderr

    last = machine.cwd
    for shard in map(str, jobs["test"]["strategy"]["matrix"]["shard"]):
        machine.cwd = machine.folder / f"runner-{shard}"
        machine.write("test_suite.py", suites.PYTEST_SUITE)
        run_job("test", shard)
        shutil.copytree(machine.cwd / "results", last / f"results/results-{shard}")
    machine.cwd = last
    del machine.env["ACCELSHARD_SIMULATE"]
    run_job("verdict")
    assert len(outcomes_in(last / "report.xml")) == len(suites.PYTEST_CASES)
    assert "shard 2/3 on" in (last / "summary.md").read_text()
