"""Crashes, hangs, damaged XML, cancels and -x."""

import os
import signal

import pytest

from support.machine import ACCELSHARD, PATIENCE, eventually, is_running, read_line
from support.suites import outcomes_in

pytestmark = pytest.mark.usefixtures("plugins")
SPEAKS_PROTOCOL = 'touch "$TEST_SHARD_STATUS_FILE"; '
FOUR_CASES = """
import os, time
def test_a(): pass
def test_b(): pass
def test_c(): assert False
def test_d(): {last}
"""


def reported(machine):
    return dict(pair for file in machine.cwd.glob("r-*.xml") for pair in outcomes_in(file))


@pytest.mark.parametrize(
    ("run_shards", "last"),
    [
        ("together", "os.abort()"),
        ("together", "raise KeyboardInterrupt"),
        ("matrix", "os._exit(0)"),
        ("bazel", "os._exit(0)"),
        ("bazel", "os.abort()"),
    ],
    indirect=["run_shards"],
)
def test_a_pytest_that_dies_leaves_its_results_and_names_the_case(machine, run_shards, last):
    machine.write("test_x.py", FOUR_CASES.format(last=last))
    assert any(result.returncode for result in run_shards(2, "pytest"))
    expected = {"a": "passed", "b": "passed", "c": "failure", "d": "error"}
    assert reported(machine) == {
        f"test_x.test_{name}": outcome for name, outcome in expected.items()
    }


@pytest.mark.parametrize("option", ["--shards=2", "--shard=1/2"])
@pytest.mark.parametrize("framework", ["googletest", "absltest"])
def test_so_does_another_framework(machine, googletest, option, framework):
    machine.write(
        "suite.py",
        """
        import os
        from absl.testing import absltest
        class T(absltest.TestCase):
            def test_a(self): pass
            def test_b(self): pass
            def test_c(self): pass
            def test_d(self): os.abort()
        absltest.main()
        """,
    )
    command, finished, running = {
        "googletest": ([googletest], "SortingTest.Merge", "ScanTest.Max"),
        "absltest": (["python", "suite.py"], "T.test_b", "T.test_d"),
    }[framework]
    result = machine.run("exec", option, "--junit-xml=r-.xml", "--", *command, ABORT_IN=running)
    assert (result.returncode, running in result.stdout + result.stderr) == (-signal.SIGABRT, True)
    assert (reported(machine)[finished], reported(machine)[running]) == ("passed", "error")


def test_googletests_xml_with_a_byte_that_is_not_utf_8_loses_nothing(
    machine, run_shards, googletest
):
    machine.env["FAIL_IN"] = "ScanTest.Max"
    run_shards(2, googletest)
    assert sorted(reported(machine).values()) == ["failure", *["passed"] * 4]


@pytest.mark.parametrize(
    ("xml", "expected"),
    [
        (
            '<testsuite><testcase classname="S" name="a"/><testcase classname="S" name="b">',
            {"S.a": "passed", "accelshard.shard 0/1": "error"},
        ),
        (
            '<testsuite><testcase classname="S" name="a"><failure>a < b</failure></testcase>'
            '<testcase classname="S" name="b"/></testsuite>',
            {"S.b": "passed", "accelshard.shard 0/1": "error"},
        ),
        (
            '<testsuite><testcase classname="S" name="a"><skipped>\x1b&#x1;</skipped>'
            "</testcase></testsuite>",
            {"S.a": "skipped"},
        ),
        ("nonsense", {"accelshard.shard 0/1": "error"}),
        ("", {}),
    ],
)
def test_damaged_xml_gives_its_whole_cases_and_no_invented_pass(machine, xml, expected):
    machine.write("made.xml", xml)
    script = SPEAKS_PROTOCOL + 'cp made.xml "$XML_OUTPUT_FILE"'
    result = machine.run("exec", "--shards=1", "--junit-xml=r-.xml", "--", "sh", "-c", script)
    assert reported(machine) == expected
    assert ("does not parse" in result.stderr) == ("error" in expected.values())


HANGS = """
    import signal
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    print("THE-HANG", flush=True)
    open("hanging", "w")
    time.sleep(600)
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_cancel_gives_the_output_and_the_report_before_the_shards_end(machine, number):
    machine.write(
        "test_x.py",
        FOUR_CASES.format(last=HANGS).replace("b(): pass", "b(): assert 'THE-FAILURE' == ''"),
    )
    command = f"exec {ACCELSHARD} exec --shards=2 --junit-xml=r-.xml -- pytest -s >log 2>&1"
    run, log = machine.spawn("sh", "-c", command), machine.write("log", "")
    eventually(lambda: "comes last" in log.read_text() and (machine.cwd / "hanging").exists())
    run.send_signal(number)
    eventually(lambda: "THE-FAILURE" in log.read_text() and "THE-HANG" in log.read_text())
    assert list(reported(machine).values()) == ["passed", "failure", "failure", "error"]
    assert run.poll() is None


def test_a_lone_shard_that_is_ended_as_it_hangs_names_the_case(machine):
    machine.write("test_x.py", FOUR_CASES.format(last="open('hanging', 'w'); time.sleep(600)"))
    run = machine.start("exec", "--shard=0/2", "--junit-xml=r-.xml", "--", "pytest")
    eventually((machine.cwd / "hanging").exists)
    os.killpg(run.pid, signal.SIGTERM)
    assert run.wait(PATIENCE) == -signal.SIGTERM
    assert reported(machine) == {"test_x.test_c": "failure", "test_x.test_d": "error"}


def test_a_cancel_reaches_the_shards_while_the_reader_has_stalled(machine):
    script = SPEAKS_PROTOCOL + "[ {shard} = 0 ] && exec seq 1000000; exec sleep 600"
    run = machine.start("exec", "--shards=2", "--", "sh", "-c", script)
    while "passed in" not in read_line(run.stderr):
        pass
    run.terminate()
    assert run.wait(PATIENCE) == -signal.SIGTERM
    assert machine.status()["leases"] == []


@pytest.mark.parametrize("prefix", ["", "trap '' TERM; "])
def test_no_shard_starts_and_nothing_is_left_after_the_top_process_is_killed(machine, prefix):
    (tmp := machine.folder / "tmp").mkdir()
    machine.write(
        "shard.sh", SPEAKS_PROTOCOL + "echo >> started; until [ -e go ]; do sleep .1; done"
    )
    command = f"{prefix}exec {ACCELSHARD} exec --gpus=2 --exclusive --shards=4 -- sh shard.sh"
    run = machine.spawn("sh", "-c", command, TMPDIR=str(tmp))
    waiting = eventually(lambda: len(found := machine.status()["waiting"]) == 3 and found)
    eventually((machine.cwd / "started").exists)
    run.kill()
    run.wait(PATIENCE)
    machine.write("go", "")
    eventually(lambda: not any(is_running(each["pid"]) for each in waiting))
    assert (machine.cwd / "started").read_text() == "\n"
    eventually(lambda: not list(tmp.iterdir()))


@pytest.mark.oldest
@pytest.mark.parametrize("option", ["-x", "--maxfail=1"])
def test_x_stops_the_siblings_running_and_queued(machine, option):
    machine.write(
        "test_x.py",
        """
        import os, pytest, time
        @pytest.fixture
        def role():
            try:
                os.mkdir("first")
            except FileExistsError:
                yield "hang"
                open("torn down", "w")
            else:
                yield "fail"

        @pytest.mark.parametrize("n", range(2))
        def test_it(role, n):
            if role == "hang":
                open("hanging", "w")
                time.sleep(600)
            while not os.path.exists("hanging"):
                time.sleep(0.05)
            assert False
        """,
    )
    machine.simulate("3xh100", slots=1).hold()
    result = machine.run("exec", "--shards=2", "--junit-xml=r-.xml", "--", "pytest", option)
    assert (result.returncode, "0 passed, 1 failed, 1 stopped" in result.stderr) == (1, True)
    assert sorted(reported(machine).values()) == ["failure", "skipped"]
    assert (machine.cwd / "torn down").exists()


def test_fail_fast_ends_the_queue(machine):
    script = SPEAKS_PROTOCOL + "mkdir first && exit 3; exec sleep 600"
    machine.env["TESTBRIDGE_TEST_RUNNER_FAIL_FAST"] = "1"
    result = machine.run("exec", "--gpus=2", "--exclusive", "--shards=4", "--", "sh", "-c", script)
    assert (result.returncode, "1 failed, 3 stopped" in result.stderr) == (3, True)
    assert machine.status() == {"version": 1, "leases": [], "waiting": []}
