"""Case exclusions, against real googletest and absltest."""

import re

import pytest

from support import suites
from support.suites import cases_in


@pytest.fixture(autouse=True)
def _excluding(machine):
    machine.simulate("1xmi210").write(
        "accelshard.toml",
        """
        [[exclude]]
        cases = ["SortingTest.*"]
        when = { arch = "gfx90a" }
        reason = "radix sort miscompiles"
        """,
    )


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, ["CopyTest.Peer", "ScanTest.Max", "ScanTest.Sum"]),
        ({"TESTBRIDGE_TEST_ONLY": "S*"}, ["ScanTest.Max", "ScanTest.Sum"]),
        ({"TESTBRIDGE_TEST_ONLY": "-*.Max:Copy*"}, ["ScanTest.Sum"]),
        ({"GTEST_FILTER": "*.M*", "TESTBRIDGE_TEST_ONLY": "Copy*"}, ["ScanTest.Max"]),
        ({"ACCELSHARD_SIMULATE": "1xh100"}, suites.GOOGLETEST_CASES),
    ],
)
def test_googletest_obeys_both_the_exclusion_and_the_users_filter(
    machine, googletest, variables, expected
):
    assert cases_in(machine.ok(googletest, **variables)) == expected


def test_an_argument_that_defeats_the_exclusion_is_pointed_out(machine, googletest):
    assert "overrides these exclusions" in machine.run(googletest, "--gtest_filter=*").stderr


def test_plain_absltest_runs_everything_and_the_log_claims_no_more_than_an_offer(machine):
    machine.write("suite.py", suites.ABSLTEST_SUITE)
    result = machine.run("exec", "--", "python", "suite.py")
    assert cases_in(result.stdout) == suites.ABSLTEST_CASES
    assert "exclusion offered: SortingTest.* (radix sort miscompiles)" in result.stderr
    assert "plain absltest cannot" in result.stderr


def test_jax_gets_the_users_expression_unanchored_and_ours_anchored(machine):
    seen = machine.environment(JAX_EXCLUDE_TEST_TARGETS="PmapTest.testSizeOverflow")
    names = ["PythonPmapTest.testSizeOverflow", "SortingTest.a", "LaxSortingTest.a", "SortingTests"]
    assert [name for name in names if re.search(seen["JAX_EXCLUDE_TEST_TARGETS"], name)] == names[
        :2
    ]


def test_when_is_judged_on_the_device_that_the_test_got(machine):
    machine.simulate("1xmi300x,1xmi210")
    assert "GTEST_FILTER" not in machine.environment()
    machine.hold()
    assert machine.environment()["GTEST_FILTER"] == "*-SortingTest.*"


def test_shards_on_different_devices_get_one_filter_and_lose_no_case(machine, googletest):
    machine.simulate("1xmi300x,1xmi210", slots=1)
    output = machine.ok("exec", "--shard=0/2", "--", googletest)
    machine.hold()
    output += machine.ok("exec", "--shard=1/2", "--", googletest)
    assert cases_in(output) == ["CopyTest.Peer", "ScanTest.Max", "ScanTest.Sum"]
    assert output.count("filter = *-SortingTest.*") == 2
