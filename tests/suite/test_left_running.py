"""Processes that outlast their worker."""

import pytest

from support.machine import is_running


@pytest.mark.parametrize("ending", ["pass", "os._exit(1)"])
def test_one_that_uses_a_device_is_ended_before_the_lease_is_freed(suite, machine, ending):
    suite.write(f"""
        @needs(gpus=4, exclusive=True)
        def test_first():
            signal = __import__("signal")
            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # which the child inherits
            leave_process("rank", uses_device=True)
            {ending}
        def test_next(): assert os.path.exists("rank") and not is_running("rank")
    """)
    output = suite.run(status=int(ending != "pass"))
    assert suite.outcomes()["test_next"] == "passed"
    assert "ended 1 process that the test leaked: sleep" in output
    assert sum(run["leaks"] for run in machine.runs()) == 1


@pytest.mark.oldest
@pytest.mark.parametrize("ending", ["pass", "os._exit(1)"])
def test_a_server_lasts_until_the_run_ends_and_holds_no_lease(suite, ending):
    suite.write(f"""
        @needs(gpus=4, exclusive=True)
        def test_first():
            if not (pid := os.fork()):  # with all of the worker's descriptors
                time.sleep(600)
            open("server", "w").write(str(pid))
            {ending}
        def test_next(): assert is_running("server")
    """)
    suite.run(status=int(ending != "pass"))
    assert suite.outcomes()["test_next"] == "passed"
    assert not is_running(suite.pid("server"))


def test_one_that_opens_a_device_after_its_lease_has_ended_is_ended_then(suite):
    suite.write("""
        LATE = "until [ -e go ]; do sleep 0.05; done; exec sleep 600 < dev/nvidia0"
        @needs(gpus=4, exclusive=True)
        def test_first(): leave_process("late", command=["sh", "-c", LATE])
        def test_next():
            assert is_running("late")
            open("dev/nvidia0", "w").close(), open("go", "w").close()
            until(lambda: not is_running("late"))
    """)
    assert "ended 1 process that opened a device with no lease" in suite.run()


def test_under_exec_a_workers_lease_is_cleared_before_it_is_freed(suite, machine):
    machine.load_plugins()
    for name in "ab":
        suite.write("def test_it(): leave_process(WORKER, uses_device=True)", f"test_{name}.py")
    script = "pytest -n 2 && kill -0 $(cat gw0) && ! grep -qs ') [RS]' /proc/$(cat gw1)/stat"
    machine.ok("exec", "--", "sh", "-c", script)


def test_a_crash_ends_only_what_the_cases_own_fixtures_would_have(suite):
    suite.write("""
        def start(name, *command): open(name, "w").write(str(subprocess.Popen(command).pid))
        @pytest.fixture(scope="session")
        def shared(): start("shared", "sleep", "600")
        @pytest.fixture
        def helpers():
            start("server", "sleep", "600")
            start("writer", "sh", "-c", f"tail --pid={os.getpid()} -f /dev/null; sleep 1; >log")
            leave_process("daemon")
        def test_crashes(shared, helpers): os.abort()
        def test_next():
            assert os.path.exists("log") and not is_running("server")
            for name in ("shared", "daemon"):
                assert is_running(name)
                os.kill(int(open(name).read()), 9)
    """)
    assert "1 failed, 1 passed in" in suite.run("-n", "1", status=1)
