"""`accelshard bazel test`."""

import json
import os
import re
import signal

import pytest

from support.bazel import Outcome
from support.machine import PATIENCE, assert_refused, eventually


def drive(machine, *arguments, **variables):
    return Outcome(machine.run("bazel", "test", *arguments, **variables))


def test_one_command_runs_the_example_and_says_what_it_left_out(workspace, machine):
    workspace.copy_example()
    outcome = drive(machine, "--simulate", "2xmi210", "//...")
    assert outcome.status == 0, outcome.output
    ran = {f"{name}_test" for name in ("untagged", "parser", "rocm", "pmap", "psum")}
    assert outcome.named("PASSED") == ran
    for line in (
        "left out //:allreduce_test: the test needs 4 devices, but this host has 2",
        "left out //:big_model_test: the test needs 1 device, but this host has none",
        "left out //:hopper_test: no device here meets the tag requires-gpu-sm90",
        "left out //:internal_test: filtered by the project's tags -no_oss",
        "left out //:sort_test: excluded: radix sort miscompiles",
    ):
        assert line in outcome.output
    assert outcome.output.endswith("accelshard: 10 tests: 5 passed, 5 left out\n")
    assert {run["label"] for run in machine.runs()} == {f"//:{n}" for n in ran - {"parser_test"}}
    assert drive(machine, "--simulate", "2xmi210", "//...").named("(cached)") == ran


def test_on_a_cpu_host_only_tests_that_need_no_gpu_run(workspace, machine):
    workspace.copy_example()
    assert drive(machine, "//...").named("PASSED") == {"untagged_test", "parser_test"}
    assert drive(machine, "//:sort_test").status == 4


def test_two_gpu_tests_run_side_by_side_and_nothing_queues(workspace, machine):
    shared = machine.state.parent
    workspace.build_file(
        """[test("pair%d" % n, tags = ["requires-gpu-nvidia:2"]) for n in range(4)]
        [test("one%d" % n, tags = ["gpu"]) for n in range(12)]
        gpu_test("wide", gpus = 4, exclusive = True)""",
        f"""case $TEST_TARGET in *pair*)
            touch {shared}/on$CUDA_VISIBLE_DEVICES
            until test -e {shared}/on0,1 -a -e {shared}/on2,3; do sleep 0.05; done
        esac""",
    )
    machine.simulate("4xh100", slots=2).write("accelshard.toml", "jobs = 64")
    outcome = drive(machine, "//...", ACCELSHARD_WAIT="0")
    assert len(outcome.named("PASSED")) == 17, outcome.output
    assert "12 tests on 1/2 of 1 device, 8 at a time" in outcome.output
    assert [len(run["devices"]) for run in machine.runs()] == [4] + [2] * 4 + [1] * 12


def test_on_a_mixed_host_each_test_goes_to_a_device_that_suits_it(workspace, machine):
    workspace.build_file(
        """test("hopper", tags = ["requires-gpu-sm90"])
        test("rocm", tags = ["requires-gpu-amd"])
        test("bare", tags = ["multi_gpu", "rocm-only"])"""
    )
    outcome = drive(machine.simulate("1xl4,1xh100,1xmi210"), "//...")
    assert outcome.named("PASSED") == {"hopper", "rocm"}
    assert workspace.mask("hopper") == "1"
    assert "amd:0" in workspace.log("rocm")


def test_a_cpu_tag_does_not_let_a_test_that_names_hardware_pass_on_the_cpu(workspace, machine):
    workspace.build_file('test("t", tags = ["no_gpu"])')
    machine.write("accelshard.toml", "[[need]]\ntargets = '//:t'\nvendor = 'nvidia'")
    outcome = drive(machine, "//:t")
    assert (outcome.status, "left out //:t" in outcome.output) == (4, True)
    assert drive(machine.simulate("1xh100"), "//:t").named("PASSED") == {"t"}
    assert workspace.mask("t") == "0"


def test_the_runs_variables_apply_on_top_of_what_tags_declare(workspace, machine):
    workspace.build_file('test("cpu", tags = ["no_gpu"])\ntest("multi", tags = ["multi_gpu"])')
    variables = {"ACCELSHARD_VENDOR": "nvidia", "ACCELSHARD_MEMORY": "1G"}
    assert drive(machine.simulate("2xh100"), "//...", **variables).status == 0
    assert (workspace.mask("cpu"), "leased all of" in workspace.log("multi")) == ("", True)


def test_two_spellings_of_a_need_share_a_batch(workspace, machine):
    workspace.build_file('gpu_test("a", memory = "10GiB")\ngpu_test("b", memory = "10240M")')
    assert "batch 1 of 1: 2 tests" in drive(machine.simulate("1xh100"), "//...").output


MIXED = """test("a", tags = ["mine"])
    test("b", tags = ["mine", "multi_gpu"])
    test("c", tags = ["mine", "slow"])
    test("d")
    test("e", tags = ["mine", "manual"])
    genrule(name = "g", outs = ["g.txt"], cmd = "touch $@")"""


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--config=mine //...", "a b"),
        ("--config=suite", "a b c"),
        ("--target_pattern_file=targets.txt", "b e"),
        ("--test_output all //:e -- //... -//:a", "b c d e"),
        ("--preset jax --tags=-mine //...", "d"),
        ("--tags=manual //:d //:e", "d e"),
    ],
)
def test_the_users_own_selection_is_kept_exactly(workspace, machine, arguments, expected):
    workspace.build_file(MIXED)
    machine.write(".bazelrc", "test:mine --test_tag_filters=mine,-slow\ntest:suite -- //... -//:d")
    machine.write("targets.txt", "//:b\n//:e\n")
    outcome = drive(machine.simulate("2xh100"), *arguments.split())
    assert outcome.status == 0, outcome.output
    assert sorted(run["label"][3:] for run in machine.runs()) == expected.split()


def test_a_failure_stops_nothing_and_each_batch_has_its_own_files(workspace, machine):
    workspace.build_file(MIXED, 'test "$TEST_TARGET" != //:b')
    workspace.bazel("clean")
    outputs = ["--build_event_json_file=events.json", "--execution_log_json_file=spawns.json"]
    outcome = drive(machine.simulate("2xh100"), *outputs, "//...")
    assert outcome.status == 3
    assert outcome.output.endswith(
        "accelshard: FAILED //:b\naccelshard: 4 tests: 1 failed, 3 passed\n"
    )
    files = sorted(workspace.path.glob("events*"))
    assert [path.name for path in files] == ["events.1.json", "events.2.json"]
    assert len(list(workspace.path.glob("spawns*"))) == 2
    assert all(json.loads(path.read_text().splitlines()[0]) for path in files)
    assert (workspace.path / "bazel-bin/g.txt").exists()


def test_coverage_spans_the_batches(workspace, machine):
    # Bazel's own report generator is a download. This one lists the files that it is given.
    workspace.build_file(
        """genrule(name = "g", srcs = ["test.sh"], outs = ["generator"], cmd = "cp $< $@",
            executable = True, visibility = ["//visibility:public"])
        exports_files(["test.sh"])""",
        'case $1 in --reports_file=*) cp "${1#*=}" "${2#*=}";; esac',
    )
    for package, tag in (("narrow", "gpu"), ("wide", "multi_gpu")):
        machine.write(
            f"{package}/BUILD",
            f'load("//:macros.bzl", "test")\ntest("t", src = "//:test.sh", tags = ["{tag}"])',
        )
    options = [f"--coverage_{kind}_generator=//:g" for kind in ("report", "output")]
    options += ["--combined_report=lcov", "--build_event_json_file=events.json"]
    machine.simulate("2xh100")
    for _ in ("fresh", "cached"):
        machine.ok("bazel", "coverage", *options, "//narrow:t", "//wide:t")
        report = (workspace.path / "bazel-out/_coverage/_coverage_report.dat").read_text()
        assert re.findall(r"(\w+)/t/coverage.dat", report) == ["wide", "narrow"]
    for batch in (1, 2):
        assert "^//narrow[/:],^//wide[/:]" in (workspace.path / f"events.{batch}.json").read_text()


@pytest.mark.parametrize("wrapper", ["env CHAINED=yes", "//:chain.sh"])
def test_the_users_own_wrapper_is_chained(workspace, machine, wrapper):
    machine.write("chain.sh", '#!/bin/sh\nCHAINED=yes exec "$@"', 0o755)
    workspace.build_file(
        'test("t")\nexports_files(["chain.sh"])', 'echo "mask=$CHAINED$CUDA_VISIBLE_DEVICES"'
    )
    assert drive(machine.simulate("1xh100"), f"--run_under={wrapper}", "//:t").status == 0
    assert workspace.mask("t") == "yes0"


def test_but_the_script_that_accelshard_replaces_is_not(workspace, machine):
    script = machine.write(
        "parallel_gpu_execute.sh", '#!/bin/sh\nCUDA_VISIBLE_DEVICES=9 "$@"', 0o755
    )
    workspace.build_file('test("t")')
    assert (
        "leaving out" in drive(machine.simulate("1xh100"), f"--run_under={script}", "//:t").output
    )
    assert workspace.mask("t") == "0"
    assert_refused(machine.run("bazelrc", "--run-under", script), "replaces that script")


def test_the_plan_obeys_the_users_test_env(workspace, machine):
    workspace.build_file(MIXED)
    narrowed = ["--test_env=JAX_ACCELERATOR_COUNT=2", "--test_env=JAX_TESTS_PER_ACCELERATOR=1"]
    outcome = drive(machine.simulate("4xh100"), *narrowed, "--local_test_jobs=32", "//...")
    assert outcome.status == 0, outcome.output
    assert "1 test on 2 whole devices" in outcome.output
    assert "3 tests on 1 whole device, 2 at a time" in outcome.output


def test_from_a_subfolder_the_summary_finds_the_users_event_file(workspace, machine):
    workspace.build_file(MIXED)
    machine.cwd /= "below"
    machine.cwd.mkdir()
    outcome = drive(machine.simulate("1xh100"), "--build_event_json_file=events.json", "//:a")
    assert outcome.output.endswith("accelshard: 1 test: 1 passed\n")


def test_no_test_runs_without_a_plan(machine):
    script = '#!/bin/sh\ncase "$*" in *--nobuild*) echo "server died" >&2; exit 37; esac'
    bazel = machine.write("bazel", script, 0o755)
    outcome = drive(machine, "//...", ACCELSHARD_BAZEL=str(bazel))
    assert outcome.status == 37
    assert "server died" in outcome.output


@pytest.mark.parametrize(
    "mistake", ["--no_such_flag //:a", "//:a //:missing", "//:missing", "//:g"]
)
def test_bazel_explains_its_own_errors(workspace, machine, mistake):
    workspace.build_file(MIXED)
    outcome = drive(machine.simulate("1xh100"), *mistake.split())
    assert outcome.status == workspace.bazel("test", *mistake.split()).status != 0
    assert "ERROR: " in outcome.output


def test_ctrl_c_ends_the_whole_run(workspace, machine):
    workspace.build_file(MIXED, "exec sleep 600")
    driver = machine.simulate("2xh100").start("bazel", "test", "//...")
    eventually(lambda: machine.status()["leases"])
    os.killpg(driver.pid, signal.SIGINT)
    errors = driver.communicate(timeout=PATIENCE)[1]
    assert driver.returncode == 8
    assert b"batch 2" not in errors


def test_a_missing_bazel_or_verb_is_explained(machine):
    assert_refused(machine.run("bazel", "build"), "accelshard bazel test")
    result = machine.run("bazel", "test", ACCELSHARD_BAZEL="no-bazel")
    assert_refused(result, "ACCELSHARD_BAZEL", status=127)
