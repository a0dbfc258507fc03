"""Bazel's test protocol, and recorded durations."""

import json
import sys

import pytest

from support import suites
from support.machine import PATIENCE, assert_refused
from support.suites import PYTEST_CASES, cases_in

DURATIONS = ".accelshard-durations.json"


@pytest.fixture(autouse=True)
def _suite(machine):
    machine.simulate("2xh100").write("test_suite.py", suites.PYTEST_SUITE)
    machine.env["RAN"] = str(machine.write("ran", ""))


def ran(machine):
    """The cases that have run since the last call."""
    cases = cases_in((machine.cwd / "ran").read_text())
    machine.write("ran", "")
    return cases


@pytest.mark.parametrize(
    ("test_filter", "expected"),
    [
        ("TestSort.test_radix", ["TestSort.test_radix"]),
        ("TestSort.*", ["TestSort.test_merge", "TestSort.test_radix"]),
        ("TestSort.test_radix TestSort.test_merge", ["TestSort.test_merge", "TestSort.test_radix"]),
        ("-test_plain:*.test_merge", ["TestSort.test_radix"]),
        ("test_suite.py::TestSort::test_merge", ["TestSort.test_merge"]),
        ("test_suite.py::test_plain[3]", ["test_plain[3]"]),
        ("sort and not radix", ["TestSort.test_merge"]),
    ],
)
def test_a_filter_may_be_a_name_a_node_id_or_an_expression(machine, test_filter, expected):
    machine.ok("exec", "--", "pytest", TESTBRIDGE_TEST_ONLY=test_filter)
    assert ran(machine) == expected


def test_a_filter_narrows_the_users_own_expression(machine):
    machine.ok("exec", "--", "pytest", "-k", "merge or plain", TESTBRIDGE_TEST_ONLY="TestSort")
    assert ran(machine) == ["TestSort.test_merge"]


@pytest.mark.oldest
def test_fail_fast_and_the_xml_file(machine):
    machine.write("test_suite.py", "def test_a(): assert False\ndef test_b(): assert False")
    variables = {"TESTBRIDGE_TEST_RUNNER_FAIL_FAST": "1", "XML_OUTPUT_FILE": "bazel.xml"}
    assert machine.run("exec", "--", "pytest", "--junitxml=own.xml", **variables).returncode == 1
    for name in ("bazel.xml", "own.xml"):
        assert (machine.cwd / name).read_text().count("<testcase ") == 1


@pytest.mark.parametrize("path", ["~/own.xml", "$HOME/own.xml"])
def test_the_users_own_xml_path_is_expanded_as_pytest_expands_it(machine, path):
    home = machine.cwd / "home"
    machine.ok("exec", "--", "pytest", f"--junitxml={path}", XML_OUTPUT_FILE="b", HOME=str(home))
    assert (home / "own.xml").read_text().count("<testcase ") == len(PYTEST_CASES)


@pytest.mark.oldest
@pytest.mark.parametrize(("body", "status"), [("pass", 0), ("import os; os._exit(0)", 1)])
def test_a_premature_exit_fails_the_test(machine, body, status):
    machine.write("test_suite.py", f"def test_a(): {body}")
    variables = {"BAZEL_TEST": "1", "TEST_PREMATURE_EXIT_FILE": "flag"}
    assert machine.run("exec", "--", "pytest", **variables).returncode == status
    assert not list(machine.cwd.glob("flag*"))


@pytest.mark.oldest
@pytest.mark.parametrize("workers", ["0", "2"])
def test_an_empty_shard_passes_but_an_empty_or_broken_run_does_not(machine, workers):
    command = ["exec", "--shard", "8/9", "--", "pytest", "-n", workers]
    assert machine.run(*command).returncode == 0
    assert machine.run(*command, TESTBRIDGE_TEST_ONLY="No.such").returncode == 5
    machine.write("test_broken.py", "import no_such_module")
    assert machine.run(*command).returncode not in (0, 5)


@pytest.mark.parametrize("workers", ["0", "2"])
def test_a_matrix_runs_each_case_once_whatever_the_order_or_hash_seed(machine, workers):
    machine.load_installed_plugins()  # pytest-randomly needs it, with workers
    for index in range(3):
        options = ["-n", workers, f"--randomly-seed={index}"]
        machine.ok(
            "exec", "--shard", f"{index}/3", "--", "pytest", *options, PYTHONHASHSEED=str(index)
        )
    assert ran(machine) == PYTEST_CASES


@pytest.mark.parametrize(
    ("name", "options"),
    [(DURATIONS, []), (".test_durations", []), ("d.json", ["--accelshard-durations=d.json"])],
)
def test_shards_are_balanced_by_the_durations_file(machine, name, options):
    known = {f"test_suite.py::test_plain[{n}]": 1 for n in range(4)}
    known |= {"test_suite.py::TestSort::test_radix": 30, "test_suite.py::TestSort::test_merge": 1}
    machine.write(name, json.dumps(known))
    machine.ok("exec", "--shard", "0/2", "--", "pytest", *options)
    assert ran(machine) == ["TestSort.test_radix"]


@pytest.mark.parametrize("text", ["{", '{"a": "slow"}', '{"a": NaN}', "[1]"])
def test_a_damaged_durations_file_is_an_error_that_names_it(machine, text):
    machine.write(DURATIONS, text)
    result = machine.run("exec", "--shard", "0/2", "--", "pytest")
    assert result.returncode == 4
    assert f"{DURATIONS} is not a durations file" in result.stderr


def recorded(machine):
    return len(json.loads((machine.cwd / DURATIONS).read_text()))


@pytest.mark.oldest
@pytest.mark.parametrize(
    "command",
    [
        "pytest",
        "accelshard exec -- pytest -n 2",
        "accelshard exec --shards 3 -- pytest",
    ],
)
def test_durations_are_recorded_and_earlier_ones_kept(machine, command):
    machine.write(DURATIONS, '{"elsewhere": 2}')
    assert machine.call(*command.split(), "--accelshard-store-durations").returncode == 0
    assert recorded(machine) == len(PYTEST_CASES) + 1
    assert len(list(machine.cwd.glob(f"{DURATIONS}*"))) == 1


def test_the_time_of_a_subtest_counts_once(machine):
    machine.write("test_suite.py", "def test_it(subtests):\n    with subtests.test(): pass")
    machine.write(
        "conftest.py",
        """
        import pytest
        @pytest.hookimpl(tryfirst=True)
        def pytest_runtest_logreport(report): report.duration = 5 if report.when == "call" else 1
        """,
    )
    machine.ok("exec", "--", "pytest", "--accelshard-store-durations")
    assert json.loads((machine.cwd / DURATIONS).read_text()) == {"test_suite.py::test_it": 7}


def test_a_shard_leaves_the_file_alone_until_the_parts_are_merged(machine):
    machine.write(DURATIONS, "{}")
    assert_refused(machine.run("merge-durations"), "no recorded durations")
    for index in range(2):
        machine.ok("exec", "--shard", f"{index}/2", "--", "pytest", "--accelshard-store-durations")
    assert recorded(machine) == 0
    machine.ok("merge-durations")
    assert recorded(machine) == len(PYTEST_CASES)


@pytest.mark.parametrize("other", ["pytest-bazel", "pytest-shard"])
def test_the_plugin_stands_down_where_another_is_sharding(machine, other):
    machine.load_installed_plugins()
    for index in "01":
        shard = {"TEST_SHARD_INDEX": index, "TEST_TOTAL_SHARDS": "2", "BAZEL_TEST": "1"}
        command = ["-m", "pytest", f"--shard-id={index}", "--num-shards=2"]
        if other == "pytest-bazel":
            command = ["-c", "import pytest_bazel; pytest_bazel.main()"]
        machine.ok(sys.executable, *command, **shard, TEST_SHARD_STATUS_FILE="status")
    assert ran(machine) == PYTEST_CASES


@pytest.mark.parametrize(
    "start", ["subprocess.call(['pytest', 'test_suite.py'])", "pytest.main(['test_suite.py'])"]
)
def test_a_pytest_that_a_test_starts_is_not_sharded_again(machine, start):
    machine.load_installed_plugins()
    machine.write("test_outer.py", f"import pytest, subprocess\ndef test_it(): assert {start} == 0")
    machine.ok("exec", "--shards", "2", "--", "pytest", "test_outer.py")
    assert ran(machine) == PYTEST_CASES


def test_nor_is_a_pytest_that_another_frameworks_test_starts(machine):
    machine.load_installed_plugins()
    machine.write(
        "outer.py",
        """
        import subprocess
        from absl.testing import absltest
        class Outer(absltest.TestCase):
            def test_it(self): subprocess.check_call(["pytest"])
        absltest.main()
        """,
    )
    machine.ok("exec", "--shards", "2", "--", "python", "outer.py")
    assert ran(machine) == PYTEST_CASES


def test_each_pytest_of_one_script_is_sharded(machine):
    machine.load_installed_plugins()
    machine.ok("exec", "--shards", "2", "--", "sh", "-c", "pytest -k plain && pytest -k sort")
    assert ran(machine) == PYTEST_CASES


@pytest.mark.parametrize("workers", ["0", "1"])
def test_durations_survive_a_frozen_clock(machine, workers):
    machine.write(
        "test_suite.py",
        """
        import freezegun, pytest, time
        @pytest.fixture(scope="module")
        def frozen():
            with freezegun.freeze_time("2024-03-01"): yield
        def test_first(frozen): pass
        def test_sleeps(frozen): time.sleep(0.05)
        def test_last(frozen): pass
        """,
    )
    machine.ok("exec", "--", "pytest", "-n", workers, "--accelshard-store-durations")
    figures = json.loads((machine.cwd / DURATIONS).read_text())
    assert [0 < seconds < PATIENCE for seconds in figures.values()] == [True] * 3
    assert figures["test_suite.py::test_sleeps"] >= 0.05


def test_figures_that_a_frozen_clock_spoilt_count_as_unknown(machine):
    spoilt = {"test_suite.py::test_plain[0]": 1709251200.1, "test_suite.py::test_plain[1]": -1.7e9}
    machine.write(DURATIONS, json.dumps(spoilt))
    machine.ok("exec", "--shards=2", "--", "pytest")
    assert ran(machine) == PYTEST_CASES


@pytest.mark.parametrize("options", [[], ["--shards=2"]])
@pytest.mark.parametrize("name", [DURATIONS, ".test_durations"])
def test_a_skipped_case_keeps_its_figure(machine, options, name):
    machine.write(
        "test_suite.py",
        """
        import pytest
        @pytest.mark.accelerator(gpus=2)
        def test_marked(): pass
        def test_inside(): pytest.skip()
        def test_new(): pytest.skip()
        def test_ran(): pytest.xfail()
        """,
    )
    old = {f"test_suite.py::test_{case}": 900 for case in ("marked", "inside", "ran")}
    machine.write(name, json.dumps(old))
    machine.ok("exec", *options, "--", "pytest", "--accelshard-store-durations")
    figures = json.loads((machine.cwd / DURATIONS).read_text())
    assert figures.pop("test_suite.py::test_ran") < 900
    assert list(figures.values()) == [900, 900, 0]
