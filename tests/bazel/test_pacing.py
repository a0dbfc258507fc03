"""When tests start under `accelshard bazel test`, and how long they may take."""

import json
import re

import pytest

from support import sysfs
from support.machine import PATIENCE, eventually


def meeting(machine, count):
    """A script that ends once so many tests have begun it."""
    shared = machine.state.parent
    return f"""mktemp {shared}/began.XXXXXX
        until test $(ls {shared}/began.* | wc -l) -ge {count}; do sleep 0.05; done"""


def test_whole_devices_go_first_and_then_the_longest(workspace, machine):
    most = 'gpus = 2, memory = "60%"'  # so no two tests run together
    workspace.build_file(
        f"""gpu_test("a_small", size = "small", {most})
        gpu_test("b_learned", size = "small", {most})
        gpu_test("c_large", size = "large", {most})
        gpu_test("d_eternal", size = "small", timeout = "eternal", {most})
        gpu_test("e_one", size = "large", exclusive = True)
        test("f_all", size = "small", tags = ["multi_gpu"])"""
    )
    learned = {"test": "//:b_learned", "shard": "", "arch": "sm90", "seconds": 100, "learned": 1}
    file = machine.write("estimates.json", json.dumps({"version": 1, "estimates": [learned]}))
    machine.simulate("2xh100").write("accelshard.toml", "jobs = 8")
    # With every test in the queue, only the ranks decide.
    holder = machine.hold("--gpus=all", "--exclusive")
    driver = machine.start("bazel", "test", "//...", ACCELSHARD_ESTIMATES=str(file))
    eventually(lambda: len(machine.status()["waiting"]) == 6)
    holder.release()
    errors = driver.communicate(timeout=PATIENCE)[1]
    assert driver.returncode == 0, errors
    runs = sorted(machine.runs(), key=lambda run: run["started"])[1:]
    assert "".join(run["label"][3] for run in runs) == "fedbca"


def test_a_wide_test_that_comes_late_waits_for_the_end(workspace, machine):
    shared = machine.state.parent
    until = f"until test -e {shared}/%s; do sleep 0.05; done"
    workspace.build_file(
        f"""genrule(name = "late", outs = ["o"], cmd = "{until % "build"}; touch $@", local = True)
        test("wide", tags = ["multi_gpu"], data = [":late"])
        [test(name) for name in ("a", "b", "c")]
        genrule(name = "later", outs = ["p"], cmd = "{until % "more"}; touch $@", local = True)
        test("z", data = [":later"])""",
        until % "end",
    )
    machine.simulate("2xh100", slots=2).write("accelshard.toml", "jobs = 4")
    driver = machine.start("bazel", "test", "//...")
    eventually(lambda: len(machine.status()["leases"]) == 3)
    (shared / "build").touch()
    eventually(lambda: machine.status()["waiting"])
    (shared / "more").touch()
    eventually(lambda: len(machine.status()["leases"]) == 4)  # no device is kept for the wide one
    (shared / "end").touch()
    assert driver.communicate(timeout=PATIENCE)[1].endswith(b"5 tests: 5 passed\n")


@pytest.mark.every_bazel
def test_tests_of_different_needs_run_side_by_side(workspace, machine):
    workspace.build_file(
        """test("pair", tags = ["requires-gpu-nvidia:2"])
        gpu_test("half", memory = "50%")
        test("slot", tags = ["gpu"])
        test("cpu", tags = ["no_gpu"])""",
        meeting(machine, 4),
    )
    machine.simulate("3xh100").write("accelshard.toml", "jobs = 4")
    assert len(workspace.drives("--test_timeout=60", "//...").named("PASSED")) == 4


@pytest.mark.every_bazel
@pytest.mark.parametrize(
    ("jobs", "flags", "tags"),
    [(1, [], []), (4, ["--local_test_jobs=1"], []), (4, [], ["resources:board:2"])],
)
@pytest.mark.sampled
def test_the_job_count_and_resource_tags_make_tests_take_turns(
    workspace, machine, jobs, flags, tags
):
    busy = machine.state.parent / "busy"
    # No event says that Bazel has chosen not to start a test.
    alone = f"mkdir {busy} && sleep 1 && rmdir {busy}"
    tests = f'[gpu_test("t%d" % n, memory = "%dG" % n, tags = {tags}) for n in (1, 2, 3)]'
    workspace.build_file(tests, alone)
    machine.simulate("1xh100").write("accelshard.toml", f"jobs = {jobs}")
    workspace.drives("--local_resources=board=3", *flags, "//...")


@pytest.mark.parametrize("configuration", ["", "jobs = 32"])
def test_jaxs_multi_gpu_tests_run_eight_at_a_time(workspace, machine, configuration):
    tests = '[test("t%d" % n, tags = ["multiaccelerator"]) for n in range(10)]'
    workspace.build_file(tests, meeting(machine, 8))
    machine.simulate("2xh100").write("accelshard.toml", configuration)
    workspace.drives("--preset=jax", "--test_timeout=60", "//...")
    assert "leased 1/8 of nvidia:0, nvidia:1" in workspace.log("t0")


@pytest.mark.every_bazel
def test_the_default_jobs_of_a_generated_file_cap_nothing(workspace, machine):
    workspace.build_file('[test("t%d" % n) for n in range(5)]', meeting(machine, 5))
    sysfs.put(machine.sysroot / "sys/fs/cgroup/cpu.max", "100000 100000")
    machine.simulate("1xh100").write("accelshard.toml", "jobs = 3")
    workspace.generate()
    workspace.drives("--local_test_jobs=5", "--test_timeout=60", "//...")
    assert "your --jobs lowers that to 2" in workspace.drives("--jobs=2", "//...").output


def test_a_test_tagged_exclusive_gets_a_whole_device(workspace, machine):
    workspace.build_file('test("alone", tags = ["gpu", "exclusive"])\ntest("other")')
    machine.simulate("2xh100")
    workspace.drives("//...")
    assert "leased all of nvidia:0 " in workspace.log("alone")


@pytest.mark.every_bazel
def test_waiting_spends_no_timeout_and_is_not_learned(workspace, machine):
    workspace.build_file('test("sharded", shard_count = 2)', "touch $TEST_SHARD_STATUS_FILE; env")
    holder = machine.simulate("1xh100").hold("--exclusive")
    driver = machine.start("bazel", "test", "--test_timeout=3", "//:sharded")
    eventually(lambda: len(waiting := machine.status()["waiting"]) == 2 and waiting)
    machine.run("exec", "--wait=4", "--", "true")  # so the tests have waited past their timeout
    holder.release()
    errors = driver.communicate(timeout=PATIENCE)[1].decode()
    assert driver.returncode == 0, errors
    assert "\nTEST_TIMEOUT=3\n" in workspace.log("sharded")
    ran, waited = re.search(r"PASSED //:sharded in (\S+) s.*waited (\S+) s", errors).groups()
    assert float(ran) < 3 < float(waited)
    [file] = machine.folder.glob("cache/accelshard/estimates/*")
    learned = json.loads(file.read_text())["estimates"]
    assert {(each["test"], each["shard"], each["arch"]) for each in learned} == {
        ("//:sharded", "0/2", "sm90"),
        ("//:sharded", "1/2", "sm90"),
    }
    assert all(each["seconds"] < 3 for each in learned)


@pytest.mark.parametrize(
    ("flags", "expected"), [([], "60 900"), (["--test_timeout=70,-1,-1,5"], "70 900")]
)
def test_a_test_sees_the_timeout_that_bazel_would_give_it(workspace, machine, flags, expected):
    workspace.build_file(
        'test("a", size = "small")\ntest("b", size = "small", timeout = "long", tags = ["no_gpu"])',
        "echo mask=$TEST_TIMEOUT",
    )
    machine.simulate("1xh100")
    workspace.drives(*flags, "//...")
    assert f"{workspace.mask('a')} {workspace.mask('b')}" == expected


@pytest.mark.every_bazel
def test_a_test_that_never_ends_times_out_whatever_it_does_on_sigterm(workspace, machine):
    workspace.build_file(
        """test("polite", args = ["'echo cleaned up; exit 0'"])
        test("deaf", args = ["true"])
        test("cpu", args = ["-"], tags = ["no_gpu"])""",
        'trap "$1" TERM; while :; do sleep 1; done',
    )
    machine.simulate("1xh100").write("accelshard.toml", "jobs = 3")
    outcome = workspace.drive("--test_timeout=2", "--local_termination_grace_seconds=2", "//...")
    assert outcome.status == 3
    assert "accelshard: TIMEOUT //:deaf in " in outcome.output
    assert outcome.output.endswith("accelshard: 3 tests: 3 timed out\n")
    assert "cleaned up" in workspace.log("polite")
    assert not machine.status()["leases"]


def test_a_second_command_in_one_workspace_waits_for_the_first(workspace, machine):
    workspace.build_file('test("a")\ntest("b", tags = ["multi_gpu"])')
    holder = machine.simulate("2xh100").hold("--gpus=all", "--exclusive")
    drivers = [machine.start("bazel", "test", label) for label in ("//:a", "//:b")]
    eventually(lambda: machine.status()["waiting"])
    holder.release()
    for driver in drivers:
        errors = driver.communicate(timeout=PATIENCE)[1].decode()
        assert errors.endswith("accelshard: 1 test: 1 passed\n")
    assert workspace.mask("b") == "0,1"


def test_a_damaged_estimates_file_costs_nothing(workspace, machine):
    workspace.build_file('test("t")')
    file = machine.simulate("1xh100").write("estimates.json", '{"version": 1, "estim')
    outcome = workspace.drives("//:t", ACCELSHARD_ESTIMATES=str(file))
    assert "going on without estimates" in outcome.output
    assert [each["test"] for each in json.loads(file.read_text())["estimates"]] == ["//:t"]
