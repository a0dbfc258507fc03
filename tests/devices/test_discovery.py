"""Discovery as a whole: sharing, failure, health, and simulation."""

import fcntl
import shutil

import psutil
import pytest

from support import sysfs
from support.machine import PATIENCE, assert_refused, eventually
from support.stand_ins import L4, LOST


def test_a_host_with_no_accelerator_runs_on_the_cpu_and_says_so(machine):
    result = machine.run("--exclusive", "/bin/echo", "ran")
    assert (result.returncode, result.stdout) == (0, "ran\n")
    assert "running on the CPU" in result.stderr
    assert machine.devices() == []
    assert_refused(machine.run("--gpus", "1", "/bin/echo"), "no accelerator")


@pytest.mark.parametrize(
    ("driver", "words"),
    [({"init": 18}, "version mismatch"), ({"init": 9}, "Not Loaded"), ({"crash": 1}, "last words")],
)
def test_a_broken_driver_is_an_error_in_its_own_words(machine, driver, words):
    machine.nvidia({}, **driver)
    assert_refused(machine.run("/bin/echo"), words)
    assert machine.mask("--gpus", "0") == ""
    machine.nvidia({})
    assert machine.mask() == "0"


@pytest.mark.parametrize(
    ("gpus", "driver"), [([], {"init": 9}), ([{}], {"init": 18}), ([{"failing": LOST}], {})]
)
def test_no_gpus_gets_every_command_past_a_bad_driver(machine, gpus, driver):
    machine.load_plugins()
    machine.write("test_a.py", "def test_a(): pass")
    machine.write("MODULE.bazel", "")
    on_a_cpu_host = machine.ok("tags")
    machine.nvidia(*gpus, **driver)
    assert machine.run("tags").returncode == 125
    machine.env["ACCELSHARD_GPUS"] = "0"
    assert machine.ok("tags") == on_a_cpu_host
    machine.ok("bazelrc", "-o", "accelshard.bazelrc")
    assert "test:cpu --test_tag_filters" in (machine.cwd / "accelshard.bazelrc").read_text()
    for command in ("exclusions", "doctor", "status", "exec --shards=2 -- pytest"):
        machine.ok(*command.split())
    assert "1 passed" in machine.ok("pytest")
    assert machine.run("tags", "--min-devices=1").returncode == 125


def test_no_gpus_takes_only_a_missing_driver_for_a_host_with_no_device(machine):
    machine.load_plugins()
    machine.write("test_a.py", "import pytest\n@pytest.mark.accelerator(gpus=1)\ndef test_a(): 1/0")
    machine.write("test_b.py", "def test_b(): pass")
    machine.env["ACCELSHARD_GPUS"] = "0"
    machine.nvidia(init=9)
    assert (machine.devices(), machine.run("tags").stderr) == ([], "")
    assert "1 passed, 1 skipped" in machine.ok("pytest")
    sysfs.kfd(machine.sysroot, {})
    assert_refused(machine.run("devices"), "Not Loaded")
    machine.nvidia({}, init=18)
    assert "going on without devices: the NVIDIA driver is broken" in machine.run("tags").stderr
    assert machine.run("pytest").returncode == 125


def test_no_gpus_excuses_no_mistake_of_the_users(machine):
    machine.nvidia(L4, {})
    machine.env["ACCELSHARD_GPUS"] = "0"
    assert_refused(machine.run("tags", CUDA_VISIBLE_DEVICES="0"), "ambiguous")
    assert_refused(machine.run("tags", ACCELSHARD_SYSROOT="/absent"), "not a directory")


def test_no_gpus_does_not_hide_a_sound_host_from_the_filters(machine):
    machine.nvidia({}, {})
    assert machine.ok("tags", ACCELSHARD_GPUS="0") == machine.ok("tags")


def test_device_nodes_without_their_library_are_an_error(machine):
    sysfs.put(machine.sysroot / "dev/nvidia0")
    assert_refused(machine.run("/bin/echo"), "LD_LIBRARY_PATH")


def test_a_hung_driver_is_given_up_on_once_for_everyone(machine):
    machine.nvidia({}, hang=1)
    for wrapper in [machine.start("/bin/echo") for _ in range(3)]:
        assert wrapper.wait(PATIENCE) == 125
        assert b"did not answer in 20 s" in wrapper.stderr.read()
    assert machine.discoveries() == 1


def test_64_wrappers_starting_together_cause_one_discovery(machine):
    machine.nvidia({}, {})
    wrappers = [machine.start("/bin/true") for _ in range(64)]
    assert [wrapper.wait(PATIENCE) for wrapper in wrappers] == [0] * 64
    assert machine.discoveries() == 1


def test_a_discovery_that_is_published_just_after_a_wrapper_looked_serves_it(machine):
    machine.nvidia({})
    machine.mask()
    [lock] = machine.state.glob("inventory.*.lock")
    inventory = lock.with_suffix("")
    draft = inventory.rename(machine.state / "draft")

    def waits_for_its_turn(wrapper):
        lock.touch()  # a discoverer's sign of life
        return str(lock) in [file.path for file in psutil.Process(wrapper.pid).open_files()]

    with lock.open() as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        wrapper = machine.start("/bin/true")
        eventually(lambda: waits_for_its_turn(wrapper))
        draft.rename(inventory)
    assert (wrapper.wait(PATIENCE), machine.discoveries()) == (0, 1)


def test_a_gpu_that_dies_under_a_test_gets_no_more(machine):
    uuids = machine.nvidia({}, {})
    assert machine.mask() == "0"
    machine.nvidia({"no_handle": LOST}, {})
    assert machine.run("/bin/false").returncode == 1
    assert machine.mask() == uuids[1]


def test_many_failures_cause_few_health_checks_yet_a_death_is_noticed(machine):
    uuids = machine.nvidia({}, {})
    wrappers = [machine.start("/bin/false") for _ in range(40)]
    assert {wrapper.wait(PATIENCE) for wrapper in wrappers} == {1}
    assert machine.discoveries() < 15
    machine.nvidia({"failing": LOST}, {})
    machine.run("/bin/false")
    eventually(lambda: machine.mask() == uuids[1])


def test_waiters_fail_when_their_request_can_no_longer_fit(machine):
    machine.nvidia({}, {})
    machine.hold("--gpus", "2", "--exclusive")
    first, second = machine.request().queued(), machine.request("--gpus", "2").queued()
    machine.nvidia({}, {"remap_failed": 1})
    machine.devices()
    assert second.process.wait(PATIENCE) == 125
    assert b"row remapping has failed" in second.process.stderr.read()
    assert first.process.poll() is None


def test_with_every_gpu_bad_tests_fail_and_do_not_move_to_the_cpu(machine):
    machine.nvidia({"failing": LOST}, {"mode": 2})
    assert_refused(machine.run("/bin/echo"), "GPU is lost", "Prohibited")
    assert_refused(machine.run("tags"), "GPU is lost")


def test_a_last_device_that_vanishes_mid_run_does_not_mean_the_cpu(machine):
    sysfs.kfd(machine.sysroot, {})
    machine.ok("/bin/true")
    shutil.rmtree(machine.sysroot / sysfs.TOPOLOGY / "nodes/1")
    machine.run("/bin/false")
    assert_refused(machine.run("/bin/echo"), "no longer lists")


def test_simulated_devices_are_marked_everywhere(machine):
    machine.simulate(" 2 X H100, l4")
    assert [(d["arch"], d["slots"], d["simulated"]) for d in machine.devices()] == [
        ("sm90", 32, True),
        ("sm90", 32, True),
        ("sm89", 11, True),
    ]
    assert "simulated" in machine.run("/bin/true").stderr
    machine.hold()
    assert machine.status()["leases"][0]["simulated"]
    for command in ("devices", "status", "report", "doctor"):
        assert "simulated" in machine.ok(command)
