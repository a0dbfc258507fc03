"""Shares, slots, and how long a lease lasts."""

import fcntl
import os
import signal

import pytest

from support.machine import Holder, assert_refused, eventually


def test_tests_are_spread_before_they_double_up(machine):
    machine.simulate("3xh100", slots=2)
    assert [machine.hold().mask for _ in range(6)] == ["0", "1", "2", "0", "1", "2"]
    assert machine.is_full()


def test_different_kinds_of_share_add_up_to_one_device(machine):
    machine.simulate("1xa100")
    for options in (["--slots-per-device", "4"], ["--memory", "10GiB"], ["--memory", " 50 %"]):
        machine.hold(*options)
    assert [lease["share"] for lease in machine.status()["leases"]] == [0.25, 0.25, 0.5]
    assert machine.is_full("--memory", "1M")


def test_several_devices_come_together_or_not_at_all(machine):
    machine.simulate("2xh100", slots=1)
    holder = machine.hold()
    waiter = machine.request("--gpus", "2").queued()
    status = machine.status()
    assert (len(status["leases"]), status["waiting"][0]["gpus"]) == (1, 2)
    holder.release()
    assert waiter.granted().mask == "0,1"


def test_a_request_goes_only_to_devices_that_can_hold_it(machine):
    machine.simulate("1xl4,2xh100")
    assert machine.mask("--memory", "40GiB") == "1"
    assert machine.mask(ACCELSHARD_MIN_CAPABILITY="9.0") == "1"
    assert machine.mask("--gpus", "2") == "1,2"


@pytest.mark.parametrize(
    ("options", "words"),
    [(["--gpus", "3"], "needs 3 devices, but this host has 2"), (["--memory", "1T"], "81559 MiB")],
)
def test_a_request_that_can_never_fit_fails_at_once(machine, options, words):
    machine.simulate("2xh100").hold("--gpus", "all", "--exclusive")
    assert_refused(machine.run(*options, "/bin/echo"), words)


def slot_of(holder):
    return int(holder.variables()["ACCELSHARD_SLOT"])


def test_a_slot_is_the_lowest_number_that_no_live_lease_has(machine):
    machine.simulate("2xh100")
    holders = [machine.hold(), machine.hold("--gpus", "2"), machine.hold(CUDA_VISIBLE_DEVICES="1")]
    assert [slot_of(holder) for holder in holders] == [0, 1, 2]
    holders[0].process.kill()  # its test runs on
    holders[1].release()
    assert [slot_of(machine.hold(ACCELSHARD_SLOT="7")) for _ in range(2)] == [1, 3]
    assert "ACCELSHARD_SLOT" not in machine.environment("--gpus", "0")


@pytest.mark.parametrize("ledger_is_locked", [False, True])
def test_tests_that_start_together_get_different_slots(machine, ledger_is_locked):
    machine.simulate("2xh100").mask()
    descriptor = os.open(machine.state, os.O_RDONLY)
    if ledger_is_locked:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    requests = [machine.request() for _ in range(24)]
    slots = {slot_of(request.granted()) for request in requests}
    assert len(slots) == 24
    assert ledger_is_locked or max(slots) == 23
    os.close(descriptor)


def test_a_lease_outlives_a_killed_wrapper_but_not_its_test(machine):
    holder = machine.simulate("1xh100", slots=1).hold()
    holder.process.kill()
    holder.process.wait()
    waiter = machine.request().queued()
    assert "its test runs on" in machine.ok("status")
    os.kill(holder.test_pid, signal.SIGKILL)
    waiter.granted().release()
    only_history = [f"history.{os.getuid()}.public"]
    eventually(lambda: [path.name for path in machine.state.iterdir()] == only_history)


def test_a_lease_outlives_a_test_closing_its_descriptors(machine):
    machine.simulate("1xh100", slots=1)
    code = "import os; os.closerange(3, 4096); print(os.getpid(), flush=True); input()"
    Holder(machine.start("exec", "--", "python", "-c", code)).granted()
    assert machine.is_full()
