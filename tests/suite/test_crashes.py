"""Workers that die."""

import pytest

OTHERS = "@pytest.mark.parametrize('n', range(5))\ndef test_other(n): pass\n"


@pytest.mark.oldest
@pytest.mark.parametrize(
    ("death", "said"),
    [
        ("os.kill(os.getpid(), 9)", "signal 9"),
        ("os._exit(0)", "exit 0"),
    ],
)
def test_a_crashed_workers_case_is_named_and_the_rest_run(suite, machine, death, said):
    suite.write(f"def test_dies(): {death}\n{OTHERS}")
    output = suite.run("-n", "1", status=1)
    assert f"crashed while running 'test_it.py::test_dies': {said}" in output
    assert "1 failed, 5 passed" in output
    assert sorted(run["status"] for run in machine.runs()) == [0, 0, 1]


@pytest.mark.oldest
@pytest.mark.parametrize(("given", "status"), [(77, 77), (None, 2), (0, 1)])
def test_pytest_exit_stops_the_run_and_is_no_pass(suite, given, status):
    suite.write(f"def test_exits(): pytest.exit('too old a driver', returncode={given})\n{OTHERS}")
    assert "Exit: too old a driver" in suite.run("-n", "1", status=status)
    assert list(suite.ran()) == ["test_exits"]


def test_a_failure_is_reported_although_its_teardown_exits(suite):
    suite.write("""
        @pytest.fixture
        def fatal(): yield; pytest.exit("no more")
        def test_it(fatal): assert False
    """)
    assert "1 failed" in suite.run(status=2)


def test_crashes_have_no_limit_but_the_users(suite):
    suite.write("@pytest.mark.parametrize('n', range(6))\ndef test_dies(n): os._exit(1)")
    assert "6 failed" in suite.run("-n", "1", status=1)
    output = suite.run("-n", "1", "--max-worker-restart=1", status=1)
    assert "2 failed" in output
    assert "4 cases did not run: test_it.py::test_dies[2]" in output


@pytest.mark.parametrize("death", ["os._exit(0)", "1 / 0"])
def test_a_need_whose_workers_cannot_start_fails_its_cases(suite, death):
    suite.write("def test_plain(): pass\n@needs(gpus=2)\ndef test_pair(): pass")
    suite.conftest(f"if len(DEVICES) == 2: {death}")
    output = suite.run(status=1)
    assert suite.outcomes().items() >= {"test_plain": "passed", "test_pair": "error"}.items()
    assert ("ZeroDivisionError" in output) == (death == "1 / 0")


@pytest.mark.parametrize("refusal", ["pytest.exit('two GPUs wanted')", "1 / 0"])
def test_a_suite_that_does_not_start_on_one_device_runs_on_all(suite, refusal):
    suite.write(OTHERS)
    suite.conftest(f"def pytest_sessionstart(): len(DEVICES) > 1 or {refusal}")
    assert "warning: no worker starts on 50% of 1 device" in suite.run("-n", "3")
    assert list(suite.counts().values()) == [4] * 5


def test_one_worker_that_does_not_start_fails_the_run(suite):
    suite.write(OTHERS)
    suite.conftest("assert WORKER != 'gw0'")
    assert "5 passed, 1 error" in suite.run("-n", "1", status=1)


def test_a_run_in_which_no_worker_starts_fails(suite):
    suite.write("os._exit(0)")
    assert "ended before any case: exit 0" in suite.run(status=1)


def test_a_crash_after_the_last_case_fails_the_run(suite):
    suite.write("def test_it(): pass")
    suite.conftest("def pytest_sessionfinish(): WORKER and os._exit(0)")
    assert "ended after its last case" in suite.run("-n", "1", status=1)


@pytest.mark.parametrize(
    ("conftest", "said"),
    [
        ("def spoil(): __import__('atexit').register(os.abort)", "signal 6"),
        ("def spoil(): __import__('atexit').register(os._exit, 1)", "exit 1"),
        ("def pytest_unconfigure(): SPOILT and os.abort()", "signal 6"),
        ("def pytest_unconfigure(): assert not SPOILT, 'a leak'", "a leak"),
        ("def pytest_sessionfinish(session):\n if SPOILT: session.exitstatus = 1", "status to 1"),
    ],
)
@pytest.mark.sampled
def test_a_failure_as_a_worker_ends_fails_the_run_as_under_plain_pytest(suite, conftest, said):
    suite.write("import conftest\ndef test_it(): conftest.spoil()")
    suite.conftest(f"SPOILT = []\ndef spoil(): SPOILT.append(1)\n{conftest}")
    assert suite.machine.call("pytest").returncode
    output = suite.run(status=1)
    assert "a worker failed as it was ending" in output
    assert said in output


@pytest.mark.parametrize("command", [["pytest"], ["exec", "--", "pytest"]])
def test_a_clean_up_that_outlasts_execnets_patience_is_not_cut_off(suite, machine, command):
    machine.load_plugins()
    suite.write("def test_it(): pass")
    suite.conftest("""
        def pytest_unconfigure():
            if WORKER == "gw0":
                time.sleep(5.5)
                raise RuntimeError("the leak check failed")
    """)
    result = machine.run(*command, "-n", "1")
    assert (result.returncode, "the leak check failed" in result.stdout) == (1, True)


def test_a_hook_may_object_to_a_worker_that_ran_nothing(suite):
    suite.write("@needs(gpus=2)\ndef test_it(): pass")
    suite.conftest(
        """
        RAN = []
        def pytest_runtest_logreport(): RAN.append(1)
        def pytest_sessionfinish(session): session.exitstatus = int(not RAN)
        """
    )
    assert "1 passed" in suite.run()


@pytest.mark.parametrize(
    "conftest",
    [
        "os._exit(0)",
        "def pytest_sessionstart(): pytest.exit('no GPU', returncode=0)",
        "def pytest_runtest_logfinish(): WORKER or pytest.exit('enough', returncode=0)",
    ],
)
def test_a_main_process_that_exits_early_with_0_is_no_pass(suite, conftest):
    suite.write(OTHERS)
    suite.conftest(conftest)
    assert "before its cases were accounted for" in suite.run(status=125)


@pytest.mark.oldest
def test_a_crashed_cases_report_has_what_it_printed_and_where_it_was(suite):
    suite.write("""
        @pytest.fixture
        def model(): print("loading " + "weights")
        def test_earlier(): print("not " + "mine")
        def test_dies(model):
            print("step " + "7")
            os.write(2, b"kernel " + b"fault")
            os.abort()
    """)
    suite.run("-n", "1", status=1)
    text = suite.failures()["test_dies"]
    assert all(words in text for words in ("loading weights", "step 7", "kernel fault"))
    assert ("in test_dies" in text, "not mine" in text, "pluggy" in text) == (True, False, False)


def test_a_case_that_moves_after_a_crash_takes_along_what_it_depends_on(suite):
    suite.load("pytest_dependency")
    suite.write("""
        @pytest.mark.dependency()
        def test_build(): os.makedirs('built', exist_ok=True)
        @pytest.mark.dependency(depends=["test_build"])
        def test_dies(): os._exit(1)
        @pytest.mark.dependency(depends=["test_build"])
        def test_use(): pass
    """)
    assert "1 failed, 2 passed" in suite.run("-n", "1", status=1)
    assert [call.name for call in suite.calls()].count("test_dies") == 1
