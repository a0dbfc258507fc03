"""The remote configs, on two real servers: one has four stand-in GPUs, and one has none."""

import pytest

from support.machine import assert_refused

pytestmark = pytest.mark.every_bazel

SINGLE, MULTI, MIXED = (f"--config={name}_gpu" for name in ("single", "multi", "mixed"))


def test_actions_at_once_never_overbook_a_worker(workspace, machine, workers):
    """Each test claims its devices, and the first four stay until all of them have begun."""
    shared = machine.state.parent
    script = f"""echo "mask=$CUDA_VISIBLE_DEVICES"; test ! -e {workspace.path} || exit 1
        cd {shared}; mine=$(echo $CUDA_VISIBLE_DEVICES | tr , ' ')
        for n in $mine; do mkdir busy$n || exit 1; done
        until test -e full; do test $(ls -d busy* | wc -l) = 4 && touch full; sleep 0.05; done
        sleep 0.2; for n in $mine; do rmdir busy$n; done"""
    workspace.build_file(
        """[test("t%d" % n) for n in range(6)]
        [attrs_test("pair%d" % n, gpus = 2, exclusive = True) for n in range(3)]
        attrs_test("every", gpus = "all")""",
        script,
    )
    workspace.generate("--remote", "--simulate=4xh100", "--slots-per-device=1")
    singles = [f"//:t{n}" for n in range(6)]
    assert len(workspace.passes(SINGLE, *workers.gpu, *singles)) == 6
    assert len(workspace.passes(MIXED, *workers.gpu, "//...")) == 10
    counts = [len(workspace.mask(name).split(",")) for name in ("t0", "pair0", "every")]
    assert counts == [1, 2, 4]


def test_each_need_is_in_its_tests_cache_key(workspace, machine, workers):
    def cached(need, spec="4xh100"):
        workspace.build_file(f'test("other")\nattrs_test("t", {need})')
        workspace.generate("--remote", f"--simulate={spec}")
        workspace.bazel("clean")
        outcome = workspace.bazel("test", MIXED, *workers.gpu, "//...")
        assert outcome.status == 0, outcome.output
        return outcome.named("(cached)"), len(workspace.mask("t").split(","))

    assert cached("gpus = 2") == (set(), 2)
    assert cached('gpus = "all"') == ({"other"}, 4)
    assert cached("gpus = 2") == ({"other", "t"}, 2)
    assert cached('gpus = "all"', "3xh100") == (set(), 3)


def test_only_a_test_that_states_no_need_runs_on_a_worker_with_no_gpu(workspace, machine, workers):
    workspace.build_file(
        """test("plain", tags = ["gpu"])
        test("by_env", tags = ["gpu"], env = {"ACCELSHARD_MEMORY": "1GiB"})
        test("by_rule", tags = ["gpu"])
        gpu_test("by_macro")
        test("multi", tags = ["multi_gpu", "multiaccelerator"])"""
    )
    machine.write("accelshard.toml", "need = {targets = '//:by_rule', exclusive = true}")
    stating = {"by_env", "by_rule", "by_macro"}

    def results(config, worker, *options):
        workspace.generate("--remote", "--simulate=4xh100", *options)
        outcome = workspace.bazel("test", config, *worker, "//...")
        return outcome.named("PASSED"), outcome.named("FAILED")

    assert results(SINGLE, workers.cpu, "--cpu-workers") == ({"plain"}, stating)
    assert "running on the CPU" in workspace.log("plain")
    assert results(MULTI, workers.cpu, "--cpu-workers") == (set(), {"multi"})
    assert results(SINGLE, workers.gpu, "--cpu-workers") == ({"plain", *stating}, set())
    assert "leased 1/32 of" in workspace.log("plain")
    assert results(SINGLE, workers.cpu) == (set(), {"plain", *stating})


def test_the_wrapper_alone_runs_a_cpu_test_on_a_worker_with_no_gpu(workspace, workers):
    workspace.build_file('test("cpu")\ngpu_test("gpu")')
    outcome = workspace.bazel("test", "--run_under=@accelshard", *workers.cpu, "//...")
    assert (outcome.named("PASSED"), outcome.named("FAILED")) == ({"cpu"}, {"gpu"}), outcome.output


def test_the_one_command_does_not_pass_by_leaving_out_the_workers_tests(
    workspace, machine, executor
):
    workspace.build_file('test("cpu")\ntest("device", tags = ["gpu"])')
    refusal = machine.run("bazel", "test", *executor, "//...")
    assert (refusal.returncode, "accelshard bazelrc --remote" in refusal.stderr) == (125, True)
    assert workspace.drives(*executor, "--tags=-gpu", "//...").named("PASSED") == {"cpu"}


@pytest.mark.parametrize(
    ("options", "expected"),
    [([], 0), (["--preset=xla"], 2), (["--preset=xla", "--no-cpu-workers"], 0)],
)
def test_a_preset_allows_workers_with_no_gpu_unless_told_otherwise(machine, options, expected):
    text = machine.ok("bazelrc", "--remote", "--simulate=2xh100", *options)
    assert text.count("cpu_workers=True") == expected
    assert "cpu_workers=True" not in machine.ok("bazelrc", "--simulate=2xh100", *options[:1])
    assert_refused(machine.run("bazelrc", "--cpu-workers"), "add --remote")
