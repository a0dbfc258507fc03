"""--min-devices: a job that insists on its hardware."""

import pytest

from support.machine import assert_refused
from support.stand_ins import LOST

COMMANDS = [
    "exec -- echo",
    "exec --gpus 0 -- echo",
    "exec --shards 2 -- echo",
    "exec --shard 0/2 -- echo",
    "tags",
    "exclusions",
    "bazelrc",
    "bazel test //...",
]


@pytest.mark.parametrize("command", COMMANDS)
def test_whatever_runs_or_selects_tests_insists(machine, command):
    machine.nvidia({}, {"failing": LOST})
    verb, *rest = command.split()
    for result in (
        machine.run(verb, "--min-devices", "2", *rest),
        machine.run(verb, *rest, ACCELSHARD_MIN_DEVICES="2"),
    ):
        assert_refused(result, "is 2, but the pool has 1 usable device", "GPU is lost")


def test_so_do_the_short_form_the_plugin_and_doctor(machine):
    machine.env["ACCELSHARD_MIN_DEVICES"] = "1"
    machine.write("test_it.py", "def test_it(): pass")
    assert_refused(machine.run("/bin/echo"), "0 usable devices")
    assert_refused(machine.call("pytest", "--accelshard"), "0 usable devices")
    assert machine.run("doctor").returncode == 1
    assert machine.devices() == []
    machine.simulate("1xh100").ok("/bin/echo")


@pytest.mark.parametrize(
    "variables",
    [
        {"ACCELSHARD_SIMULATE": "4xh100", "CUDA_VISIBLE_DEVICES": "0"},
        {"ACCELSHARD_SIMULATE": "4xh100", "TF_GPU_COUNT": "1"},
        {"JAX_ACCELERATOR_COUNT": "4"},
    ],
)
def test_devices_that_are_hidden_or_only_assumed_do_not_count(machine, variables):
    assert_refused(machine.run("--min-devices", "2", "/bin/echo", **variables), "usable device")
    machine.ok("--min-devices", "0", "/bin/echo", ACCELSHARD_MIN_DEVICES="2", **variables)


def test_a_run_inside_a_lease_does_not_repeat_the_check_but_may_raise_it(machine):
    machine.simulate("2xh100").env["ACCELSHARD_MIN_DEVICES"] = "2"
    inside = ["exec", "--", "accelshard", "exec", "--", "accelshard", "exec"]
    machine.ok(*inside, "true")
    assert machine.run(*inside, "--min-devices", "3", "true").returncode == 125


def test_it_stays_out_of_bazels_cache_key(machine):
    machine.simulate("2xh100")
    assert machine.ok("bazelrc", ACCELSHARD_MIN_DEVICES="2") == machine.ok("bazelrc")
