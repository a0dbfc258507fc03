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


def test_the_macro_refuses_bad_values_and_routes_to_pools(workspace):
    workspace.build_file('gpu_test("t", memory = 10)')
    assert 'memory = "10" is not valid' in workspace.bazel("query", "//:t").output
    pools = 'single_gpu_pool = "one", multi_gpu_pool = "many"'
    workspace.build_file(f'gpu_test("a", {pools})\ngpu_test("b", gpus = 2, {pools})')
    for name, pool in (("a", "one"), ("b", "many")):
        action = workspace.bazel("aquery", f"mnemonic(TestRunner, //:{name})").output
        assert re.search(f"ExecutionInfo: .*Pool: {pool}", action)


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


def test_masks_from_generation_and_from_the_run_are_obeyed(workspace, machine):
    workspace.build_file('test("t", tags = ["multi_gpu"])')
    workspace.generate("--simulate", "4xh100", CUDA_VISIBLE_DEVICES="3,2")
    workspace.passes(MULTI, "//:t")
    assert workspace.mask("t") == "3,2"
    workspace.passes(MULTI, "//:t", CUDA_VISIBLE_DEVICES="0,1")
    assert workspace.mask("t") == "0,1"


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


def test_several_excluded_targets_and_a_config_of_the_same_name(workspace, machine):
    workspace.build_file('[test(name) for name in ("kept", "a", "b")]', 'test "$MINE"')
    machine.write("accelshard.toml", "[[exclude]]\ntargets = ['//:a', '//:b']\nreason = 'r'")
    machine.write(".bazelrc", "test:single_gpu --test_env=MINE=1\nimport accelshard.bazelrc")
    workspace.generate("--simulate", "1xh100")
    assert workspace.passes(SINGLE, "//...") == {"kept"}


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
    assert (
        "single_gpu --local_test_jobs=32\n" in (workspace.path / "accelshard.bazelrc").read_text()
    )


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


def test_job_counts_follow_slots_cores_memory_and_cgroups(machine):
    def jobs(config="single_gpu", *options):
        text = machine.ok("bazelrc", *options)
        return int(re.search(rf"{config} --local_test_jobs=(\d+)", text)[1])

    machine.simulate("2xh100", slots=3)
    for file, limit in (("cpu.max", "100000 100000"), ("memory.max", 7 << 30)):
        sysfs.put(path := machine.sysroot / "sys/fs/cgroup" / file, limit)
        assert jobs() == 1
        path.unlink()
    machine.write("accelshard.toml", "jobs = 32")
    assert (jobs(), jobs("cpu"), jobs("multi_gpu")) == (6, 32, 1)
    assert jobs("multi_gpu", "--preset", "jax") == 3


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
