"""A run that is stopped from outside."""

import json
import os
import signal

import pytest

from support.machine import PATIENCE, eventually, is_running


def start_stuck(suite, machine, *options, stuck="time.sleep(600)"):
    suite.write(f"""
        @pytest.fixture
        def device(): yield; open("torn-down", "w").close()
        def test_good(): pass
        def test_bad(): assert False
        def test_stuck(device):
            leave_process("rank", uses_device=True)
            open("hanging", "w").close()
            {stuck}
        def test_never(): pass
    """)
    run = machine.start("pytest", "-n", "1", "--junitxml=r.xml", *options)
    eventually((machine.cwd / "hanging").exists)
    return run, [suite.ran()["test_stuck"].pid, suite.pid("rank")]


@pytest.mark.oldest
@pytest.mark.parametrize(
    ("send", "number", "status"),
    [
        (os.killpg, signal.SIGINT, 2),
        (os.kill, signal.SIGINT, 2),
        (os.killpg, signal.SIGTERM, -signal.SIGTERM),
        (os.kill, signal.SIGTERM, -signal.SIGTERM),
        (os.killpg, signal.SIGHUP, -signal.SIGHUP),
    ],
)
@pytest.mark.sampled
def test_a_signal_leaves_reports_and_no_process_or_lease(suite, machine, send, number, status):
    run, pids = start_stuck(suite, machine)
    if number == signal.SIGHUP:
        run.stdout.close()  # as the terminal has
    send(run.pid, number)
    assert run.wait(PATIENCE) == status
    assert not any(map(is_running, pids))
    assert machine.status()["leases"] == []
    assert b"Traceback" not in run.stderr.read()
    assert suite.outcomes() == {"test_good": "passed", "test_bad": "failure", "test_stuck": "error"}
    text = suite.failures()["test_stuck"]
    assert f"was still running when {number.name} stopped the run" in text
    assert "in test_stuck" in text
    last_failed = json.loads((machine.cwd / ".pytest_cache/v/cache/lastfailed").read_text())
    assert last_failed.keys() == {"test_it.py::test_bad", "test_it.py::test_stuck"}
    assert (machine.cwd / "torn-down").exists() == (number == signal.SIGINT)
    cases = [case for run in machine.runs() for case in run["cases"]]
    assert {c["label"][12:] for c in cases if c["result"] == "failed"} == {"test_bad", "test_stuck"}


def test_the_run_stops_if_accelshard_alone_is_killed(suite, machine):
    run, pids = start_stuck(suite, machine)
    run.kill()
    eventually(lambda: not (any(map(is_running, pids)) or machine.status()["leases"]))
    assert "test_never" not in suite.ran()


def test_a_second_signal_does_not_wait_for_a_worker_that_ignores_the_first(suite, machine):
    ignores = "import signal; signal.signal(2, lambda *_: open('heard', 'w')); "
    run, _ = start_stuck(suite, machine, stuck=f"{ignores}open('deaf', 'w'); time.sleep(600)")
    eventually((machine.cwd / "deaf").exists)
    os.killpg(run.pid, signal.SIGINT)
    eventually((machine.cwd / "heard").exists)
    os.kill(run.pid, signal.SIGTERM)
    assert run.wait(PATIENCE) == 2
    assert "stopped the run" in suite.failures()["test_stuck"]


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_during_collection_leaves_a_report_of_the_import_that_hung(suite, machine, send):
    suite.write("hang()")
    run = machine.start("pytest", "--junitxml=r.xml")
    eventually((machine.cwd / "hanging").exists)
    send(run.pid, signal.SIGTERM)
    assert run.wait(PATIENCE) == -signal.SIGTERM
    [text] = suite.failures().values()
    assert ("collection was still running" in text, "in hang\n" in text) == (True, True)


def test_a_run_that_is_stopped_between_cases_leaves_no_green_report(suite):
    suite.write("@needs(gpus=2)\ndef test_a(): pass\n@needs(gpus=3)\ndef test_b(): pass")
    suite.conftest("def pytest_runtest_logfinish(): WORKER or os.kill(os.getpid(), 15)")
    suite.run("-n", "0", status=2)
    assert "it was stopped (SIGTERM)" in suite.failures()["run"]


def test_a_conftests_handler_that_exits_stops_the_run_as_ctrl_c_does(suite, machine):
    suite.conftest("WORKER or __import__('signal').signal(15, lambda *_: sys.exit(1))")
    run, _ = start_stuck(suite, machine)
    os.kill(run.pid, signal.SIGTERM)
    output = run.communicate(timeout=PATIENCE)[0].decode()
    assert run.returncode == -signal.SIGTERM
    assert ("INTERNALERROR" in output, "test_stuck" in output) == (False, True)


def test_a_signal_while_the_reports_are_written_loses_none(suite):
    suite.write("def test_it(): pass")
    suite.conftest("""
        @pytest.hookimpl(tryfirst=True)
        def pytest_sessionfinish(): WORKER or os.kill(os.getpid(), 15)
    """)
    suite.run()
    assert suite.outcomes() == {"test_it": "passed"}


def test_a_lease_lasts_as_long_as_its_worker_if_the_rest_are_killed(suite, machine):
    run, (worker, rank) = start_stuck(suite, machine, "--max-gpus=1")
    [lease] = machine.status()["leases"]
    os.kill(worker, signal.SIGSTOP)
    for pid in (run.pid, lease["pid"]):
        os.kill(pid, signal.SIGKILL)
    eventually(lambda: not is_running(lease["pid"]))
    assert len(machine.status()["leases"]) == 1
    os.kill(worker, signal.SIGKILL)
    eventually(lambda: not machine.status()["leases"])
    assert not is_running(rank)
