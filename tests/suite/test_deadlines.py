"""Cases that hang."""

import pytest

from support.machine import assert_refused, eventually, is_running


@pytest.mark.oldest
def test_a_case_past_its_deadline_fails_with_its_stacks_and_the_rest_run(suite):
    suite.write("""
        @pytest.fixture(scope="session")
        def server(): leave_process("server")
        @pytest.fixture
        def broker(): leave_process("broker")
        def test_hangs(server, broker):
            __import__("signal").signal(15, __import__("signal").SIG_IGN)  # as will the rank
            leave_process("rank")
            print("all-" + "reduce")
            hang()
        def test_next():
            assert is_running("server") and is_running("broker") and not is_running("rank")
            for name in ("server", "broker"): os.kill(int(open(name).read()), 9)
    """)
    assert "1 failed, 1 passed" in suite.run("-n", "1", "--case-timeout", "3s", status=1)
    text = suite.failures()["test_hangs"]
    assert "outlasted the --case-timeout of 3.0 s" in text
    assert ("in hang\n" in text, "all-reduce" in text) == (True, True)
    assert not is_running(suite.ran()["test_hangs"].pid)


def test_a_case_that_returns_once_it_is_signalled_still_fails_with_its_output(suite):
    suite.write("""
        def test_waits():
            print("all-" + "reduce")
            __import__("ctypes").PyDLL(None).pause()
    """)
    suite.run("-n", "1", "--case-timeout", "2s", status=1)
    assert "all-reduce" in suite.failures()["test_waits"]


def test_pytest_timeouts_limit_is_kept_where_it_cannot_act(suite):
    suite.load("pytest_timeout")
    suite.write("""
        @pytest.fixture
        def ranks(): yield; hang()
        @pytest.fixture
        def slow(): yield; time.sleep(7)
        @pytest.mark.timeout(1)
        def test_native(): hang()
        @pytest.mark.timeout(1)
        def test_teardown(ranks): assert False
        @pytest.mark.timeout(1, method="thread")
        def test_thread(): print("step " + "7"); time.sleep(600)
        @pytest.mark.timeout(1, func_only=True)
        def test_untimed_teardown(slow): pass
        @pytest.mark.timeout(1, func_only=True)
        def test_failed(slow): assert False
        @pytest.mark.timeout(1)
        @pytest.mark.xfail
        def test_known(slow): time.sleep(600)
    """)
    output = suite.run("-n", "6", "--accelshard-shard-by=case", status=1)
    failures = suite.failures()
    assert failures.keys() == {"test_native", "test_teardown", "test_thread", "test_failed"}
    assert ("test_failed outlasted" in output, "test_known outlasted" in output) == (False, False)
    assert "outlasted the timeout of 1.0 s" in failures["test_native"]
    assert all(words in failures["test_thread"] for words in ("Timeout", "step 7", "time.sleep"))


def test_neither_the_check_after_a_failure_nor_the_pause_before_a_rerun_is_the_cases_time(suite):
    suite.load("xdist", "rerunfailures")
    suite.write("""
        import types
        cuda = types.SimpleNamespace(is_initialized=lambda: True, synchronize=lambda: time.sleep(4))
        @pytest.mark.xfail
        def test_leaves_a_long_kernel():
            sys.modules["torch"] = types.SimpleNamespace(cuda=cuda)
            assert False
        @pytest.mark.flaky(reruns=1, reruns_delay=4)
        def test_flaky():
            if not os.path.exists("tried"): open("tried", "w").close(); assert False
    """)
    output = suite.run("-n", "2", "--accelshard-shard-by=case", "--case-timeout=2")
    assert "1 passed, 1 xfailed, 1 rerun" in output
    assert len({call.pid for call in suite.calls() if call.name == "test_flaky"}) == 1


def test_a_rerun_has_a_deadline_too_and_none_follows_a_hang(suite):
    suite.load("xdist", "rerunfailures", "pytest_timeout")
    suite.write("""
        @pytest.mark.timeout(1)
        def test_it():
            if os.path.exists("tried"): hang()
            open("tried", "w").close()
            assert False
    """)
    assert "outlasted the timeout" in suite.run("--reruns=3", status=1)
    assert len(suite.calls()) == 2


def test_a_fixture_that_hangs_after_its_workers_last_case_is_ended(suite):
    suite.write("""
        @pytest.fixture(scope="session")
        def engine(): yield; hang()
        @needs(gpus=4)
        def test_it(engine): pass
    """)
    assert "outlasted the --case-timeout" in suite.run("--case-timeout=2", status=1)


def test_a_later_worker_that_hangs_as_it_starts_is_ended(suite):
    suite.write("def test_it(): pass")
    suite.conftest("""
        from accelshard.pytest_plugin.suite import containment
        containment._SECONDS_TO_LEAVE = containment._SLOWER_STARTS = 0
        if WORKER == "gw0": hang()
    """)
    assert "that a worker is given to start" in suite.run("-n1", "--case-timeout=5", status=1)


def test_a_deadline_that_is_no_time_is_refused(suite, machine):
    assert_refused(machine.run("pytest", "--case-timeout", "soon"), "--case-timeout", "5m")


def test_a_long_case_is_named_and_status_shows_it(suite, machine):
    suite.write("def test_long(): until(lambda: os.path.exists('seen'))")
    suite.conftest("""
        from accelshard.pytest_plugin.suite import containment
        containment.FIRST_NAMED = 0
    """)
    run = machine.start("pytest", "--max-gpus=1", "-n", "1")
    eventually(lambda: "test_it.py::test_long" in machine.ok("status", COLUMNS="200"))
    cases = [lease["case"] for lease in machine.status()["leases"]]
    assert list(filter(None, cases)) == ["test_it.py::test_long"]
    public = [file for file in machine.state.glob("lease.*.*.*") if file.stat().st_mode & 0o044]
    assert public
    assert not any("test_long" in file.read_text() for file in public)
    machine.write("seen", "")
    assert run.communicate()[0].count(b"test_it.py::test_long has run for") == 1
