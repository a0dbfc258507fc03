"""Options, variables, their precedence, and the memory variables that follow from them."""

import re

import pytest

from accelshard.rules import Rules
from accelshard.wrapper.settings import read_settings

from support.machine import assert_refused

GROWTH = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}


def memory_variables(machine, *options, **variables):
    seen = machine.simulate("1xa100").environment(*options, **variables)
    return {k: v for k, v in seen.items() if k.startswith(("XLA_", "TF_F", "TF_PER", "CUPY_"))}


def test_a_shared_device_grows_on_demand_with_no_cap(machine):
    assert memory_variables(machine) == GROWTH


@pytest.mark.parametrize("size", ["10GiB", "10g", " 10 Gi ", "10240M", "25%"])
def test_memory_sets_the_caps(machine, size):
    assert memory_variables(machine, "--memory", size) == GROWTH | {
        "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.25",
        "TF_PER_DEVICE_MEMORY_LIMIT_MB": "10240",
        "CUPY_GPU_MEMORY_LIMIT": str(10 << 30),
    }


def test_exclusive_sets_none_of_them(machine):
    assert memory_variables(machine, "--exclusive", "--memory", "1G", TF_GPU_COUNT="1") == {}


def test_what_the_user_set_stays(machine):
    own = {"XLA_PYTHON_CLIENT_PREALLOCATE": "true", "XLA_CLIENT_MEM_FRACTION": ".5"}
    seen = memory_variables(machine, "--memory", "1G", **own)
    assert own.items() <= seen.items()
    assert "XLA_PYTHON_CLIENT_MEM_FRACTION" not in seen


@pytest.mark.parametrize(
    ("count", "slots", "limit"),
    [
        ("JAX_ACCELERATOR_COUNT", "JAX_TESTS_PER_ACCELERATOR", "2048"),
        ("TF_GPU_COUNT", "TF_TESTS_PER_GPU", "4096"),
    ],
)
@pytest.mark.parametrize("detected", [True, False])
def test_the_scripts_variables_keep_working(machine, count, slots, limit, detected):
    if detected:
        machine.nvidia({}, {}, {}, {})
    machine.env |= {count: "2", slots: "2"}
    assert machine.environment()["TF_PER_DEVICE_MEMORY_LIMIT_MB"] == limit
    assert [machine.hold().mask for _ in range(4)] == ["0", "1", "0", "1"]
    assert machine.is_full()


def test_the_scripts_count_stays_inside_an_inherited_mask(machine):
    machine.env |= {"JAX_ACCELERATOR_COUNT": "2", "CUDA_VISIBLE_DEVICES": "3,1,2"}
    assert machine.mask("--gpus", "all") == "3,1"
    assert machine.simulate("4xh100").mask("--gpus", "all") == "3,1"
    assert machine.mask(CUDA_VISIBLE_DEVICES="", ACCELSHARD_SIMULATE="") == ""


def test_each_source_beats_the_next(machine):
    machine.simulate("1xh100").write("accelshard.toml", "slots-per-device = 5")

    def slots(*options):
        return machine.devices(*options)[0]["slots"]

    assert slots() == 5
    machine.env["JAX_TESTS_PER_ACCELERATOR"] = "4"
    assert slots() == 4
    machine.env["ACCELSHARD_SLOTS_PER_DEVICE"] = " 3\r"
    assert slots() == 3
    assert slots("--slots-per-device", "2") == 2


def test_zero_gpus_takes_no_lease_and_shows_no_device(machine):
    machine.simulate("1xh100").hold("--exclusive")
    seen = machine.environment("--gpus", "0")
    assert (seen["CUDA_VISIBLE_DEVICES"], seen["ROCR_VISIBLE_DEVICES"]) == ("", "")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("gpus", "-1"),
        ("gpus", "two"),
        ("gpus", "9" * 5000),
        ("slots-per-device", "0"),
        ("memory", "10"),
        ("memory", "1,5G"),
        ("memory", "101%"),
        ("wait", "nan"),
        ("wait", "5 fortnights"),
        ("wait", "1h30"),
        ("wait", "1,5m"),
        ("wait", "m5"),
        ("wait", "-1"),
        ("min-devices", "all"),
        ("simulate", "4xh9000"),
        ("simulate", "999xh100"),
        ("ids", "serial"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_value_is_one_line_that_names_its_source(machine, name, value):
    variable = "ACCELSHARD_" + name.upper().replace("-", "_")
    assert_refused(machine.run(f"--{name}={value}", "/bin/echo"), f"--{name}: ")
    assert_refused(machine.run("/bin/echo", **{variable: value}), f"{variable}: ")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--gpu", "2", "/bin/echo"], "--gpus"),
        (["exec", "--"], "give a command"),
        (["ctest"], "accelshard exec -- ctest"),
        (["devices", "--yaml"], "devices --help"),
    ],
)
def test_a_bad_command_line_is_one_line_with_the_fix(machine, arguments, words):
    assert_refused(machine.run(*arguments), words)


def test_a_test_that_names_hardware_does_not_pass_under_the_cpu_config(machine):
    machine.write("accelshard.toml", "[[need]]\ntargets = '//:t'\nvendor = 'nvidia'")
    rules = re.search(r'cpu "--test_env=ACCELSHARD_RULES=(.*)"', machine.ok("bazelrc"))[1]
    machine.ok("/bin/true", ACCELSHARD_RULES=rules, TEST_TARGET="//:other")
    result = machine.run("/bin/true", ACCELSHARD_RULES=rules, TEST_TARGET="//:t")
    assert_refused(result, "no accelerator")


@pytest.mark.parametrize(
    "text",
    ["5400", "5400.0 s", "90m", " 90 Min\r", "1.5h", "1h30m", "1 hour 30 minutes", "5400000ms"],
)
def test_a_wait_may_have_units(text):
    assert read_settings({"wait": text}, {}, Rules()).pool.wait == 5400


def test_a_label_names_the_test_wherever_it_is_shown(machine):
    label = "Bob's run; a=b, <é>"
    holder = machine.simulate("1xh100", slots=1).hold("--label", f" {label} ", TEST_TARGET="//:t")
    assert machine.status()["leases"][0]["label"] == label
    assert f"held by {label} (" in machine.request().queued().line
    holder.release()
    assert machine.runs()[0]["label"] == label
    for text in (" ", "x" * 201):
        assert_refused(machine.run("--label", text, "/bin/echo"), "--label", "1 to 200")


def test_shards_and_workers_add_their_own_names_to_a_label(machine):
    machine.load_plugins()
    machine.simulate("1xh100").write("test_it.py", "def test_it(): pass")
    machine.ok("exec", "--label", "Unit", "--shard", "0/1", "--", "pytest", "-n", "2")
    assert {run["label"] for run in machine.runs()} == {"Unit (shard 0/1)", "Unit (shard 0/1) gw1"}
