"""Cases that get a process of their own."""

import pytest

from support.machine import assert_refused


@pytest.mark.oldest
def test_each_such_case_has_a_process_that_is_no_fork(suite, machine):
    machine.write("accelshard.toml", '[[need]]\ncases = ["*test_ruled*"]\nfresh_process = true')
    suite.write("""
        IMPORTED_IN = os.getpid()
        @pytest.fixture(autouse=True)
        def unforked(): assert os.getpid() == IMPORTED_IN
        def test_plain(): pass
        @needs(fresh_process=True)
        @pytest.mark.parametrize("n", range(2))
        def test_marked(n): pass
        def test_ruled(): pass
        @needs(fresh_process=False)
        def test_ruled_out(): pass
    """)
    assert "3 cases on 50% of 1 device, each in a fresh process" in suite.run("-n", "1")
    pids = {name: call.pid for name, call in suite.ran().items()}
    assert (len(pids), len(set(pids.values()))) == (5, 4)
    assert pids["test_plain"] == pids["test_ruled_out"]


def test_it_holds_in_a_group_and_on_a_second_try(suite):
    suite.write("""
        pytestmark = pytest.mark.xdist_group("engine")
        def test_before(): pass
        @needs(fresh_process=True)
        def test_fresh():
            if len(DEVICES) < 2: pytest.skip("two are needed")
        def test_after(): pass
    """)
    assert "3 passed" in suite.run("--dist=loadgroup")
    calls = suite.calls()
    fresh = [call.pid for call in calls if call.name == "test_fresh"]
    assert [[call.pid for call in calls].count(pid) for pid in fresh] == [1, 1]


def test_it_asks_for_no_device(suite, machine):
    del machine.env["ACCELSHARD_SIMULATE"]
    machine.write("accelshard.toml", '[[need]]\nmarkers = ["slow"]\nfresh-process = true')
    suite.write(
        "@needs(fresh_process=True)\ndef test_a(): pass\n@pytest.mark.slow\ndef test_b(): pass"
    )
    assert "2 passed" in suite.run()


def test_mistakes_are_named(suite, machine):
    suite.write("@needs(fresh_process='always')\ndef test_it(): pass")
    assert "fresh_process: 'always' is not valid" in suite.run(status=1)
    machine.write("accelshard.toml", '[[need]]\ntargets = ["//a"]\nfresh_process = true')
    assert_refused(machine.run("pytest"), "one process for all its cases")


def test_ordered_cases_keep_their_order_and_run_once(suite):
    suite.load("pytest_order.plugin")
    suite.write("""
        pytestmark = needs(fresh_process=True)
        @pytest.mark.order(2)
        def test_second(): pass
        @pytest.mark.order(1)
        def test_first(): pass
    """)
    suite.run("-n", "2")
    first, second = suite.calls()
    assert (first.name, first.pid != second.pid) == ("test_first", True)
