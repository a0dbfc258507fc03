"""--shard: every case runs in one job of a matrix."""

import json

import pytest

CASES = """
@pytest.mark.parametrize("n", range(16))
def test_small(n): pass
@needs(gpus=2, exclusive=True)
@pytest.mark.parametrize("n", range(3))
def test_wide(n): pass
"""


def by_shard(suite, total, *arguments):
    shards = []
    for index in range(total):
        estimates = f"estimates-{index}.json"  # each job is on a host of its own
        suite.run(f"--shard={index}/{total}", *arguments, ACCELSHARD_ESTIMATES=estimates)
        shards.append(suite.counts())
    return shards


def names_in(shards):
    return sorted(name for shard in shards for name in shard)


@pytest.mark.oldest
def test_each_case_runs_once_and_the_wide_ones_are_spread(suite, machine):
    suite.write(CASES)
    stale = {"test": "test_it.py::test_small[0]", "shard": "", "arch": "sm90", "learned": 1}
    estimates = {"version": 1, "estimates": [stale | {"seconds": 500}]}
    machine.write("estimates-1.json", json.dumps(estimates))
    shards = by_shard(suite, 2)
    assert len(names_in(shards)) == len(set(names_in(shards))) == 19
    assert all(2 in shard.values() for shard in shards)
    listed = suite.run("--shard=1/2", "--collect-only", "-q").splitlines()
    assert {line.partition("::")[2] for line in listed if "::" in line} == shards[1].keys()


def test_a_shard_whose_cases_are_all_elsewhere_passes(suite):
    suite.write("def test_only(): pass")
    assert by_shard(suite, 2) == [{"test_only": 1}, {}]
    suite.run("--shard=1/2", "-k", "nothing", status=5)


def test_each_job_can_have_a_report_of_its_own(suite, machine):
    suite.write(CASES)
    assert "warning" not in suite.run("--shard=1/2", "--junitxml=part-{shard}.xml")
    assert (machine.cwd / "part-1.xml").exists()
