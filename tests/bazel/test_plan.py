"""The plan, as tables. No Bazel is needed."""

import pytest

from accelshard.bazel.driver.limits import NO_LIMITS, Limits
from accelshard.bazel.driver.metadata import left_out_flags
from accelshard.bazel.driver.plan import make_plan
from accelshard.bazel.driver.targets import Target, Targets
from accelshard.bazel.host import Choices, Host
from accelshard.needs import WHOLE
from accelshard.pool.fit import CHOICE, FAULT, HARDWARE
from accelshard.results.estimates import Estimates

from support.stand_ins import L4, LOST


@pytest.fixture
def plan(machine, monkeypatch):
    monkeypatch.chdir(machine.cwd)

    def plan(spec, tests, *, rules="", preset=None, others=(), seconds=None, limits=NO_LIMITS):
        machine.write("accelshard.toml", f"slots-per-device = 4\n{rules}")
        host = Host(Choices(preset=preset), machine.env | {"ACCELSHARD_SIMULATE": spec})
        entries = {(test, "sm90"): {"": {"seconds": s}} for test, s in (seconds or {}).items()}
        selection = Targets(tests, list(others))
        return make_plan(host, host.rules_for_tests, selection, Estimates(entries), limits)

    return plan


@pytest.fixture
def nvidia(machine, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(machine.driver))  # for discovery's child
    return machine.nvidia


def target(name="t", tags="", **fields):
    return Target(f"//:{name}", tuple(tags.split()), **fields)


def fate(plan):
    """Of the only test: why it is left out, or its devices and its share of each."""
    if plan.left_out:
        [why] = plan.left_out
        return why.cause
    ticket = plan.steps[0].fit.ticket
    return (ticket.count, max(ticket.acceptable.values()) / WHOLE) if ticket else "cpu"


@pytest.mark.parametrize(("count", "expected"), [("1", 1), ("2", 2), ("all", 4)])
def test_a_count_in_a_targets_env_beats_its_tags(plan, count, expected):
    test = target(tags="multi_gpu", env=(("ACCELSHARD_GPUS", count),))
    assert fate(plan("4xh100", [test])) == (expected, 1)


NEED = "need = {targets = '//:t', %s}"


@pytest.mark.parametrize(
    ("spec", "tags", "rules", "expected"),
    [
        ("4xh100", "", "", (1, 0.25)),
        ("4xh100", "gpu", "", (1, 0.25)),
        ("4xh100", "no_gpu", "", "cpu"),
        ("4xh100", "multi_gpu", "", (4, 1)),
        ("4xh100", "multi_gpu requires-gpu-nvidia:2", "", (2, 1)),
        ("4xh100", "exclusive", "", (1, 1)),
        ("4xh100", "exclusive no_gpu", "", "cpu"),
        ("4xh100", "multi_gpu", NEED % "gpus = 3, memory = '50%'", (3, 0.5)),
        ("4xh100", "accelshard:gpus=2", NEED % "gpus = 3", (2, 0.25)),
        ("4xh100", "", NEED % "gpus = 0", "cpu"),
        ("4xh100", "", NEED % "gpus = 5", HARDWARE),
        ("4xh100", "", NEED % "memory = '1T'", HARDWARE),
        ("4xh100", "requires-gpu-sm100", "", HARDWARE),
        ("4xh100", "requires-gpu-sm80-only", "", HARDWARE),
        ("4xh100", "rocm-only", "", HARDWARE),
        ("4xh100", "rocm-only no_gpu", "", HARDWARE),
        ("1xh100", "multi_gpu", "", HARDWARE),
        ("1xh100", "multi_gpu no_oss", "tags = '-no_oss'", CHOICE),
        ("1xh100", "multi_gpu", "exclude = {targets = '//...', reason = 'r'}", CHOICE),
        ("1xh100", "", "exclude = {targets='//:t', when.vendor='amd', reason='r'}", (1, 0.25)),
        ("1xh100", "", "exclude = {targets = '//:t', cases = 'A.b', reason = 'r'}", (1, 0.25)),
        ("", "", "", "cpu"),
        ("", "gpu", "", HARDWARE),
    ],
)
def test_what_becomes_of_a_test(plan, spec, tags, rules, expected):
    assert fate(plan(spec, [target(tags=tags)], rules=rules)) == expected


@pytest.mark.parametrize(
    ("preset", "spec", "tags", "expected"),
    [
        ("jax", "2xh100", "multiaccelerator", (2, 0.25)),
        ("jax", "1xh100", "multiaccelerator", HARDWARE),
        ("jax", "", "jax_test_gpu", HARDWARE),
        ("xla", "2xh100", "gpu requires-gpu-sm80-only", (1, 0.25)),
        ("xla", "2xh100", "", CHOICE),
        ("xla", "2xh100", "gpu no_oss", CHOICE),
        ("xla", "2xh100", "gpu rocm-only", CHOICE),
    ],
)
def test_what_becomes_of_it_under_a_preset(plan, preset, spec, tags, expected):
    assert fate(plan(spec, [target(tags=tags)], preset=preset)) == expected


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ("gpu", (1, 0.25)),
        ("multi_gpu", FAULT),
        ("requires-gpu-sm100", FAULT),  # a lost device cannot say that it is not one
        ("requires-gpu-nvidia:4", HARDWARE),
        ("requires-gpu-amd", HARDWARE),
    ],
)
def test_a_faulty_device_is_blamed_only_for_what_it_might_have_run(plan, nvidia, tags, expected):
    nvidia({}, {"no_handle": LOST})
    assert fate(plan("", [target(tags=tags)])) == expected


@pytest.mark.parametrize(
    ("when", "expected"), [("arch = 'sm89'", FAULT), ("vendor = 'nvidia'", CHOICE)]
)
def test_an_exclusion_for_another_device_hides_no_fault(plan, nvidia, when, expected):
    nvidia(L4, {"remap_failed": 1})
    rules = f"exclude = {{targets = '//:t', when.{when}, reason = 'r'}}"
    assert fate(plan("", [target(tags="requires-gpu-sm90")], rules=rules)) == expected


def test_the_order(plan):
    tests = [
        target("widest", "multi_gpu", timeout="short"),
        target("pair_long", "requires-gpu-nvidia:2"),
        target("pair_short", "requires-gpu-nvidia:2"),
        target("eternal", size="small", timeout="eternal"),
        target("cpu_learned", "no_gpu", timeout="long"),
        target("learned", timeout="short"),
        target("large", size="large"),
        target("more_memory", "accelshard:memory=50%"),
        target("medium"),
        target("quick", timeout="eternal"),
        target("serial", "exclusive multi_gpu"),
    ]
    seconds = {"//:pair_long": 9, "//:pair_short": 2, "//:learned": 50, "//:quick": 1}
    made = plan("4xh100", tests[::-1], seconds=seconds, rules="jobs = 32")
    assert [step.target for step in made.steps] == tests
    assert made.leaders()[:5] == [0, 1, 1, 3, 3]


@pytest.mark.parametrize(
    ("tags", "jobs", "in_view"),
    [
        (["gpu", "gpu"], 64, 8),  # one need leaves no gap to fill
        (["gpu", "gpu"], 3, 3),
        (["multi_gpu"], 64, 1),
        (["gpu", "multi_gpu"], 8, 25),  # the devices keep the running tests to 8
        (["gpu", "multi_gpu"], 7, 7),
        (["gpu", "no_gpu"], 12, 12),
    ],
)
def test_how_many_tests_bazel_starts_at_once(plan, tags, jobs, in_view):
    tests = [target(f"t{n}", each) for n, each in enumerate(tags)]
    assert plan("2xh100", tests, rules=f"jobs = {jobs}").in_view == in_view


@pytest.mark.parametrize(
    ("jobs", "limits", "deferred"),
    [
        (8, Limits(), 17),
        (7, Limits(), 0),
        (8, Limits(jobs=10), 2),
        (8, Limits(test_jobs=11), 3),
        (8, Limits(charges=("cpu=1",)), 0),
    ],
)
def test_wide_tests_are_deferred_only_where_they_keep_no_other_from_starting(
    plan, jobs, limits, deferred
):
    tests = [target("narrow", "gpu"), target("wide", "multi_gpu")]
    assert plan("2xh100", tests, rules=f"jobs = {jobs}", limits=limits).most_deferred == deferred


@pytest.mark.parametrize(
    ("count", "tags", "rules", "expected"),
    [
        ("1", "requires-gpu-nvidia:2", "", (2, 1)),
        ("3", "requires-gpu-nvidia:2", "", (3, 1)),
        ("all", "requires-gpu-nvidia:2", "", (4, 1)),
        ("all", "requires-gpu-nvidia:8", "", HARDWARE),
        ("2", "multi_gpu", "", (4, 1)),
        ("1", "multi_gpu", NEED % "gpus = 2", (2, 0.25)),
        ("1", "gpu", NEED % "gpus = 2", (1, 0.25)),
        ("0", "multi_gpu", "", "cpu"),
    ],
)
def test_a_count_for_the_run_lowers_no_tag(plan, machine, count, tags, rules, expected):
    machine.env["ACCELSHARD_GPUS"] = count
    assert fate(plan("4xh100", [target(tags=tags)], rules=rules)) == expected


@pytest.mark.parametrize(
    ("tags", "ending"),
    [
        ("gpu no_oss", "it has the tag no_oss"),
        ("gpu requires-gpu-sm100", "it has the tag requires-gpu-sm100"),
        ("gpu multi_gpu xla_nvgpu_any", "it has the tag xla_nvgpu_any"),
        ("", "it has none of the tags gpu requires-gpu-nvidia requires-gpu-sm60"),
    ],
)
def test_under_a_preset_the_reason_is_the_tag_that_decided(plan, tags, ending):
    [why] = plan("2xh100", [target(tags=tags)], preset="xla").left_out
    assert f"--preset xla: {ending}" in why.reason


def test_the_metadata_of_a_large_suite_fits_a_command_line(plan):
    tests = [target(f"{'long_name_' * 6}{n}", "multi_gpu") for n in range(16_000)]
    flags = left_out_flags(plan("1xh100", [*tests, target("rare", "rocm-only")]))
    listed = sum(flag.count(" //:") for flag in flags)
    assert flags[0].endswith(f"=16001, of which {16_001 - listed} are not listed")
    assert flags[1].endswith("rocm-only: //:rare")
    assert max(map(len, flags)) < 32_000
    assert 1_000_000 < sum(map(len, flags)) < 1_010_000


def test_needs_may_outgrow_what_a_variable_holds(plan):
    needs = (f"{{targets = '//:{'long_name_' * 10}{n}', gpus = 2}}" for n in range(1000))
    made = plan("2xh100", [target("long_name_" * 10 + "999")], rules=f"need = [{','.join(needs)}]")
    assert fate(made) == (2, 0.25)


def test_other_targets_are_built_unless_something_speaks_against_it(plan):
    others = [target(tag, tag) for tag in ("gpu", "multi_gpu", "rocm-only", "no_oss", "gone")]
    rules = "tags = ['mine', '-no_oss']\nexclude = {targets = '//:gone', reason = 'r'}"
    assert plan("2xh100", [], others=others, rules=rules).built == ["//:gpu", "//:multi_gpu"]


@pytest.mark.parametrize(("gpus", "left_out"), [("", [["//:plain"]]), ("0", [])])
def test_require_all_keeps_a_test_from_falling_back_to_the_cpu(plan, machine, gpus, left_out):
    machine.env |= {"ACCELSHARD_REQUIRE_ALL": "1", "ACCELSHARD_GPUS": gpus}
    found = plan("", [target("plain"), target("cpu", "no_gpu")])
    assert list(found.left_out.values()) == left_out
    assert {misfit.cause for misfit in found.left_out} <= {HARDWARE}
