"""`accelshard tags`."""

import pytest

from accelshard.bazel.filters import passes

from support.ci_filters import CI_STRINGS
from support.machine import assert_refused


def tags(machine, *options):
    return machine.ok("tags", *options).strip().split(",")


TESTS = {
    "untagged": [],
    "gpu": ["gpu"],
    "no_gpu": ["no_gpu"],
    "nvidia": ["gpu", "requires-gpu-nvidia", "cuda-only"],
    "amd": ["gpu", "requires-gpu-rocm"],
    "sm80": ["requires-gpu-sm80"],
    "sm80_only": ["gpu", "requires-gpu-sm80-only"],
    "sm90_only": ["requires-gpu-sm90-only"],
    "sm100": ["requires-gpu-sm100"],
    "tpu": ["jax_test_tpu"],
    "multi": ["gpu", "multi_gpu"],
    "jax_multi": ["jax_test_gpu", "multiaccelerator"],
    "two": ["requires-gpu-nvidia:2"],
    "two_sm80_only": ["multi_gpu", "requires-gpu-sm80-only:2"],
    "eight": ["multi_gpu", "requires-gpu-nvidia:8"],
}


@pytest.mark.parametrize(
    ("tag", "configs"),
    [
        ("requires-gpu-sm90-full", ["single_gpu"]),
        ("requires-gpu-sm90-full:2", ["multi_gpu"]),
        ("requires-gpu-sm100-full", []),
        ("requires-gpu-nvidia:1", ["single_gpu"]),
        ("requires-gpu-amd:1", []),
        ("requires-gpu-sm100:1", []),
    ],
)
def test_other_spellings_of_a_tag_are_judged_too(machine, tag, configs):
    machine.simulate("4xh100")
    every = ("single_gpu", "multi_gpu", "cpu")
    assert [name for name in every if passes([tag], tags(machine, "--config", name))] == configs


def selected(entries):
    return " ".join(name for name, test_tags in TESTS.items() if passes(test_tags, entries))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("4xh100 --config single_gpu", "untagged gpu nvidia sm80 sm90_only"),
        ("4xh100 --config multi_gpu", "multi jax_multi two"),
        ("4xh100 --config cpu", "untagged no_gpu"),
        ("4xh100", "untagged gpu no_gpu nvidia sm80 sm90_only multi jax_multi two"),
        ("1xh100", "untagged gpu no_gpu nvidia sm80 sm90_only"),
        ("8xa100 --config multi_gpu", "multi jax_multi two two_sm80_only eight"),
        ("1xl4 --config single_gpu --capability 7.5", "untagged gpu nvidia"),
        ("1xh100,1xl4 --config single_gpu", "untagged gpu nvidia sm80"),
        ("2xmi210 --config single_gpu", "untagged gpu amd"),
        ("2xmi210 --config MULTI_GPU", "multi jax_multi"),
        ("4xv6e --config single_gpu", "untagged tpu"),
        ("4xh100 --config single_gpu --tags=gpu,-cuda-only", "gpu"),
    ],
)
def test_the_filter_selects_what_the_hardware_can_run(machine, options, expected):
    assert selected(tags(machine, "--simulate", *options.split())) == expected


def test_a_capability_alone_describes_a_worker(machine):
    assert selected(tags(machine)) == "untagged no_gpu"
    assert selected(tags(machine, "--capability", "8.0")).endswith("nvidia sm80 sm80_only")


def test_multi_gpu_drops_the_projects_positive_tags_with_a_warning(machine):
    machine.simulate("2xh100").write("accelshard.toml", 'tags = ["+gpu", "-jax_test_gpu"]')
    result = machine.run("tags", "--config", "multi_gpu")
    assert selected(result.stdout.strip().split(",")) == "multi two"
    assert "drops gpu" in result.stderr


def test_a_config_that_the_host_cannot_serve_fails_with_the_reason(machine):
    assert_refused(machine.run("tags", "--config", "single_gpu"), "this host has 0")
    assert_refused(machine.simulate("1xh100").run("tags", "--config", "multi_gpu"), "host has 1")


@pytest.mark.parametrize("job", CI_STRINGS)
def test_presets_give_the_entries_of_their_projects_ci(machine, job):
    preset, spec, config, *rest = job.split()
    ours = tags(machine, "--preset", preset, "--simulate", spec, "--config", config, *rest)
    assert set(ours) == set(CI_STRINGS[job].split(","))


def test_jaxs_rocm_preset_admits_no_single_gpu_test_to_multi_gpu(machine):
    entries = tags(machine.simulate("4xmi210"), "--preset", "jax", "--config", "multi_gpu")
    assert passes(["jax_test_gpu", "multiaccelerator"], entries)
    assert not passes(["jax_test_gpu"], entries)


@pytest.mark.parametrize(
    ("preset", "expected"), [("xla", "sm80 sm80_only"), ("jax", "untagged gpu")]
)
def test_a_preset_with_no_config_selects_single_and_multi_gpu_tests(machine, preset, expected):
    chosen = selected(tags(machine.simulate("2xh100"), "--preset", preset))
    assert expected in chosen
    assert " multi " in chosen
