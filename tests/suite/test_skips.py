"""A case that skips itself is tried again with every device."""

import pytest

from support.recorded_suite import FAILS_ON_SKIPS

TRIES = """
@pytest.hookimpl(tryfirst=True)
def pytest_runtest_logstart(nodeid):
    is_whole = "XLA_PYTHON_CLIENT_PREALLOCATE" not in os.environ
    line = f"{nodeid.split('::')[1]} {len(DEVICES)}{'!' * is_whole}"
    if WORKER: print(line, file=open("tries", "a"))
"""
FEW = "few = pytest.mark.skipif(len(DEVICES) < 4, reason='too few')\n"


def tries(machine):
    """Gives the number of devices of each case's tries, with ! where they were whole."""
    found = {}
    for line in (machine.cwd / "tries").read_text().splitlines():
        name, devices = line.split()
        found[name] = f"{found.get(name, '')} {devices}".strip()
    return found


@pytest.mark.oldest
def test_what_each_skip_is_tried_again_on(suite, machine):
    suite.conftest(TRIES)
    suite.write("""
        def is_whole(): return "XLA_PYTHON_CLIENT_PREALLOCATE" not in os.environ
        def test_count(): len(DEVICES) == 4 or pytest.skip("too few")
        def test_always(): pytest.skip("for TPUs")
        def test_memory(): is_whole() or pytest.skip("needs 60 GiB free")
        def test_both():
            len(DEVICES) == 4 or pytest.skip("too few")
            is_whole() or pytest.skip("Insufficient cuda memory")
        @pytest.mark.skip(reason="the collector knows that")
        def test_marked(): pass
        @pytest.mark.skipif(len(DEVICES) > 1, reason="for one device")
        def test_only_one(): pass
        @pytest.mark.xfail
        def test_xfail(): assert False
        @needs(gpus=0)
        def test_host(): pytest.skip("too few")
        @needs(gpus="all")
        def test_all(): pytest.skip("too few")
        @needs(gpus=2, exclusive=True)
        def test_pair(): len(DEVICES) == 4 or pytest.skip("too few")
    """)
    output = suite.run("-n", "2")
    assert tries(machine) == {
        "test_count": "1 4",
        "test_always": "1 4",
        "test_memory": "1 4!",
        "test_both": "1 4 4!",
        "test_marked": "1",
        "test_only_one": "1",
        "test_xfail": "1",
        "test_host": "0!",
        "test_all": "4",
        "test_pair": "2! 4!",
    }
    assert "5 passed, 4 skipped, 1 xfailed" in output
    *_, devices, memory = output.splitlines()
    assert devices.startswith("accelshard: 2 cases needed more devices")
    assert "write @pytest.mark.accelerator(gpus=N)" in devices
    assert memory.startswith("accelshard: 2 cases needed more memory")


def test_a_first_skip_reaches_no_report_and_fails_nothing(suite, machine):
    suite.load("rerunfailures", "xdist")
    suite.write(
        f"{FEW}@few\ndef test_marked(): pass\ndef test_late(): DEVICES[3:] or pytest.skip()"
    )
    suite.conftest(
        FAILS_ON_SKIPS
        + """
def pytest_runtest_logreport(report):
    if len(DEVICES) == 1 or not report.passed: open("seen", "w").close()
def pytest_runtest_logstart(nodeid):
    if not WORKER: os.mkdir(nodeid)
"""
    )
    assert " 2 passed in " in suite.run("-x", "-n", "1")
    assert suite.outcomes() == {"test_marked": "passed", "test_late": "passed"}
    assert not (machine.cwd / "seen").exists()


def test_retries_run_one_at_a_time_beside_the_others_with_one_session(suite):
    suite.write(
        FEW
        + """
@pytest.fixture(scope="session")
def server(): os.mkdir("server")
@few
@pytest.mark.parametrize("n", range(2))
def test_wide(n, server): os.mkdir("running"); os.rmdir("running"); os.mkdir(f"done-{n}")
def test_between(): until(lambda: os.path.exists("done-1"))
@few
def test_later(server): pass
"""
    )
    assert "4 passed" in suite.run("-n", "2", "--accelshard-shard-by=file")


def test_a_fixture_that_fails_after_the_collector_was_idle_fails_the_run(suite):
    suite.write(
        FEW
        + """
@pytest.fixture(scope="session")
def server(): yield; raise RuntimeError("it leaked")
@pytest.fixture
def signal(): yield; open("done", "w").close()
@few
def test_wide(server, signal): pass
def test_other(): until(lambda: os.path.exists("done"))
"""
    )
    output = suite.run("-n", "2", "--accelshard-shard-by=file", status=1)
    assert ("2 passed, 1 error" in output, "it leaked" in output) == (True, True)


def test_a_teardown_that_fails_after_a_first_skip_is_not_lost(suite):
    suite.write(
        FEW
        + """
@pytest.fixture(scope="module")
def checked(): yield; raise RuntimeError("the first case leaked")
def test_first(checked): pass
@few
def test_wide(): pass
"""
    )
    assert "2 passed, 1 error" in suite.run("-n", "1", status=1)


def test_tied_cases_move_together_and_a_failure_among_them_stands(suite, machine):
    suite.load("dependency")
    suite.conftest(TRIES)
    suite.write(
        FEW
        + """
STATE = []
@pytest.mark.dependency()
def test_train(): STATE.append("model")
@few
@pytest.mark.dependency(depends=["test_train"])
def test_serve(): assert STATE == ["model"]
@pytest.mark.dependency()
def test_broken(): assert False
@pytest.mark.dependency(depends=["test_broken"])
def test_after_it(): pass
"""
    )
    assert "1 failed, 2 passed, 1 skipped" in suite.run("-n", "1", status=1)
    assert tries(machine).items() >= {"test_train": "1 4", "test_broken": "1"}.items()


def test_what_a_first_skip_makes_fail_is_tried_again_too(suite):
    suite.write(
        FEW
        + """
pytestmark = pytest.mark.xdist_group("model")
STATE = []
@pytest.fixture
def checked(): yield; assert STATE
def test_train(checked): len(DEVICES) > 1 or pytest.skip("too few"); STATE.append("model")
def test_serve(): assert STATE
"""
    )
    assert " 2 passed in " in suite.run("-x")


def test_a_file_that_xdist_only_keeps_together_does_not_move(suite):
    suite.write(f"{FEW}def test_plain(): pass\n@few\ndef test_wide(): pass")
    suite.run("--dist=loadfile")
    assert suite.counts() == {"test_plain": 1, "test_wide": 4}


def test_a_subtest_that_skips_brings_its_case(suite):
    suite.write("""
        def test_it(subtests):
            for n in (1, 4):
                with subtests.test(n=n):
                    len(DEVICES) >= n or pytest.skip("too few")
                    assert n == 1
    """)
    assert "SUBFAILED" in suite.run(status=1)
