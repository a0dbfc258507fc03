"""`accelshard plan` says what a run would do, and runs nothing."""

import json

import pytest

from support.machine import assert_refused
from support.recorded_suite import Suite


def planned(machine, *arguments):
    tests = json.loads(machine.ok("plan", "--json", *arguments))["tests"]
    return {test["name"].rpartition(":")[2]: test for test in tests}


@pytest.mark.every_bazel
def test_the_plan_for_bazel_is_what_a_run_does(workspace, machine):
    workspace.build_file(
        """test("plain")
        test("tagged", tags = ["gpu", "requires-gpu-nvidia:2"])
        test("ruled", tags = ["multi_gpu"])
        test("by_env", env = {"ACCELSHARD_GPUS": "2"})
        gpu_test("macro", memory = "50%")
        test("large", tags = ["requires-gpu-nvidia:8"])"""
    )
    machine.simulate("4xh100").write("accelshard.toml", "need = {targets = '//:ruled', gpus = 3}")
    plan = planned(machine, "bazel", "test", "//...")
    assert {name: test["source"] for name, test in plan.items()} == {
        "plain": "default",
        "tagged": "tags gpu requires-gpu-nvidia:2",
        "ruled": "[[need]] for //:ruled in accelshard.toml (gpus = 3)",
        "by_env": "its env (gpus = 2)",
        "macro": 'accelerator_test(gpus = 1, memory = "50%")',
        "large": "tag requires-gpu-nvidia:8",
    }
    assert (plan["large"]["gpus"], plan["macro"]["share"], plan["plain"]["seconds"]) == (
        8,
        0.5,
        None,
    )
    assert (machine.runs(), workspace.log("plain")) == ([], "")

    assert f"left out //:large: {plan.pop('large')['left_out']}" in workspace.drives("//...").output
    got = {run["label"][3:]: len(run["devices"]) for run in machine.runs()}
    assert got == {name: test["gpus"] for name, test in plan.items() if not test["left_out"]}
    assert planned(machine, "bazel", "test", "//:plain")["plain"]["seconds"] > 0


@pytest.mark.parametrize("pattern", ["//:missing", "//..."])
def test_a_bad_pattern_or_package_gives_no_plan(workspace, machine, pattern):
    workspace.build_file('test("t")')
    machine.write("broken/BUILD", "no_such_rule()")
    result = machine.run("plan", "bazel", "test", "--build_tests_only", "//:t", pattern)
    assert (bool(result.returncode), result.stdout) == (True, "")
    assert "ERROR: " in result.stderr


CASES = """
    def test_plain(): pass
    @needs(gpus=2, memory="10GiB")
    def test_marked(): pass
    @pytest.mark.multiaccelerator
    def test_jax(): pass
    @pytest.mark.gpu_2
    def test_ruled(): pass
    @needs(gpus=8)
    def test_large(): pass
    def test_excluded(): pass
    """
RULES = """need = {markers = "gpu_2", gpus = 2}
    exclude = {cases = "*test_excluded", reason = "it hangs"}"""


def test_the_plan_for_pytest_is_what_a_run_does(machine):
    suite = Suite(machine.simulate("3xh100"))
    suite.write(CASES)
    machine.write("accelshard.toml", RULES)
    report = machine.write("r.xml", "an earlier run's")
    plan = planned(machine, "pytest", "--junitxml=r.xml", "-n", "2")
    assert (suite.calls(), report.read_text()) == ([], "an earlier run's")
    assert {name: (test["source"], test["cause"]) for name, test in plan.items()} == {
        "test_plain": ("default", None),
        "test_marked": ('marker accelerator(gpus = 2, memory = "10gib")', None),
        "test_jax": ("marker multiaccelerator", None),
        "test_ruled": ("[[need]] for gpu_2 in accelshard.toml (gpus = 2)", None),
        "test_large": ("marker accelerator(gpus = 8)", "hardware"),
        "test_excluded": ("default", "choice"),
    }
    assert plan["test_excluded"]["left_out"] == "excluded: it hangs"

    suite.run()
    assert suite.counts() == {name: t["gpus"] for name, t in plan.items() if not t["left_out"]}
    assert planned(machine, "pytest")["test_jax"]["seconds"] > 0
    shards = [planned(machine, "pytest", f"--shard={index}/2") for index in (0, 1)]
    assert sorted([*shards[0], *shards[1]]) == sorted(plan)


def test_the_table(machine):
    Suite(machine.simulate("1xh100")).write(CASES)
    assert machine.ok("plan", "pytest", "-k", "plain or large").splitlines() == [
        "TEST                    GPUS  SHARE  TIME  MEMORY  NEED FROM                     LEFT OUT",
        "test_it.py::test_plain  1     3.12%  -     -       default",
        "test_it.py::test_large  8     -      -     -       marker accelerator(gpus = 8)  "
        "the test needs 8 devices, but this host has 1 that can serve it",
        "2 tests: 1 to run, 1 left out",
    ]


def test_a_suite_that_cannot_be_collected_gives_no_plan(machine):
    Suite(machine).write("import missing")
    result = machine.run("plan", "pytest")
    assert (result.returncode, result.stdout) == (2, "")
    assert "No module named 'missing'" in result.stderr
    assert_refused(machine.run("plan", "bazel", "build"), "accelshard bazel test")
