"""The mixed_gpu config, under plain Bazel and under the one command."""

import json
import re

import pytest

from support.machine import ACCELSHARD

MIXED = "--config=mixed_gpu"
SUITE = """
    attrs_test("pair", gpus = 2, exclusive = True)
    gpu_test("every", gpus = "all", resource_tag = True)
    test("short")
    test("hang", size = "small")
"""
SCRIPT = """
    echo "mask=$CUDA_VISIBLE_DEVICES"; echo "limit=$TEST_TIMEOUT"
    case $TEST_TARGET in *hang) sleep 600;; *short) ;; *) sleep 3;; esac
"""


def results_in(file):
    """Each test's status and seconds, as a dashboard gets them."""
    events = [json.loads(line) for line in file.read_text().splitlines()]
    return {
        event["id"]["testResult"]["label"].removeprefix("//:"): (
            result["status"],
            int(result.get("testAttemptDurationMillis", 0)) / 1000,
        )
        for event in events
        if (result := event.get("testResult"))
    }


@pytest.mark.every_bazel
@pytest.mark.parametrize("is_plain", [True, False], ids=["plain", "one command"])
@pytest.mark.sampled
def test_the_build_events_have_no_waiting_and_a_true_timeout(workspace, machine, is_plain):
    workspace.build_file(SUITE, SCRIPT)
    machine.simulate("2xh100", slots=1).write("accelshard.toml", "jobs = 8")
    workspace.generate()
    arguments = [MIXED, "--test_timeout=3,60,60,60", "--build_event_json_file=events", "//..."]
    outcome = workspace.bazel("test", *arguments) if is_plain else workspace.drive(*arguments)
    results = results_in(workspace.path / "events")
    statuses = {name: status for name, (status, _) in results.items()}
    assert (outcome.status, statuses.pop("hang")) == (3, "TIMEOUT"), outcome.output
    assert statuses == dict.fromkeys(["pair", "every", "short"], "PASSED")
    # To wait for another test would add its 3 s.
    for name, own in {"pair": 3, "every": 3, "short": 0, "hang": 3}.items():
        assert own - 0.1 <= results[name][1] < own + 3
        assert "waiting" not in workspace.log(name)
    assert (workspace.mask("pair"), workspace.mask("every")) == ("0,1", "0,1")
    assert "limit=60\n" in workspace.log("short")
    assert "warning:" not in outcome.output
    if not is_plain:
        assert outcome.output.endswith("4 tests: 3 passed, 1 timed out\n")


def together(machine, count):
    """A script that ends only once so many tests have begun."""
    shared = machine.state.parent
    return f"""mktemp {shared}/began.XXXXXX
        until test $(ls {shared}/began.* | wc -l) -ge {count}; do sleep 0.05; done"""


@pytest.mark.every_bazel
def test_ordinary_tests_fill_every_slot(workspace, machine):
    workspace.build_file('[attrs_test("t%d" % n) for n in range(6)]', together(machine, 6))
    machine.simulate("2xh100", slots=3).write("accelshard.toml", "jobs = 8")
    workspace.generate()
    assert len(workspace.passes(MIXED, "--test_timeout=60", "//...")) == 6


def test_tests_with_a_slot_on_each_device_share_the_spare_slots(workspace, machine):
    workspace.build_file(
        '[attrs_test("t%d" % n, gpus = "all" if n < 2 else 1) for n in range(4)]',
        together(machine, 4),
    )
    machine.simulate("2xh100", slots=4).write("accelshard.toml", "jobs = 4")
    workspace.generate()
    assert len(workspace.passes(MIXED, "--test_timeout=60", "//...")) == 4


@pytest.mark.every_bazel
def test_a_larger_test_runs_beside_as_many_others_as_it_leaves_devices(workspace, machine):
    workspace.build_file(
        'attrs_test("pair", gpus = 2, exclusive = True)\ntest("a")\ntest("b")', together(machine, 3)
    )
    machine.simulate("4xh100").write("accelshard.toml", "jobs = 8")
    workspace.generate()
    assert len(workspace.passes(MIXED, "--test_timeout=60", "//...")) == 3


@pytest.mark.parametrize(("spec", "jobs"), [("4xh100", 8), ("4xh100", 4), ("2xh100,2xl4", 8)])
@pytest.mark.sampled
def test_no_test_of_any_size_waits_for_another(workspace, machine, spec, jobs):
    needs = ["", "", "", "gpus = 2", "gpus = 3, exclusive = True", "memory = '60%'"]
    needs += ["gpus = 'all'", "gpus = 'all', exclusive = True"]
    tests = [f'attrs_test("t{n}", {need})' for n, need in enumerate(needs * 2)]
    workspace.build_file("\n".join(tests), "sleep 0.1")
    machine.simulate(spec, slots=2).write("accelshard.toml", f"jobs = {jobs}")
    workspace.generate()
    names = workspace.passes(MIXED, "//...")
    assert (len(names), [name for name in names if "waiting" in workspace.log(name)]) == (16, [])


@pytest.mark.parametrize(
    ("spec", "jobs", "options", "amount", "weight"),
    [
        ("2xh100", 64, [], 1, "0.015625000"),  # the ordinary tests may fill a device
        ("2xh100", 63, [], 1, "0.015873015"),
        ("2xh100", 60, [], 2, "0"),
        ("2xh100", 8, [], 28, "0"),
        ("2xh100", 8, ["--preset=jax"], 8, "0"),
        ("1xh100,1xl4", 4, [], 1, "0.250000000"),
        ("4xv6e", 2, [], 1, "0.500000000"),
    ],
)
def test_only_slots_that_are_always_free_are_spare(machine, spec, jobs, options, amount, weight):
    machine.simulate(spec).write("accelshard.toml", f"jobs = {jobs}")
    text = machine.ok("bazelrc", *options)
    found = re.findall(r"mixed_gpu --\w+=accelshard_slot_on_each=(.*)", text)
    assert found == [str(amount), weight]


@pytest.mark.every_bazel
def test_every_way_to_run_declares_the_resources(workspace, machine):
    workspace.build_file(
        """attrs_test("large", memory = "50%", env = {"A": "b"}, tags = ["mine"])
        attrs_test("every", gpus = "all")
        attrs_test("small")
        gpu_test("released", gpus = 2, exclusive = True)
        test("cpu", tags = ["resources:accelshard_host:1"])""",
        'echo "mask=$CUDA_VISIBLE_DEVICES$A"',
    )
    machine.simulate("2xh100")
    workspace.generate()
    assert workspace.passes("--config=single_gpu", "//...") == {"large", "small", "cpu"}
    assert workspace.passes("--config=multi_gpu", "//...") == {"every", "released"}
    assert workspace.passes("--config=cpu", "//...") == {"cpu"}
    assert len(workspace.drives("//...").named("PASSED")) == 5
    assert workspace.drives("--tags=mine", "//...").named("PASSED") == {"large"}
    assert workspace.mask("large").endswith("b")
    names = [f"--test_env={name}" for name in machine.env if name.startswith("ACCELSHARD_")]
    assert workspace.passes(f"--run_under={ACCELSHARD}", *names, "//:released", "//:small")


@pytest.mark.parametrize("options", [[], ["--preset=xla"]])
def test_what_the_host_cannot_serve_is_left_out(workspace, machine, options):
    workspace.build_file(
        """attrs_test("fits", memory = "22GiB", arch = ["sm89", "gfx942"])
        attrs_test("pair", gpus = 2)
        attrs_test("four", gpus = 4)
        attrs_test("large", memory = "40GiB")
        attrs_test("hopper", arch = ["sm90", "sm100"])
        attrs_test("amd", vendor = "amd")"""
    )
    workspace.generate("--simulate=2xl4", *options)
    assert workspace.passes(MIXED, "//...") == {"fits", "pair"}


def test_a_larger_test_with_no_resource_tag_gets_its_need_and_is_named(workspace, machine):
    workspace.build_file(
        """gpu_test("released", gpus = 2)
        test("ruled")
        attrs_test("ruled_wider", gpus = "all")
        attrs_test("tagged", gpus = "all")
        test("small")"""
    )
    machine.simulate("2xh100").write(
        "accelshard.toml", "need = {targets = '//:rul*', memory = '50%'}"
    )
    workspace.generate()
    plain = workspace.bazel("test", MIXED, "//...")
    assert (plain.status, workspace.mask("released")) == (0, "0,1")
    expected = ["//:released", "//:ruled", "//:ruled_wider"]
    assert sorted(re.findall(r"warning: (\S+) needs more", plain.output)) == expected
    [line] = re.findall("want of a resource tag on (.*);", workspace.drives(MIXED, "//...").output)
    assert sorted(line.split()) == expected


def test_the_one_command_runs_what_a_config_for_other_hardware_excludes(workspace, machine):
    workspace.build_file('test("a")\ntest("b")')
    machine.write("accelshard.toml", "exclude = {targets='//:b', when.arch='sm89', reason='r'}")
    workspace.generate("--remote", "--simulate=4xl4")
    outcome = workspace.drives(MIXED, "//...", ACCELSHARD_SIMULATE="1xh100")
    assert outcome.named("PASSED") == {"a", "b"}


@pytest.mark.every_bazel
def test_the_one_command_accounts_for_what_the_config_would_drop(workspace, machine):
    workspace.build_file(
        """test("kept")
        test("tagged", tags = ["multi_gpu"])
        attrs_test("eight", gpus = 8)
        test("internal", tags = ["no_oss"])
        test("excluded")
        test("unwanted")
        test("slow", tags = ["slow"])"""
    )
    machine.simulate("2xh100").write(
        "accelshard.toml", "exclude = {targets = '//:excluded', reason = 'hangs'}"
    )
    workspace.generate("--tags=-no_oss", "--prefix=gpu_")
    machine.write(".bazelrc", "import accelshard.bazelrc\ntest:ci --config=gpu_mixed_gpu")
    outcome = workspace.drives("--config=ci", "--", "//...", "-//:unwanted")
    assert outcome.named("PASSED") == {"kept", "tagged", "slow"}
    assert workspace.mask("tagged") == "0,1"
    reasons = dict(re.findall(r"left out //:(\S+): (\S+)", outcome.output))
    assert reasons == {"eight": "the", "internal": "filtered", "excluded": "excluded:"}
    assert workspace.drive("--require-all", "--config=ci", "//...").status == 125
    own = workspace.drives("--config=ci", "--test_tag_filters=slow", "//...")
    assert own.output.endswith("1 test: 1 passed\n")


@pytest.mark.every_bazel
def test_the_one_command_needs_no_generated_file(workspace, machine):
    workspace.build_file('attrs_test("t", gpus = 2)', SCRIPT.replace("sleep 3", ""))
    machine.simulate("2xh100")
    workspace.drives(MIXED, "--test_timeout=77", "--build_event_json_file=events", "//...")
    assert (workspace.mask("t"), "limit=77\n" in workspace.log("t")) == ("0,1", True)
    assert "--test_timeout=1000077" not in (workspace.path / "events").read_text()
    warned = workspace.drives(MIXED, "--local_test_jobs=2", "//...")
    assert "--local_test_jobs makes Bazel ignore resources" in warned.output


def test_a_run_with_a_build_event_service_is_told_of_the_config_once(workspace, machine, casd):
    workspace.build_file('test("a")\ntest("b")')
    machine.simulate("1xh100")
    # This server has no such service, which fails no run that does not wait for it.
    service = [f"--bes_backend={casd()[0]}", "--bes_upload_mode=fully_async"]
    outputs = [
        workspace.drive(*flags, "//...").output for flags in (service, [*service, MIXED], [])
    ]
    assert [output.count("add --config=mixed_gpu") for output in outputs] == [1, 0, 0]
    assert all("2 tests: 2 passed" in output for output in outputs)
