"""The migration page's own commands select what the old jobs do, on models of their workspaces."""

import re

import pytest

from support.bazel import Outcome
from support.ci_filters import CI_STRINGS, ROCM
from support.machine import ROOT

# The page's diff goes in place of {diff}, with or without its added lines.
JAX_MACRO = """
load("@accelshard//bazel:defs.bzl", "accelerator_attrs")
load("//:macros.bzl", "test")

def _py_test(name, tags, env):
    test(name, src = "//:test.sh", tags = tags, env = env)

def jax_multiplatform_test(name, tags, env = {"PYTHONWARNINGS": "error"}):
    for backend in ["cpu", "gpu", "tpu"]:
        test_tags = tags + ["jax_test_" + backend]
        test_tags += ["gpu", "requires-gpu-cuda"] if backend == "gpu" else []
{diff}
"""
JAX_PACKAGE = """
load("//:jax.bzl", "jax_multiplatform_test")
load("//:macros.bzl", "test")

BACKENDS = ["cpu", "gpu", "tpu"]

[jax_multiplatform_test(name, tags) for name, tags in {on_each_backend}.items()]
[test(name, src = "//:test.sh") for name in {independent}]
test_suite(name = "gpu_tests", tags = ["jax_test_gpu", "-manual"])
test_suite(
    name = "backend_independent_tests",
    tags = ["-jax_test_" + backend for backend in BACKENDS] + ["-manual"],
)
"""
MULTI = ["multiaccelerator"]
JAX_TESTS = {
    "tests": ({"api": [], "pmap": MULTI, "tpu_only": ["manual"]}, ["util"]),
    "tests/pallas": ({"ops": ["config-cuda-only"], "shard_map": MULTI}, ["indexing"]),
    "tests/multiprocess": ({"all_reduce": MULTI}, []),
}

AMD = ["gpu", "requires-gpu-amd", "rocm-only"]
XLA_TESTS = {
    "cpu": [],
    "compile_only": ["gpu"],
    "rocm_compile_only": ["gpu", "rocm-only"],
    "cuda_compile_only": ["gpu", "cuda-only"],
    "amd": AMD,
    "configured": ["gpu", "requires-gpu-rocm"],
    "nvidia": ["gpu", "requires-gpu-nvidia", "cuda-only"],
    "h100": ["gpu", "requires-gpu-sm90-only", "cuda-only"],
    "b200": ["gpu", "requires-gpu-sm100-only", "cuda-only"],
    "intel": ["gpu", "requires-gpu-intel", "oneapi-only"],
    "collective": [*AMD, "multi_gpu"],
    "nccl": ["gpu", "requires-gpu-nvidia", "cuda-only", "multi_gpu"],
    **{tag: [*AMD, tag] for tag in ("no_oss", "oss_serial", "skip_rocprofiler_sdk", "manual")},
    **{f"compile_{tag}": ["gpu", tag] for tag in ("no_gpu", "oss_excluded")},
}


def example(heading, language):
    section = (ROOT / "docs/migration.md").read_text().partition(f"# {heading}")[2]
    return re.search(rf"```{language}\n(.*?)\n```", section, re.DOTALL)[1]


def follow(machine, heading, added=""):
    """Run the first commands under that heading. Gives the tests that passed."""
    outcome = Outcome(machine.call("sh", "-ec", f"{example(heading, 'sh')} {added}"))
    assert outcome.status == 0, outcome.output
    return outcome.named("PASSED")


def write_jax(workspace, machine, script, is_changed=False):
    workspace.build_file('exports_files(["test.sh"])', script)
    hunk = example("JAX: plain Bazel", "diff").partition("\n@@")[2].splitlines()[1:]
    lines = [line[1:] for line in hunk if line[0] != "+-"[is_changed] and "..." not in line]
    machine.write("jax.bzl", JAX_MACRO.replace("{diff}", "\n".join(lines)))
    for package, (on_each_backend, independent) in JAX_TESTS.items():
        text = JAX_PACKAGE.format(on_each_backend=on_each_backend, independent=independent)
        machine.write(f"{package}/BUILD", text)


def test_jaxs_two_steps(workspace, machine):
    write_jax(workspace, machine, "echo mask=$TF_PER_DEVICE_MEMORY_LIMIT_MB")
    gpu_tests = ["//tests:gpu_tests", "//tests/pallas:gpu_tests"]
    others = [label.replace("gpu", "backend_independent") for label in gpu_tests]
    first = workspace.passes("--test_tag_filters=-multiaccelerator", *gpu_tests, *others)
    second = workspace.passes(
        "--test_tag_filters=multiaccelerator", *gpu_tests, "//tests/multiprocess:gpu_tests"
    )
    assert (len(first), len(second)) == (4, 3)
    assert follow(machine.simulate("4xh100"), "JAX: two steps", "--require-all") == first | second
    widths = {run["label"].partition(":")[2]: len(run["devices"]) for run in machine.runs()}
    assert widths == dict.fromkeys(first, 1) | dict.fromkeys(second, 4)
    assert workspace.mask("tests/api_gpu") == "2048"  # the script's limit on an allocation


def test_jaxs_macro_with_the_pages_lines(workspace, machine):
    write_jax(workspace, machine, "echo mask=$CUDA_VISIBLE_DEVICES $PYTHONWARNINGS", True)
    machine.write(".bazelrc", "")
    passed = follow(machine.simulate("4xh100"), "JAX: plain Bazel")
    wide = {"pmap_gpu", "shard_map_gpu", "all_reduce_gpu"}
    assert passed == wide | {"api_gpu", "ops_gpu", "util", "indexing"}
    widths = {run["label"].partition(":")[2]: len(run["devices"]) for run in machine.runs()}
    assert widths == dict.fromkeys(passed, 1) | dict.fromkeys(wide, 4)
    assert workspace.mask("tests/pmap_gpu") == "0,1,2,3 error"
    assert workspace.passes("//tests:pmap_gpu")  # with no config


def define_remote(machine, config, flags):
    machine.write(".bazelrc", f"common:{config} {' '.join(flags)}\n")


def test_jaxs_remote_job(workspace, machine, workers):
    write_jax(workspace, machine, "true")
    define_remote(machine, "rbe_linux_x86_64_cuda12", workers.cpu)
    assert follow(machine, "JAX's remote job") == {"api_gpu", "ops_gpu", "util", "indexing"}
    assert "running on the CPU" in workspace.log("tests/util")


@pytest.fixture
def xla(workspace, machine):
    """Gives what the ROCm script's filter selects, with a lane's own entries added."""
    workspace.build_file('exports_files(["test.sh"])')
    tests = f'[test(name, src = "//:test.sh", tags = tags) for name, tags in {XLA_TESTS}.items()]'
    machine.write("xla/BUILD", f'load("//:macros.bzl", "test")\n{tests}')
    return lambda added: workspace.passes(f"--test_tag_filters={ROCM},{added}", "//xla/...")


def test_xlas_rocm_lanes(xla, machine):
    single, multi = xla("requires-gpu-rocm,requires-gpu-amd,-multi_gpu"), xla("multi_gpu")
    assert (single, multi) == ({"amd", "configured"}, {"collective"})
    machine.simulate("2xmi210").write("build_tools/rocm/rocm_xla.bazelrc", "test --test_arg=x")
    assert follow(machine, "XLA: the ROCm", "--require-all") == single | multi
    assert follow(machine, "XLA: the ROCm", "--tags=-multi_gpu") == single
    assert follow(machine, "XLA: the ROCm", "--tags=multi_gpu") == multi
    assert follow(machine, "Startup options") == single | multi


def test_xlas_lane_with_no_device(xla, machine):
    old = xla("gpu,-requires-gpu-rocm,-requires-gpu-amd")
    assert follow(machine, "XLA: `gpu` tests") == old == {"compile_only", "rocm_compile_only"}


def test_xlas_remote_job(xla, workspace, machine, workers):
    define_remote(machine, "rbe_linux_cuda_nvcc", workers.cpu)
    old = f"--test_tag_filters={CI_STRINGS['xla 1xl4 single_gpu --capability=7.5']}"
    assert follow(machine, "XLA's remote job") == workspace.passes(old, "//xla/...") != set()
