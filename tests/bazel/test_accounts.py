"""`accelshard bazel test` is green only when everything ran."""

import pytest

from support.machine import assert_refused
from support.stand_ins import LOST, UNKNOWN

ONE_AND_TWO = 'test("one", tags = ["gpu"])\ntest("two", tags = ["multi_gpu"])\ntest("plain")'


@pytest.mark.every_bazel
@pytest.mark.parametrize("names", [["a#b", "a"], ["it's", 'say"so', "both'\"", "-x", "p+q=(r),@s"]])
@pytest.mark.sampled
def test_a_failure_is_found_under_any_legal_label(workspace, machine, names):
    script = 'echo "mask=$CUDA_VISIBLE_DEVICES"; test "$TEST_TARGET" = //:a'
    workspace.build_file(f'[test(name, tags = ["multi_gpu"]) for name in {names}]', script)
    machine.simulate("2xh100")
    outcome = workspace.drive("//...")
    assert outcome.status == 3, outcome.output
    assert outcome.named("FAILED") == set(names) - {"a"}
    assert [workspace.mask(name) for name in names] == ["0,1"] * len(names)


def test_a_label_may_be_other_than_ascii(workspace, machine):
    workspace.build_file('test("größe", tags = ["multi_gpu"])')
    machine.simulate("2xh100")
    assert "accelshard: PASSED //:größe in" in workspace.drives("//...").output
    assert workspace.mask("größe") == "0,1"


@pytest.mark.every_bazel
@pytest.mark.parametrize(
    ("added", "words"),
    [
        ("--test_tag_filters=-multi_gpu", "no pass for //:two"),
        ("--test_tag_filters=nothing", "no pass for //:one"),
        ("--run_under=env", "the launcher replaced --run_under"),
    ],
)
def test_a_launcher_that_changes_the_run_cannot_make_it_green(workspace, machine, added, words):
    workspace.build_file(ONE_AND_TWO)
    script = f'#!/bin/sh\ncase "$*" in *--run_under=*) set -- "$@" {added}; esac\nexec bazel "$@"'
    launcher = machine.simulate("2xh100").write("launcher", script, 0o755)
    outcome = workspace.drive("//...", ACCELSHARD_BAZEL=str(launcher))
    assert (outcome.status, words in outcome.output) == (125, True), outcome.output


@pytest.mark.parametrize("flag", ["--nobuild", "--noanalyze", "--check_tests_up_to_date"])
def test_a_flag_that_keeps_tests_from_running_is_no_pass(workspace, machine, flag):
    workspace.build_file(ONE_AND_TWO)
    machine.simulate("2xh100")
    outcome = workspace.drive(flag, "//...")
    assert outcome.status != 0
    assert "passed" not in outcome.output.splitlines()[-1]


@pytest.mark.parametrize("options", [[], ["--preset=xla"]])
def test_a_test_that_a_faulty_device_keeps_from_running_fails_the_run(workspace, machine, options):
    workspace.build_file(ONE_AND_TWO)
    machine.nvidia({}, {"no_handle": LOST})
    outcome = workspace.drive(*options, "//...")
    assert (outcome.status, "one" in outcome.named("PASSED")) == (125, True), outcome.output
    assert "error: //:two could not run: nvidia:1 is faulty" in outcome.output
    assert "warning: nvidia:1 is faulty" in workspace.drives(*options, "//:one").output


def test_a_test_that_a_failed_memory_query_keeps_from_running_fails_the_run(workspace, machine):
    workspace.build_file(ONE_AND_TWO)
    machine.write("accelshard.toml", "need = {targets='//:one', memory='1GiB'}")
    machine.nvidia({"no_memory": UNKNOWN})
    outcome = workspace.drive("//...")
    assert outcome.status == 125, outcome.output
    assert "//:one could not run: nvidia:0 is faulty: its memory is unknown" in outcome.output


def test_no_gpus_gets_bazel_past_a_missing_driver(workspace, machine):
    workspace.build_file(ONE_AND_TWO)
    machine.nvidia(init=9)
    assert_refused(machine.run("bazel", "test", "//..."), "Not Loaded", "ACCELSHARD_GPUS=0")
    assert "3 tests: 3 passed" in workspace.drives("//...", ACCELSHARD_GPUS="0").output


def test_no_gpus_does_not_let_a_broken_driver_drop_a_test_that_insists_on_one(workspace, machine):
    workspace.build_file('gpu_test("insists", gpus = 1)\ntest("plain")')
    machine.env["ACCELSHARD_GPUS"] = "0"
    machine.nvidia(init=9)
    assert "left out //:insists: this host has no GPU" in workspace.drives("//...").output
    machine.nvidia({}, init=18)
    outcome = workspace.drive("//...")
    assert outcome.status == 125, outcome.output
    assert "//:insists could not run: the NVIDIA driver is broken" in outcome.output
    workspace.drives("//:plain")


def test_a_host_with_no_gpu_says_so_and_a_job_can_insist(workspace, machine):
    workspace.build_file(ONE_AND_TWO)
    assert "left out //:one //:two: this host has no GPU" in workspace.drives("//...").output
    for outcome in (
        workspace.drive("//...", "--require-all"),
        workspace.drive("//...", ACCELSHARD_REQUIRE_ALL=" Yes"),
        workspace.drive("//:one", "--require-all"),
    ):
        assert outcome.status == 125
        assert "--require-all is set, and //:one" in outcome.output
    assert_refused(machine.run("bazel", "test", "--min-devices=1", "//..."), "min-devices")


def test_require_all_accepts_what_was_left_out_by_choice(workspace, machine):
    workspace.build_file(ONE_AND_TWO)
    machine.simulate("1xh100").write("accelshard.toml", "exclude = {targets='//:two', reason='r'}")
    outcome = workspace.drives("--require-all", "--tags=gpu,multi_gpu", "//...")
    assert outcome.output.endswith("accelshard: 3 tests: 1 passed, 2 left out\n")


@pytest.mark.every_bazel
def test_an_incompatible_test_is_skipped_under_a_wildcard_and_refused_by_name(workspace, machine):
    workspace.build_file(
        """constraint_setting(name = "setting")
        constraint_value(name = "never", constraint_setting = ":setting")
        test("kept")
        test("alien", target_compatible_with = [":never"])"""
    )
    machine.simulate("1xh100")
    assert "Bazel skipped //:alien: incompatible" in workspace.drives("//...").output
    for arguments in (["//:kept", ":alien"], ["//...", ":alien"], ["//:alien"]):
        assert workspace.drive(*arguments).status == workspace.bazel("test", *arguments).status == 1
    workspace.drives("--skip_incompatible_explicit_targets", "//:kept", "//:alien")


def test_a_flaky_test_is_shown_as_such(workspace, machine):
    tried = machine.state.parent / "tried"
    workspace.build_file('test("t", flaky = True)', f"! mkdir {tried}")
    machine.simulate("1xh100")
    assert workspace.drives("//:t").output.endswith("accelshard: 1 test: 1 flaky\n")
