"""`accelshard bazel test`: what it selects, and how it keeps the user's own flags."""

import json
import os
import re
import signal
import tempfile

import pytest

from support.bazel import Outcome
from support.machine import PATIENCE, assert_refused, eventually


@pytest.mark.every_bazel
def test_one_command_runs_the_example_and_says_what_it_left_out(workspace, machine):
    workspace.copy_example()
    outcome = workspace.drive("--simulate", "2xmi210", "//...")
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
    assert workspace.drive("--simulate", "2xmi210", "//...").named("(cached)") == ran


def test_on_a_cpu_host_only_tests_that_need_no_gpu_run(workspace, machine):
    workspace.copy_example()
    assert workspace.drive("//...").named("PASSED") == {"untagged_test", "parser_test"}
    assert workspace.drive("//:sort_test").status == 4


def test_on_a_mixed_host_each_test_goes_to_a_device_that_suits_it(workspace, machine):
    workspace.build_file(
        """test("hopper", tags = ["requires-gpu-sm90"])
        test("rocm", tags = ["requires-gpu-amd"])
        test("bare", tags = ["multi_gpu", "rocm-only"])"""
    )
    machine.simulate("1xl4,1xh100,1xmi210")
    outcome = workspace.drive("//...")
    assert outcome.named("PASSED") == {"hopper", "rocm"}
    assert workspace.mask("hopper") == "1"
    assert "amd:0" in workspace.log("rocm")


def test_a_cpu_tag_does_not_let_a_test_that_names_hardware_pass_on_the_cpu(workspace, machine):
    workspace.build_file('test("t", tags = ["no_gpu"])')
    machine.write("accelshard.toml", "[[need]]\ntargets = '//:t'\nvendor = 'nvidia'")
    outcome = workspace.drive("//:t")
    assert (outcome.status, "left out //:t" in outcome.output) == (4, True)
    machine.simulate("1xh100")
    assert workspace.drive("//:t").named("PASSED") == {"t"}
    assert workspace.mask("t") == "0"


def test_the_runs_variables_apply_on_top_of_what_tags_declare(workspace, machine):
    workspace.build_file('test("cpu", tags = ["no_gpu"])\ntest("multi", tags = ["multi_gpu"])')
    variables = {"ACCELSHARD_VENDOR": "nvidia", "ACCELSHARD_MEMORY": "1G"}
    machine.simulate("2xh100")
    assert workspace.drive("//...", **variables).status == 0
    assert (workspace.mask("cpu"), "leased all of" in workspace.log("multi")) == ("", True)


MIXED = """test("a", tags = ["mine"])
    test("b", tags = ["mine", "multi_gpu"])
    test("c", tags = ["mine", "slow"])
    test("d")
    test("e", tags = ["mine", "manual"])
    genrule(name = "g", outs = ["g.txt"], cmd = "touch $@")"""


@pytest.mark.every_bazel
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
@pytest.mark.sampled
def test_the_users_own_selection_is_kept_exactly(workspace, machine, arguments, expected):
    workspace.build_file(MIXED)
    machine.write(".bazelrc", "test:mine --test_tag_filters=mine,-slow\ntest:suite -- //... -//:d")
    machine.write("targets.txt", "//:b\n//:e\n")
    machine.simulate("2xh100")
    outcome = workspace.drive(*arguments.split())
    assert outcome.status == 0, outcome.output
    assert sorted(run["label"][3:] for run in machine.runs()) == expected.split()


@pytest.mark.every_bazel
def test_one_invocation_has_the_users_id_and_files(workspace, machine):
    workspace.build_file(MIXED, 'test "$TEST_TARGET" != //:b')
    workspace.bazel("clean")
    mine = "0a1b2c3d-0000-4000-8000-123456789abc"
    outputs = ["--build_event_json_file=events.json", "--execution_log_json_file=spawns.json"]
    machine.simulate("2xh100")
    outcome = workspace.drive(f"--invocation_id={mine}", *outputs, "//...")
    assert outcome.status == 3
    assert re.search(
        r"accelshard: FAILED //:b in .*, on nvidia:., nvidia:. of \S+\n", outcome.output
    )
    assert outcome.output.endswith("accelshard: 4 tests: 3 passed, 1 failed\n")
    [file] = workspace.path.glob("events*")
    events = [json.loads(line) for line in file.read_text().splitlines()]
    assert [event["started"]["uuid"] for event in events if "started" in event] == [mine]
    assert sum("testSummary" in event for event in events) == 4
    spawns = (workspace.path / "spawns.json").read_text()
    assert all(f'//:{name}"' in spawns for name in "abcd")
    assert (workspace.path / "bazel-bin/g.txt").exists()


@pytest.mark.every_bazel
def test_events_may_go_to_a_stream(workspace, machine):
    workspace.build_file(MIXED)
    os.mkfifo(pipe := machine.folder / "events")
    reader = machine.simulate("1xh100").spawn("grep", "-c", '"overallStatus"', pipe)
    workspace.drives(f"--build_event_json_file={pipe}", "//:a", "//:d")
    assert reader.communicate(timeout=PATIENCE)[0] == b"2\n"


@pytest.mark.every_bazel
def test_notest_keep_going_stops_tests_of_every_need(workspace, machine):
    # The first to start fails. A chosen one could be left waiting for a sleeper's device.
    workspace.build_file(MIXED, f"mkdir {machine.state.parent}/first && exit 1; exec sleep 600")
    machine.simulate("2xh100")
    outcome = workspace.drive("--notest_keep_going", "//...")
    assert outcome.status not in (0, 125), outcome.output
    assert outcome.output.endswith("accelshard: 4 tests: 3 not run, 1 failed\n")


@pytest.mark.every_bazel
def test_one_coverage_report_has_tests_of_every_need(workspace, machine):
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
        assert sorted(re.findall(r"(\w+)/t/coverage.dat", report)) == ["narrow", "wide"]
    assert "^//narrow[/:],^//wide[/:]" in (workspace.path / "events.json").read_text()


@pytest.mark.every_bazel
@pytest.mark.parametrize("wrapper", ["env CHAINED=yes", "//:chain.sh"])
def test_the_users_own_wrapper_is_chained(workspace, machine, wrapper):
    machine.write("chain.sh", '#!/bin/sh\nCHAINED=yes exec "$@"', 0o755)
    workspace.build_file(
        'test("t")\nexports_files(["chain.sh"])', 'echo "mask=$CHAINED$CUDA_VISIBLE_DEVICES"'
    )
    machine.simulate("1xh100")
    assert workspace.drive(f"--run_under={wrapper}", "//:t").status == 0
    assert workspace.mask("t") == "yes0"


def test_but_the_script_that_accelshard_replaces_is_not(workspace, machine):
    script = machine.write(
        "parallel_gpu_execute.sh", '#!/bin/sh\nCUDA_VISIBLE_DEVICES=9 "$@"', 0o755
    )
    workspace.build_file('test("t")')
    machine.simulate("1xh100")
    assert "leaving out" in workspace.drive(f"--run_under={script}", "//:t").output
    assert workspace.mask("t") == "0"
    assert_refused(machine.run("bazelrc", "--run-under", script), "replaces that script")


@pytest.mark.parametrize(("line", "warns"), [("export CUDA_VISIBLE_DEVICES=$n", True), ("", False)])
def test_a_teams_own_script_for_picking_devices_is_warned_of(machine, line, warns):
    script = machine.write("lock.sh", f'#!/bin/sh\n{line}\necho $CUDA_VISIBLE_DEVICES; exec "$@"')
    result = machine.simulate("1xh100").run("bazelrc", "--run-under", f"bash {script}")
    assert (result.returncode, "sets CUDA_VISIBLE_DEVICES" in result.stderr) == (0, warns)


def test_a_checker_that_is_chained_with_that_script_still_fails_the_test(workspace, machine):
    script = machine.write("parallel_gpu_execute.sh", "#!/bin/sh\nexit 0", 0o755)
    checker = machine.write("a checker.sh", '#!/bin/sh\n"$@"; exit 1', 0o755)
    workspace.build_file('test("t")')
    machine.simulate("1xh100")
    for chain in (f"bash {script} '{checker}'", f"'{checker}' {script}"):
        assert workspace.drive(f"--run_under={chain}", "//:t").named("FAILED") == {"t"}
        assert workspace.mask("t") == "0"
    hidden = workspace.drive(f"--run_under=sh -c '{script} \"$@\"; exit 1' sh", "//:t")
    assert (hidden.status, "take that script out" in hidden.output) == (125, True)


def test_a_leftover_filter_for_hardware_is_pointed_out(workspace, machine):
    workspace.build_file('test("t")\ntest("wide", tags = ["multiaccelerator"])')
    machine.simulate("2xh100")
    output = workspace.drives("--test_tag_filters=-slow,-multiaccelerator", "//...").output
    assert "warning: --test_tag_filters has -multiaccelerator" in output
    assert "--test_tag_filters" not in workspace.drives("--test_tag_filters=-slow", "//...").output


@pytest.mark.every_bazel
def test_the_plan_obeys_the_users_test_env(workspace, machine):
    workspace.build_file(MIXED)
    narrowed = ["--test_env=JAX_ACCELERATOR_COUNT=2", "--test_env=JAX_TESTS_PER_ACCELERATOR=1"]
    machine.simulate("4xh100")
    outcome = workspace.drive(*narrowed, "--local_test_jobs=32", "//...")
    assert outcome.status == 0, outcome.output
    assert workspace.mask("b") == "0,1"
    assert "leased all of" in workspace.log("a")


@pytest.mark.every_bazel
def test_from_a_subfolder_the_summary_finds_the_users_event_file(workspace, machine):
    workspace.build_file(MIXED)
    machine.cwd /= "below"
    machine.cwd.mkdir()
    machine.simulate("1xh100")
    outcome = workspace.drive("--build_event_json_file=events.json", "//:a")
    assert outcome.output.endswith("accelshard: 1 test: 1 passed\n")


def test_no_test_runs_without_a_plan(machine):
    script = '#!/bin/sh\ncase "$*" in *--nobuild*) echo "server died" >&2; exit 37; esac'
    bazel = machine.write("bazel", script, 0o755)
    outcome = Outcome(machine.run("bazel", "test", "//...", ACCELSHARD_BAZEL=str(bazel)))
    assert outcome.status == 37
    assert "server died" in outcome.output


@pytest.mark.every_bazel
@pytest.mark.parametrize(
    "mistake",
    [
        "--no_such_flag //:a",
        "//:a //:missing",
        "-k //:a //:missing",
        "//:missing",
        "//:g",
        "//...",
        "-k //...",
        "-k //:a //nowhere/...",
    ],
)
@pytest.mark.sampled
def test_bazel_explains_its_own_errors(workspace, machine, mistake):
    workspace.build_file(MIXED)
    machine.write("broken/BUILD", "no_such_rule()")
    machine.simulate("1xh100")
    outcome = workspace.drive(*mistake.split())
    assert outcome.status == workspace.bazel("test", *mistake.split()).status != 0
    assert "ERROR: " in outcome.output


@pytest.mark.every_bazel
def test_what_is_left_out_is_neither_analysed_nor_built(workspace, machine):
    workspace.build_file(
        """test("kept")
        test("users", tags = ["slow"], data = ["//missing"])
        test("filtered", tags = ["no_oss"], data = ["//missing"])
        test("amd", tags = ["rocm-only"], data = ["//missing"])
        test("excluded", data = ["//missing"])
        test("member", data = ["//missing"])
        test_suite(name = "suite", tests = ["member"])
        [genrule(name = tag, outs = [tag + ".out"], cmd = "false", tags = [tag])
            for tag in ("rocm-only", "no_oss", "mine", "manual")]
        genrule(name = "data", outs = ["d"], cmd = "touch $@")"""
    )
    excluded = "[[exclude]]\ntargets = ['//:excluded', '//:suite']\nreason = 'r'"
    machine.simulate("1xh100").write("accelshard.toml", f"tags = ['-no_oss']\n{excluded}")
    outcome = workspace.drives("--build_tag_filters=-mine", "--test_tag_filters=-slow", "//...")
    assert outcome.named("PASSED") == {"kept"}
    assert "left out //:excluded //:member: excluded: r" in outcome.output
    assert "warning:" not in outcome.output
    assert (workspace.path / "bazel-bin/d").exists()


@pytest.mark.every_bazel
def test_a_target_that_does_not_build_still_fails_the_run(workspace, machine):
    workspace.build_file('test("t")\ngenrule(name = "g", outs = ["o"], cmd = "false")')
    machine.simulate("1xh100")
    assert workspace.drive("//...").status == 1
    workspace.drives("--build_tests_only", "//...")


@pytest.mark.every_bazel
def test_rules_may_use_a_repo_name_and_those_that_match_nothing_are_reported(workspace, machine):
    workspace.build_file('test("unselected")')
    workspace.add_module("kernels", "k", tests=["pair", "hangs"])
    machine.simulate("4xh100").write(
        "accelshard.toml",
        """
        need = [{ targets = ["@k//:pair", "//:unselected", "//:typo_*"], gpus = 2 }]
        exclude = [{ targets = ["@k//:hangs", "@unknown//...", "//gone:t"], reason = "r" }]
        """,
    )
    outcome = workspace.drives("--test_output=all", "@k//...")
    assert re.findall("^mask=(.*)", outcome.output, re.MULTILINE) == ["0,1"]
    unmatched = re.findall(r"warning: \S+ (\S+) matches no", outcome.output)
    assert unmatched == ["//:typo_*", "@unknown//...", "//gone:t"]


@pytest.mark.every_bazel
def test_a_launcher_may_append_flags_and_startup_options_are_kept(workspace, machine):
    workspace.build_file(MIXED)
    launcher = machine.write("launcher", '#!/bin/sh\nexec bazel "$@" --test_summary=short', 0o755)
    machine.simulate("2xh100").write("mine.rc", "test --test_tag_filters=mine,-slow")
    result = machine.run(
        "bazel", "--bazelrc=mine.rc", "test", "//...", ACCELSHARD_BAZEL=str(launcher)
    )
    assert (result.returncode, Outcome(result).named("PASSED")) == (0, {"a", "b"}), result.stderr


@pytest.mark.every_bazel
@pytest.mark.parametrize(
    ("rc", "arguments"),
    [
        ("build --flag_alias=mine=//:setting", "--mine=b"),
        ("", "--//:setting=b --color=yes --announce_rc"),
        ("common --ui_event_filters=-info,-stdout,-stderr", "--test_summary=NONE"),
        ("query --output=package --noimplicit_deps", "--ui_event_filters=error"),
        ("", "--test_arg --help --test_arg //:t --test_arg -- --test_env --ids"),
    ],
)
def test_no_flag_of_the_users_upsets_the_questions_to_bazel(workspace, machine, rc, arguments):
    machine.write(
        "setting.bzl", "text = rule(lambda _: [], build_setting = config.string(flag = True))"
    )
    workspace.build_file(
        """load(":setting.bzl", "text")
        text(name = "setting", build_setting_default = "a")
        test("t", tags = ["multi_gpu"])"""
    )
    machine.simulate("2xh100").write(".bazelrc", rc)
    workspace.drives("//:t", *arguments.split())
    assert [len(run["devices"]) for run in machine.runs()] == [2]


@pytest.mark.every_bazel
def test_suites_and_rules_work_without_bzlmod(workspace, machine, bazel_version):
    if bazel_version.startswith("9"):
        pytest.skip("Bazel 9 has no WORKSPACE")
    workspace.build_file(f'{MIXED}\ntest_suite(name = "suite", tests = ["a"])')
    machine.simulate("2xh100").write(".bazelrc", "common --config=without_bzlmod")
    machine.write(
        "accelshard.toml",
        "need = {targets = '//:c', gpus = 2}\nexclude = {targets = '//:suite', reason = 'r'}",
    )
    outcome = workspace.drives("//:a", "//:b")
    assert (outcome.named("PASSED"), "matches no" in outcome.output) == ({"b"}, False)
    assert workspace.mask("b") == "0,1"


@pytest.mark.every_bazel
@pytest.mark.parametrize("mistake", ['timeout = "medium"', 'size = "huge"'])
def test_a_mistyped_size_or_timeout_is_left_to_bazel(workspace, machine, mistake):
    workspace.build_file(f'test("t", {mistake})')
    machine.simulate("1xh100")
    outcome = workspace.drive("-k", "//...")
    assert (outcome.status, "is not a valid timeout" in outcome.output) == (1, True)
    assert outcome.output.endswith("accelshard: 1 test: 1 not run\n")


@pytest.mark.every_bazel
def test_a_generated_config_may_select_for_the_one_command(workspace, machine):
    workspace.copy_example()
    machine.simulate("2xmi210")
    workspace.generate()
    ran = workspace.drives("//...", "--config=multi_gpu").named("PASSED")
    assert ran == {"pmap_test", "psum_test"}
    assert len(machine.runs()) == 2


@pytest.mark.every_bazel
@pytest.mark.parametrize("way", ["--spawn_strategy=local", "--sandbox_base={shared}"])
def test_the_plan_is_found_wherever_the_test_runs(workspace, machine, way):
    workspace.build_file(MIXED)
    machine.simulate("2xh100")
    workspace.drives(way.format(shared=machine.state.parent), "//:b")
    assert workspace.mask("b") == "0,1"


@pytest.mark.every_bazel
def test_the_output_base_may_be_under_tmp(workspace, machine):
    workspace.build_file(MIXED)
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        try:
            machine.simulate("2xh100").ok("bazel", f"--output_base={folder}/base", "test", "//:b")
            assert workspace.mask("b") == "0,1"
        finally:
            workspace.bazel(f"--output_base={folder}/base", "clean", "--expunge")


@pytest.mark.every_bazel
def test_ctrl_c_ends_the_whole_run(workspace, machine):
    workspace.build_file(MIXED, "exec sleep 600")
    driver = machine.simulate("2xh100").start("bazel", "test", "//...")
    eventually(lambda: machine.status()["leases"])
    os.killpg(driver.pid, signal.SIGINT)
    errors = driver.communicate(timeout=PATIENCE)[1]
    assert driver.returncode == 8
    assert b"accelshard: 4 tests: " in errors
    assert b"passed" not in errors.splitlines()[-1]
    eventually(lambda: not machine.status()["leases"])


def test_a_missing_bazel_or_verb_is_explained(machine):
    assert_refused(machine.run("bazel", "build"), "accelshard bazel test")
    result = machine.run("bazel", "test", ACCELSHARD_BAZEL="no-bazel")
    assert_refused(result, "ACCELSHARD_BAZEL", status=127)
