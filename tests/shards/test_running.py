"""`accelshard exec --shards`."""

import os
import pty
import re
import signal
from xml.etree import ElementTree

import pytest

from support import suites
from support.machine import ACCELSHARD, PATIENCE, assert_refused, eventually
from support.suites import cases_in

SPEAKS_PROTOCOL = 'touch "$TEST_SHARD_STATUS_FILE"; '


@pytest.fixture(autouse=True)
def _two_gpus(machine):
    machine.simulate("2xh100", slots=1)


@pytest.mark.parametrize(
    ("framework", "shards"), [("googletest", 3), ("absltest", 2), ("pytest", 3), ("pytest", 9)]
)
def test_shards_run_each_case_once_and_give_one_junit_file(machine, googletest, framework, shards):
    machine.write("test_suite.py", suites.PYTEST_SUITE)
    machine.write("absl_suite.py", suites.ABSLTEST_SUITE)
    command, cases = {
        "googletest": ([googletest], suites.GOOGLETEST_CASES),
        "absltest": (["python", "absl_suite.py"], suites.ABSLTEST_CASES),
        "pytest": (["pytest", "-s"], suites.PYTEST_CASES),
    }[framework]
    ours = ["--junit-xml", "out/all.xml", "--", *command]
    own = {"googletest": "--gtest_output=xml:", "absltest": "--xml_output_file="}.get(framework)
    words = ["--", *command, f"{own}out/all.xml"] if own else ours
    output = machine.ok("exec", "--shards", shards, *words)
    assert cases_in(output) == cases
    report = ElementTree.parse(machine.cwd / "out/all.xml").getroot()
    assert len(list(report.iter("testcase"))) == int(report.get("tests")) == len(cases)
    assert len(machine.runs()) == shards


def test_output_is_kept_whole_and_failures_come_last(machine):
    script = SPEAKS_PROTOCOL + 'n=$TEST_SHARD_INDEX; echo "a$n"; echo "b$n" >&2; exit $((7 * !n))'
    result = machine.run("exec", "--shards=3", "--junit-xml=all.xml", "--", "sh", "-c", script)
    lines = re.findall(r"^[ab]\d", result.stdout, re.MULTILINE)
    assert " ".join(lines) in ("a1 b1 a2 b2 a0 b0", "a2 b2 a1 b1 a0 b0")
    assert result.returncode == 7
    assert result.stderr.endswith("3 shards: 2 passed, 1 failed\n")
    assert "\x1b" not in result.stderr
    assert ElementTree.parse(machine.cwd / "all.xml").find(".//error").get("message") == "exit 7"


def test_a_terminal_shows_live_progress(machine):
    controller, terminal = pty.openpty()
    command = f"exec {ACCELSHARD} exec --shards 2 -- sh -c '{SPEAKS_PROTOCOL}sleep 600'"
    machine.spawn("sh", "-c", f"{command} 2>{os.ttyname(terminal)}", TERM="xterm")
    seen = b""
    while b"\x1b[2K" not in seen:  # the line is drawn again
        seen += os.read(controller, 4096)
    assert b"0/2" in seen
    os.close(controller)
    os.close(terminal)


def test_auto_fills_the_slots(machine):
    machine.write("accelshard.toml", "jobs = 8")
    script = SPEAKS_PROTOCOL + "echo of $TEST_TOTAL_SHARDS"
    assert machine.ok("exec", "--shards", "auto", "--", "sh", "-c", script).count("of 2\n") == 2


@pytest.mark.parametrize("option", ["--shards=2", "--shard=0/2"])
def test_a_program_that_ignores_the_protocol_is_an_error(machine, option):
    result = machine.run("exec", option, "--", "true")
    assert result.returncode == 125
    assert "ignores Bazel's sharding protocol" in result.stderr


@pytest.mark.oldest
def test_shards_that_collect_different_cases_are_an_error(machine):
    machine.write(
        "test_chance.py",
        """
        import os, pytest
        @pytest.mark.parametrize("n", [f"{os.environ['TEST_SHARD_INDEX']}-{n}" for n in range(4)])
        def test_it(n): pass
        """,
    )
    result = machine.run("exec", "--shards", "2", "--", "pytest")
    assert result.returncode == 125
    assert "collected different cases" in result.stderr


@pytest.mark.oldest
def test_a_shard_that_exits_early_is_no_pass(machine):
    machine.write("test_exit.py", "import os\ndef test_a(): os._exit(0)\ndef test_b(): pass")
    result = machine.run("exec", "--shards=2", "--junit-xml=all.xml", "--", "pytest")
    assert result.returncode == 1
    assert "shard 1/2 exited with 0 too early" in result.stderr
    assert ElementTree.parse(machine.cwd / "all.xml").getroot().get("errors") == "1"


def test_a_report_that_the_shards_would_share_is_pointed_out(machine):
    result = machine.run(
        "exec", "--shards=2", "--", "sh", "-c", SPEAKS_PROTOCOL, "--gtest_output=xml"
    )
    assert "overwrite each other's --gtest_output" in result.stderr


def test_shards_finish_when_nobody_reads_their_output(machine):
    run = machine.start("exec", "--shards=4", "--", "sh", "-c", SPEAKS_PROTOCOL + "echo output")
    run.stdout.close()
    assert run.wait(PATIENCE) == 0
    assert [one["status"] for one in machine.runs()] == [0] * 4


def test_under_nohup_a_hang_up_stops_nothing(machine):
    script = SPEAKS_PROTOCOL + "kill -HUP 0"
    run = machine.spawn("nohup", ACCELSHARD, "exec", "--shards=2", "--", "sh", "-c", script)
    assert run.wait(PATIENCE) == 0


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_ctrl_c_stops_running_and_waiting_shards(machine, send):
    run = machine.start("exec", "--shards", "4", "--", "sleep", "600")
    eventually(lambda: len(machine.status()["waiting"]) == 2)
    send(run.pid, signal.SIGINT)
    assert run.wait(PATIENCE) == -signal.SIGINT
    assert machine.status() == {"version": 1, "leases": [], "waiting": []}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--shards 0", "--shards: "),
        ("--shard 2/2", "from 0"),
        ("--shards 2 --shard 0/2", "not both"),
        ("--shards 2 --gpus 3", "needs 3 devices"),
        ("--junit-xml a.xml", "add --shards"),
    ],
)
def test_a_bad_request_is_refused_once(machine, options, words):
    assert_refused(machine.run("exec", *options.split(), "--", "echo"), words)
