"""A report names pytest's cases, charges each failure to its device, and can keep to one run."""

import re

import pytest

from support.machine import assert_refused
from support.past import report, table
from support.recorded_suite import Suite

ONE_FAILS_ON_EACH_DEVICE_BUT_THE_FIRST = """
    @pytest.mark.parametrize("n", range(2))
    def test_it(n):
        meet("here", 2)
        assert MASK == "0"
"""


@pytest.fixture
def suite(machine):
    suite = Suite(machine.simulate("2xh100", slots=1))
    suite.load("xdist")
    return suite


@pytest.mark.parametrize("command", ["pytest", "exec -- python -m pytest"])
def test_a_failure_is_named_and_charged_to_its_own_device(machine, suite, command):
    suite.write(ONE_FAILS_ON_EACH_DEVICE_BUT_THE_FIRST)
    assert machine.run(*command.split(), "-n2").returncode == 1
    [case] = [name for name, call in suite.ran().items() if call.devices == ["1"]]
    document = report(machine, "--run", "last")
    assert (document["failures"], [d["failures"] for d in document["devices"]]) == (1, [0, 1])
    [row] = table(machine, "Failed")
    assert re.fullmatch(rf"test_it.py::{re.escape(case)} \(pytest gw\d\)", row["Test"])
    assert row["On"] == "nvidia:1"
    assert sorted(row["Result"] for row in table(machine, "Slowest")) == ["failed", "passed"]


def test_a_pytest_that_fails_with_no_failed_case_is_still_a_failure(machine, suite):
    suite.write("def test_it(): pass")
    assert machine.run("exec", "--", "sh", "-c", "pytest -p accelshard && exit 1").returncode == 1
    assert (report(machine)["failures"], len(machine.runs()[0]["cases"])) == (1, 1)
    assert [row["Result"] for row in table(machine, "Failed")] == ["exit 1"]


@pytest.mark.parametrize("command", ["pytest", "exec -- pytest"])
def test_a_case_that_crashes_its_worker_is_named(machine, suite, command):
    suite.write("def test_crash(): os._exit(3)")
    assert machine.run(*command.split(), "-n1").returncode == 1
    assert table(machine, "Failed")[0]["Test"].startswith("test_it.py::test_crash (")


@pytest.mark.parametrize(
    ("marker", "outer"), [("@needs(gpus=0)", []), ("", ["exec", "--", "accelshard"])]
)
def test_a_run_that_failed_with_no_failed_lease_says_so(machine, suite, marker, outer):
    suite.write(f"{marker}\ndef test_it(): assert False")
    assert machine.run(*outer, "pytest").returncode == 1
    assert re.search(r"Run \w+ failed with exit 1\. ", machine.ok("report", "--run", "last"))
    assert table(machine, "Runs", "--run", "last")[0]["Result"] == "failed with exit 1"


def test_a_case_that_crashed_counts_in_the_review(machine, suite):
    suite.write("def test_crash(): time.sleep(1); os._exit(3)\ndef test_quick(): pass")
    suite.run("-n2", status=1)
    assert report(machine)["review"]["limit"] == "the longest test, test_it.py::test_crash"


def test_of_many_cases_the_longest_and_the_failed_are_kept(machine, suite):
    suite.write(
        """
        @pytest.mark.parametrize("n", range(300))
        def test_it(n): assert n != 250
        def test_long(): time.sleep(0.5)
        """
    )
    machine.run("exec", "--", "sh", "-c", "sleep 600 >&- 2>&- & pytest -p accelshard")
    [run] = report(machine)["runs"]
    kept = {case["label"].partition("::")[2]: case["result"] for case in run["cases"]}
    assert (kept["test_it[250]"], kept["test_long"], len(kept) <= 51) == ("failed", "passed", True)
    [row] = table(machine, "Leaked processes")
    assert row["Test"].startswith("test_it.py::test_it[250] and 300 other cases")


@pytest.mark.parametrize(
    "conftest",
    [
        """
        from unittest import mock
        def pytest_runtestloop(): mock.patch("time.clock_gettime", side_effect=[]).start()
        """,
        """
        from unittest import mock
        def pytest_runtest_teardown(): mock.patch("builtins.open", mock.mock_open()).start()
        """,
        """
        @pytest.hookimpl(hookwrapper=True)
        def pytest_runtest_makereport(item): (yield).get_result().node = item.name
        """,
    ],
)
def test_recording_the_cases_fails_no_suite(machine, suite, conftest):
    suite.write("def test_it(): pass")
    suite.conftest(conftest)
    assert "1 passed" in machine.ok("exec", "--", "pytest", "-pno:cacheprovider")


def test_a_frozen_clock_leaves_a_case_inside_its_lease(machine, suite):
    suite.write(
        """
        import freezegun
        def test_it(): freezegun.freeze_time("2001-01-01").start()
        """
    )
    machine.ok("exec", "--", "pytest")
    [run] = report(machine)["runs"]
    [case] = run["cases"]
    assert 0 <= case["started"] - run["started"] <= run["seconds"] - case["seconds"] + 0.001


@pytest.mark.parametrize("command", ["pytest", "exec -- pytest -n2", "exec --shards 2 -- pytest"])
def test_the_last_run_is_that_of_this_folder_whole(machine, suite, command):
    suite.write("def test_a(): pass\ndef test_b(): pass")
    machine.ok("exec", "--label", "earlier", "--", "true")
    machine.ok(*command.split())
    elsewhere = ["sh", "-c", "cd .. && accelshard exec --label colleague -- true"]
    assert machine.call(*elsewhere).returncode == 0
    everything, last = machine.runs(), report(machine, "--run", " Last")["runs"]
    assert last == everything[1:-1]
    assert report(machine, "--run", last[0]["run"].upper())["runs"] == last
    assert [row["Leases"] for row in table(machine, "Runs")] == ["1", str(len(last)), "1"]
    assert "colleague" not in machine.ok("report", "--run", "last", "--format", "html")


def test_a_run_that_leased_nothing_is_not_taken_for_the_one_before(machine, suite):
    assert_refused(machine.run("report", "--run", "last"), "no run in this folder")
    suite.write("def test_it(): pass")
    suite.run()
    suite.run("--no-such-option", status=4)
    assert report(machine, "--run", "last")["runs"] == []
    assert_refused(machine.run("report", "--run", ""), "not in this host's history")
