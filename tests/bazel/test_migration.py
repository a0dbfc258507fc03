"""The migration page's own commands select what the old jobs do, on models of their workspaces."""

import re

import pytest

from support.bazel import Outcome
from support.ci_filters import ROCM
from support.machine import ROOT

JAX_PACKAGE = """
load("//:macros.bzl", "test")

BACKENDS = {{"cpu": [], "gpu": ["gpu", "requires-gpu-cuda", "local"], "tpu": []}}

[
    test(name + "_" + backend, src = "//:test.sh", tags = tags + ["jax_test_" + backend] + more)
    for name, tags in {on_each_backend}.items()
    for backend, more in BACKENDS.items()
]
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


def follow(machine, heading, added=""):
    """Run the first commands under that heading. Gives the tests that passed."""
    section = (ROOT / "docs/migration.md").read_text().partition(f"\n## {heading}")[2]
    commands = re.search(r"```sh\n(.*?)\n```", section, re.DOTALL)[1]
    outcome = Outcome(machine.call("sh", "-ec", f"{commands} {added}"))
    assert outcome.status == 0, outcome.output
    return outcome.named("PASSED")


def test_jaxs_two_steps(workspace, machine):
    workspace.build_file('exports_files(["test.sh"])', "echo mask=$TF_PER_DEVICE_MEMORY_LIMIT_MB")
    for package, (on_each_backend, independent) in JAX_TESTS.items():
        text = JAX_PACKAGE.format(on_each_backend=on_each_backend, independent=independent)
        machine.write(f"{package}/BUILD", text)
    gpu_tests = ["//tests:gpu_tests", "//tests/pallas:gpu_tests"]
    others = [label.replace("gpu", "backend_independent") for label in gpu_tests]
    first = workspace.passes("--test_tag_filters=-multiaccelerator", *gpu_tests, *others)
    second = workspace.passes(
        "--test_tag_filters=multiaccelerator", *gpu_tests, "//tests/multiprocess:gpu_tests"
    )
    assert (len(first), len(second)) == (4, 3)
    assert follow(machine.simulate("4xh100"), "JAX", "--require-all") == first | second
    widths = {run["label"].partition(":")[2]: len(run["devices"]) for run in machine.runs()}
    assert widths == dict.fromkeys(first, 1) | dict.fromkeys(second, 4)
    assert workspace.mask("tests/api_gpu") == "2048"  # the script's limit on an allocation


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
