"""Nothing depends on the wall clock running forward, or on one stopped process."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from support.bazel import unavailable
from support.machine import ACCELSHARD, PATIENCE, Holder, eventually
from support.stand_ins import LOST


@pytest.fixture
def set_clock(machine):
    """Sets the wall clock of all the machine's processes, as libfaketime spells it."""
    if not (library := next(Path("/usr/lib").glob("*/faketime/libfaketime.so.1"), None)):
        unavailable("libfaketime is not installed")
    file = machine.folder / "clock"
    machine.env |= {
        "LD_PRELOAD": str(library),
        "FAKETIME_TIMESTAMP_FILE": str(file),
        "FAKETIME_NO_CACHE": "1",
        "DONT_FAKE_MONOTONIC": "1",
        "NO_FAKE_STAT": "1",
        "FAKE_UTIME": "0",
    }

    def set_to(text):
        file.with_name("draft").write_text(f"{text}\n")
        file.with_name("draft").rename(file)

    set_to("+0")
    return set_to


STEPS = ["-3600", "+3600", "2020-01-01 00:00:00"]  # the last stands still


@pytest.mark.parametrize("step", STEPS)
def test_the_queue_keeps_its_order(machine, set_clock, step):
    older = machine.simulate("1xh100", slots=2).hold()
    large = machine.request("--exclusive").queued()
    set_clock(step)
    younger = machine.hold()
    older.release()
    small = machine.request().queued()
    younger.release()
    large.granted().release()
    small.granted()


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.sampled
def test_a_stopped_waiter_is_passed_over(machine, set_clock, step):
    set_clock(step)
    holder = machine.simulate("1xh100", slots=1).hold()
    first, second = machine.request().queued(), machine.request().queued()
    first.process.send_signal(signal.SIGSTOP)
    holder.release()
    second.granted()


@pytest.mark.parametrize("step", STEPS)
def test_a_run_across_a_step_is_recorded_with_its_true_length(machine, set_clock, step):
    holder = machine.simulate("1xh100").hold()
    set_clock(step)
    holder.release()
    [run] = machine.runs()
    assert 0 < run["seconds"] < PATIENCE


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.sampled
def test_health_is_still_checked(machine, set_clock, step):
    uuids = machine.nvidia({}, {})
    machine.run("/bin/false")
    set_clock(step)
    assert (machine.mask(), machine.discoveries()) == ("0", 2)
    for _ in range(3):  # the burst of checks is spent
        machine.run("/bin/false")
    machine.nvidia({"failing": LOST}, {})
    machine.run("/bin/false")
    eventually(lambda: machine.mask() == uuids[1])


def test_a_waiter_in_a_time_namespace_keeps_its_place(machine, as_root):
    shifted = ["unshare", "--time", "--monotonic=86400", "--fork"]
    if subprocess.run([*shifted, "true"]).returncode:
        pytest.skip("this kernel has no time namespaces")
    older = machine.simulate("1xh100", slots=2).hold()
    Holder(machine.spawn(*shifted, ACCELSHARD, "--exclusive", "/bin/true")).queued()
    machine.hold()
    older.release()
    assert machine.is_full()


def stopped_in_discovery(machine, *options):
    """A wrapper and its child, stopped as by Ctrl-Z while the driver is slow to answer."""
    gate = machine.driver / "gate"
    machine.nvidia({}, {}, gated=1)
    wrapper = machine.request(*options)
    eventually(lambda: (machine.driver / "calls").exists())
    os.killpg(wrapper.process.pid, signal.SIGSTOP)
    gate.touch()
    return wrapper


def test_a_wrapper_stopped_in_discovery_holds_up_nobody_and_publishes_nothing_stale(machine):
    stopped = stopped_in_discovery(machine)
    uuids = machine.nvidia({"failing": LOST}, {})
    assert machine.mask("--wait", "15") == uuids[1]
    os.killpg(stopped.process.pid, signal.SIGCONT)
    assert stopped.granted().mask == machine.mask() == uuids[1]
    assert machine.discoveries() == 2


def test_time_spent_stopped_is_not_held_against_the_driver(machine):
    stopped = stopped_in_discovery(machine, "--wait", "1")
    (machine.driver / "gate").unlink()
    # This other wrapper uses up more than the stopped one's whole patience, running.
    assert machine.run("exec", "--wait", "1", "true").returncode == 75
    (machine.driver / "gate").touch()
    os.killpg(stopped.process.pid, signal.SIGCONT)
    assert stopped.granted().mask == "0"


def test_a_wait_bounds_discovery_too_and_blames_nobody_for_others(machine):
    machine.nvidia({}, gated=1)
    patient = machine.request()
    eventually(lambda: (machine.driver / "calls").exists())
    result = machine.run("exec", "--wait", "1", "true")
    assert (result.returncode, "gave up waiting" in result.stderr) == (75, True)
    (machine.driver / "gate").touch()
    assert patient.granted().mask == "0"
    assert machine.discoveries() == 1
