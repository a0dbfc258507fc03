"""`--run_under=@accelshard`, with nothing installed: locally and on a remote worker."""

import pytest

pytestmark = pytest.mark.every_bazel


@pytest.mark.parametrize("bzlmod", [True, False])
def test_the_module_needs_only_a_python_with_pip(workspace, machine, bazel_version, bzlmod):
    if not bzlmod:
        if bazel_version.startswith("9"):
            pytest.skip("Bazel 9 has no WORKSPACE")
        machine.write(
            ".bazelrc", "common --config=without_bzlmod\ntry-import %workspace%/accelshard.bazelrc"
        )
        (workspace.path / "MODULE.bazel").unlink()  # or a pass might be bzlmod's
    machine.nvidia({}, {})
    workspace.build_file('gpu_test("t", gpus = 2)')
    machine.write("accelshard.toml", "slots-per-device = 3")
    generated = workspace.bazel("run", "@accelshard", "--", "bazelrc", "-o", "accelshard.bazelrc")
    assert generated.status == 0, generated.output
    assert "--run_under=@accelshard\n" in (workspace.path / "accelshard.bazelrc").read_text()
    assert workspace.passes("--config=multi_gpu", "//...") == {"t"}
    assert workspace.mask("t") == "0,1"
    assert "NVIDIA H100" in workspace.bazel("run", "@accelshard", "--", "status").output


def test_remote_actions_get_distinct_devices(workspace, machine, executor):
    shared = machine.state.parent
    machine.driver = shared / "driver"
    machine.nvidia({}, {}, {}, {})
    together = f"""mkdir {shared}/on$CUDA_VISIBLE_DEVICES || exit 1
        until test $(ls -d {shared}/on* | wc -l) = 4; do sleep 0.05; done
        test ! -e {workspace.path}"""
    workspace.build_file('[gpu_test("t%d" % n) for n in range(4)]', together)
    workspace.generate("--remote", "--simulate", "4xh100")
    workers_driver = f"--test_env=LD_LIBRARY_PATH={machine.driver}"
    assert len(workspace.passes("--config=single_gpu", *executor, workers_driver, "//...")) == 4


def test_a_cpu_test_passes_on_a_worker_with_no_gpu(workspace, executor):
    workspace.build_file('test("cpu")\ngpu_test("gpu")')
    outcome = workspace.bazel("test", "--run_under=@accelshard", *executor, "//...")
    assert (outcome.named("PASSED"), outcome.named("FAILED")) == ({"cpu"}, {"gpu"}), outcome.output
    assert "running on the CPU" in workspace.log("cpu")
