"""`--run_under=@accelshard`, with nothing installed."""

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

    machine.write("accelshard.toml", "slots-per-device = 4")
    stale = workspace.bazel("test", "--config=multi_gpu", "//...")
    assert stale.status == 1
    assert f"`bazel run @accelshard -- bazelrc -o {workspace.path}/accelshard." in stale.output
