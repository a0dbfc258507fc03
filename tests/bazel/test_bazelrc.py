"""The generated configs, under real Bazel."""

import re
import shutil
import sys
from pathlib import Path

import pytest

from support import sysfs
from support.machine import ACCELSHARD, assert_refused
from support.suites import cases_in
from support.workflows import run_steps

SINGLE = "--config=single_gpu"
MULTI = "--config=multi_gpu"


@pytest.mark.every_bazel
@pytest.mark.parametrize(
    ("spec", "single", "multi"),
    [
        ("4xh100", "untagged sort hopper big_model", "pmap psum allreduce"),
        ("2xmi210", "untagged rocm", "pmap psum"),
    ],
)
def test_each_config_runs_the_examples_right_tests(workspace, machine, spec, single, multi):
    workspace.copy_example()
    workspace.generate("--simulate", spec)
    for config, names in ((SINGLE, single), (MULTI, multi), ("--config=cpu", "untagged parser")):
        assert workspace.passes(config, "//...") == {f"{name}_test" for name in names.split()}
        if config == MULTI:
            assert len(workspace.mask("pmap_test").split(",")) == int(spec[0])
            assert "leased all of" in workspace.log("pmap_test")
    assert workspace.mask("untagged_test") == ""


@pytest.mark.every_bazel
def test_a_macro_test_that_cannot_run_is_left_out_and_never_passes(workspace, machine):
    workspace.build_file(
        """gpu_test("fits", min_capability = "8.5", memory = "50%", env = {"A": "b"})
        gpu_test("memory", memory = "23.5 GiB")
        gpu_test("capability", min_capability = "9.1")
        gpu_test("vendor", vendor = "AMD")
        gpu_test("count", gpus = 11)
        gpu_test("all", gpus = "all")
        gpu_test("none", gpus = 0)"""
    )
    workspace.generate("--simulate", "2xl4")
    assert workspace.passes(SINGLE, "//...") == {"fits", "none"}
    assert workspace.passes(MULTI, "//...") == {"all"}
    assert workspace.passes("--config=cpu", "//...") == {"none"}
    assert "leased 50% of" in workspace.log("fits")
    assert (workspace.mask("all"), workspace.mask("none")) == ("0,1", "")
    assert workspace.bazel("test", SINGLE, "//:memory").status != 0


@pytest.mark.every_bazel
@pytest.mark.parametrize(
    ("spec", "served"),
    [("1xh100", {"hopper", "either"}), ("1xrtx5090", set()), ("1xmi300x", {"either", "cdna3"})],
)
@pytest.mark.sampled
def test_a_macro_test_runs_only_on_the_architectures_that_it_names(workspace, spec, served):
    workspace.build_file(
        """gpu_test("hopper", arch = "SM_90a")
        gpu_test("either", arch = ["sm90", "gfx942"])
        gpu_test("cdna2", arch = "gfx90a")
        gpu_test("cdna3", arch = "gfx942")
        gpu_test("tpu", arch = ["v5e", "7x"])
        gpu_test("any")"""
    )
    workspace.generate("--simulate", spec)
    assert workspace.passes(SINGLE, "//...") == served | {"any"}
    assert workspace.drives("//...", ACCELSHARD_SIMULATE=spec).named("PASSED") == served | {"any"}


@pytest.mark.every_bazel
def test_the_macro_refuses_bad_values_and_routes_to_pools(workspace):
    workspace.build_file('gpu_test("t", memory = 10)')
    assert 'memory = "10" is not valid' in workspace.bazel("query", "//:t").output
    workspace.build_file('gpu_test("t", arch = "a100")')
    assert 'arch = "a100" is not valid' in workspace.bazel("query", "//:t").output
    pools = 'single_gpu_pool = "one", multi_gpu_pool = "many"'
    workspace.build_file(f'gpu_test("a", {pools})\ngpu_test("b", gpus = 2, {pools})')
    for name, pool in (("a", "one"), ("b", "many")):
        action = workspace.bazel("aquery", f"mnemonic(TestRunner, //:{name})").output
        assert re.search(f"ExecutionInfo: .*Pool: {pool}", action)


@pytest.mark.every_bazel
def test_a_config_that_the_host_cannot_serve_fails_with_the_reason(workspace):
    workspace.build_file('test("t")')
    workspace.generate("--simulate", "1xh100")
    outcome = workspace.bazel("test", MULTI, "//...")
    assert outcome.status != 0
    assert "needs_2_or_more_devices_but_this_host_has_1" in outcome.output


def test_a_vanished_or_swapped_gpu_is_no_pass(workspace, machine):
    workspace.build_file('test("t")')
    sysfs.kfd(machine.sysroot, {})
    workspace.generate()
    workspace.passes(SINGLE, "//:t")
    for change, words in (
        (lambda: sysfs.kfd(machine.sysroot, {"gfx_target_version": 90402}), "bazelrc` again"),
        (lambda: shutil.rmtree(machine.sysroot / "sys"), "no accelerator"),
    ):
        change()
        shutil.rmtree(machine.state)
        machine.state.mkdir()
        assert workspace.bazel("test", SINGLE, "--nocache_test_results", "//:t").status == 3
        assert words in workspace.log("t")


@pytest.mark.every_bazel
def test_the_cache_is_shared_across_counts_but_never_stale(workspace, machine):
    workspace.build_file('test("single")\ntest("multi", tags = ["multi_gpu"])')

    def cached(*gpus):
        machine.nvidia(*gpus)
        workspace.generate()
        outcomes = [workspace.bazel("test", config, "//...") for config in (SINGLE, MULTI)]
        assert [outcome.status for outcome in outcomes] == [0, 0]
        return {name for outcome in outcomes for name in outcome.named("(cached)")}

    assert cached({}, {}) == set()
    assert cached({"uuid": "GPU-other"}, {}) == {"single", "multi"}
    assert cached({}, {}, {}, {}) == {"single"}
    assert cached(*[{"sm": 100}] * 4) == set()
    machine.write("accelshard.toml", "[[exclude]]\ncases = ['A.b']\nreason = 'r'")
    assert cached(*[{"sm": 100}] * 4) == set()
    with (workspace.path / "accelshard.toml").open("a") as file:
        file.write("\n[[exclude]]\ncases = ['A.c']\nwhen.arch = 'sm90'\nreason = 'r'")
    assert cached(*[{"sm": 100}] * 4) == {"single", "multi"}


@pytest.mark.every_bazel
def test_masks_from_generation_and_from_the_run_are_obeyed(workspace, machine):
    workspace.build_file('test("t", tags = ["multi_gpu"])')
    workspace.generate("--simulate", "4xh100", CUDA_VISIBLE_DEVICES="3,2")
    workspace.passes(MULTI, "//:t")
    assert workspace.mask("t") == "3,2"
    workspace.passes(MULTI, "//:t", CUDA_VISIBLE_DEVICES="0,1")
    assert workspace.mask("t") == "0,1"


@pytest.mark.every_bazel
def test_odd_paths_and_text_stay_what_they_are(workspace, machine):
    workspace.build_file('test("t")', 'echo "chained=$SANITIZER"')
    wrapper = machine.folder / "it's a bin" / "accelshard"
    wrapper.parent.mkdir()
    shutil.copy(ACCELSHARD, wrapper)
    reason = 'a "quoted" \\ $(reason) # with; é, |'
    machine.write("accelshard.toml", f"[[exclude]]\ncases = ['A.b']\nreason = '{reason}'")
    machine.env["ACCELSHARD_STATE_DIR"] = str(machine.folder / "state in tmp")
    options = ["--simulate=1xh100", "--prefix=gpu_", "--run-under=env 'SANITIZER=a b'"]
    assert machine.call(wrapper, "bazelrc", "-o", "accelshard.bazelrc", *options).returncode == 0
    assert (workspace.path / "accelshard.bazelrc").read_text().isascii()
    workspace.passes("--config=gpu_single_gpu", "//:t")
    assert f"A.b ({reason})" in workspace.log("t")
    assert "chained=a b" in workspace.log("t")
    assert "warning" not in workspace.log("t")
    assert len(machine.runs()) == 1


@pytest.mark.every_bazel
def test_several_excluded_targets_and_a_config_of_the_same_name(workspace, machine):
    workspace.build_file('[test(name) for name in ("kept", "a", "b")]', 'test "$MINE"')
    machine.write("accelshard.toml", "[[exclude]]\ntargets = ['//:a', '//:b']\nreason = 'r'")
    mine = "test:single_gpu --test_env=MINE=1 --run_under=env"
    machine.write(".bazelrc", f"{mine}\nimport accelshard.bazelrc")
    workspace.generate("--simulate", "1xh100")
    assert workspace.passes(SINGLE, "//...") == {"kept"}
    assert "leased" in workspace.log("kept")


@pytest.mark.every_bazel
def test_what_is_left_out_is_not_analysed_and_the_users_build_filter_stays(workspace, machine):
    workspace.build_file(
        """test("kept")
        test("filtered", tags = ["no_oss"], data = ["//missing"])
        test("amd", tags = ["rocm-only"], data = ["//missing"])
        gpu_test("macro", vendor = "amd", data = ["//missing"])
        test("excluded", data = ["//missing"])
        test("member", data = ["//missing"])
        test_suite(name = "suite", tests = ["member"])
        genrule(name = "kernel", outs = ["k"], cmd = "false", tags = ["mine"])
        genrule(name = "data", outs = ["d"], cmd = "touch $@")"""
    )
    excluded = "[[exclude]]\ntargets = ['//:excluded', '//:suite']\nreason = 'r'"
    machine.write("accelshard.toml", f"tags = ['-no_oss']\n{excluded}")
    workspace.generate("--simulate", "1xh100")
    assert workspace.passes(SINGLE, "//...") == {"kept"}
    mine = ["--build_tag_filters=-mine", SINGLE, "--nobuild_tests_only"]
    assert workspace.passes("//:kept", "//:kernel", "//:data", *mine) == {"kept"}
    assert (workspace.path / "bazel-bin/d").exists()


@pytest.mark.every_bazel
def test_rules_may_use_the_workspaces_names_for_repositories(workspace, machine):
    workspace.build_file('test("own")', 'echo "mask=$CUDA_VISIBLE_DEVICES $GTEST_FILTER"')
    module = (workspace.path / "MODULE.bazel").read_text()
    machine.write("MODULE.bazel", f'module(name = "project")\n{module}')
    workspace.add_module("kernels", "k", tests=["pair", "hangs"])
    machine.write(
        "accelshard.toml",
        """
        need = [{ targets = "@k//:pair", gpus = 2 }, { targets = "@project//:own", gpus = 3 }]
        exclude = [
            { targets = "@k//...", cases = "A.b", reason = "r" },
            { targets = "@k//:hangs", reason = "r" },
        ]
        """,
    )
    workspace.generate("--simulate", "4xh100")
    outcome = workspace.bazel("test", "--test_output=all", "@k//...", "//:own", SINGLE)
    seen = re.findall(r"^mask=(\S+) (.*)", outcome.output, re.MULTILINE)
    counts = sorted((len(mask.split(",")), cases) for mask, cases in seen)
    assert counts == [(2, "*-A.b"), (3, "")], outcome.output


def test_workers_known_by_capability_keep_every_exclusion_that_may_hold(machine):
    whens = {"A.a": "arch = 'sm100'", "A.b": "vendor = 'nvidia'", "A.c": "arch = 'gfx90a'"}
    rules = [f"[[exclude]]\ncases = '{c}'\nwhen.{when}\nreason = 'r'" for c, when in whens.items()]
    machine.write("accelshard.toml", "\n".join(rules))
    text = machine.ok("bazelrc", "--remote", "--capability", "9.0")
    assert {case for case in whens if case in text} == {"A.a", "A.b"}


@pytest.mark.every_bazel
def test_build_and_test_share_their_analysis(workspace, machine):
    workspace.build_file('test("t")\ngenrule(name = "data", outs = ["d"], cmd = "touch $@")')
    machine.write("accelshard.toml", "jobs = 8\n[[exclude]]\ntargets = '//:data'\nreason = 'r'")
    workspace.generate("--simulate", "1xh100")
    workspace.passes(SINGLE, "//:t")
    for command, target in (("build", "//:data"), ("test", "//:t"), ("build", "//:t")):
        outcome = workspace.bazel(command, SINGLE, target)
        assert (outcome.status, "discarding" in outcome.output) == (0, False), outcome.output
        if command == "test":
            assert outcome.named("(cached)") == {"t"}
        elif target == "//:data":
            assert "bazel-bin/d\n" in outcome.output


@pytest.mark.every_bazel
@pytest.mark.parametrize("options", [[], ["--remote"]], ids=["installed", "module"])
def test_run_keeps_a_programs_arguments_and_directory(workspace, machine, options):
    workspace.build_file(
        """load(":binary.bzl", "script_binary")
        script_binary(name = "binary", src = "test.sh")
        test("t")""",
        'printf "[%s]" "$@" "${PWD##*.}" "$CUDA_VISIBLE_DEVICES"',
    )
    machine.simulate("1xh100").write(
        "accelshard.toml", "exclude = {targets = '//:t', reason = 'r'}"
    )
    rule = (workspace.path / "script_test.bzl").read_text().replace("_test", "_binary")
    machine.write("binary.bzl", rule.replace("test = True", "executable = True"))
    workspace.generate(*options)
    for target in ("//:binary", "//:t"):
        outcome = workspace.bazel("run", SINGLE, target, "--", "a b", "--help", "$c'")
        assert "[a b][--help][$c'][runfiles/_main][0]" in outcome.output, outcome.output


def test_the_macro_takes_whole_devices_for_an_exclusive_tag(workspace):
    workspace.build_file(
        """gpu_test("plain", tags = ["exclusive"])
        gpu_test("local", tags = ["exclusive-if-local"])
        gpu_test("stated", tags = ["exclusive"], exclusive = False)
        gpu_test("none", tags = ["exclusive"], gpus = 0)"""
    )
    workspace.generate("--simulate", "1xh100")
    names = workspace.passes(SINGLE, "//...")
    assert {name for name in names if "leased all of" in workspace.log(name)} == {"plain", "local"}


@pytest.mark.every_bazel
def test_exclusions_work_with_a_pattern_file(workspace, machine):
    workspace.build_file('test("kept")\ntest("dropped")')
    machine.simulate("1xh100").write(
        "accelshard.toml", "[[exclude]]\ntargets = ['//:dropped']\nreason = 'r'"
    )
    workspace.generate("--no-patterns")
    machine.write("targets.txt", "//...\n" + machine.ok("exclusions", "--patterns"))
    assert workspace.passes(SINGLE, "--target_pattern_file=targets.txt") == {"kept"}


def test_the_b200_workflow(workspace, machine):
    script = 'echo "$JAX_EXCLUDE_TEST_TARGETS"'
    workspace.build_file('test("single")\ntest("multi", tags = ["multiaccelerator"])', script)
    result = run_steps(machine.simulate("1xb200"), "b200_jax.yml")[-1]
    assert "Executed 1 out of 1 test" in result.stdout
    assert re.search(workspace.log("single").split()[-1], "PythonPmapTest.testSizeOverflow")
    text = (workspace.path / "accelshard.bazelrc").read_text()
    assert "single_gpu --local_resources=accelshard_tests=32\n" in text


def test_the_four_gpu_amd_workflow(workspace, machine):
    workspace.copy_example()
    _, single, multi = run_steps(machine.simulate("4xmi300x"), "amd_four_gpus.yml")
    assert "Executed 4 out of 4 tests" in single.stdout
    assert "Executed 3 out of 3 tests" in multi.stdout


def test_the_mi210_container_workflow(workspace, machine, googletest):
    shutil.copy(googletest, workspace.path)
    workspace.build_file('test("t", src = "sort_test")\ntest("no", tags = ["oss_serial"])', "false")
    run_steps(machine.simulate("2xmi210"), "mi210_container.yml")
    assert cases_in(workspace.log("t")) == ["ScanTest.Max", "ScanTest.Sum"]


@pytest.mark.parametrize(("spec", "results"), [("1xh100", "mask=0\n"), ("", "mask=\n")])
def test_the_benchmark_workflow(workspace, machine, spec, results):
    workspace.build_file('test("benchmark")')
    run_steps(machine.simulate(spec), "benchmark.yml")
    assert (workspace.path / "results.txt").read_text() == results


def test_remote_configs_hold_nothing_of_this_host(machine):
    assert_refused(machine.run("bazelrc", "--remote"), "describe the workers")
    text = machine.ok("bazelrc", "--remote", "--simulate", "4xh100", CUDA_VISIBLE_DEVICES="1")
    configs = text.partition("\n")[2]
    assert "multi_gpu --run_under=@accelshard\n" in configs
    for local in (str(Path(sys.executable).parent), "/dev/shm", "VISIBLE", "jobs", "SIMULATE"):
        assert local not in configs


def test_a_file_of_the_users_is_not_overwritten(machine):
    rc = machine.write(".bazelrc", "build --mine")
    assert_refused(machine.run("bazelrc", "-o", ".bazelrc"), "not written by accelshard")
    assert rc.read_text() == "build --mine"
