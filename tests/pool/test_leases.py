"""Shares, the queue, and nesting."""

import os
import signal

import pytest

from support.machine import ACCELSHARD, PATIENCE, Holder, assert_refused, eventually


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


def test_a_waiter_says_whom_it_waits_for(machine):
    machine.simulate("1xh100").hold("--exclusive", TEST_TARGET="//tests:hog")
    assert "held by //tests:hog" in machine.request().queued().line
    assert "1 request ahead" in machine.request().queued().line
    view = machine.ok("status")
    assert "//tests:hog" in view
    assert "WAITING" in view


def test_the_queue_is_served_in_order(machine):
    holder = machine.simulate("1xh100", slots=1).hold()
    for waiter in [machine.request().queued() for _ in range(5)]:
        holder.release()
        holder = waiter.granted()


def test_small_requests_do_not_starve_a_large_one(machine):
    holder = machine.simulate("2xh100").hold()
    large = machine.request("--gpus", "2", "--exclusive").queued()
    small = machine.request().queued()
    holder.release()
    large.granted().release()
    small.granted()


def test_a_waiter_holds_up_only_those_who_want_its_devices(machine):
    machine.simulate("2xh100", slots=1).hold(CUDA_VISIBLE_DEVICES="0")
    machine.request(CUDA_VISIBLE_DEVICES="0").queued()
    assert machine.mask("--wait", "0") == "1"


@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGKILL, signal.SIGINT])
def test_a_stopped_or_killed_waiter_does_not_hold_up_the_queue(machine, number):
    holder = machine.simulate("1xh100", slots=1).hold()
    first, second = machine.request().queued(), machine.request().queued()
    first.process.send_signal(number)
    holder.release()
    second.granted().release()
    if number == signal.SIGSTOP:
        first.process.send_signal(signal.SIGCONT)
        first.granted()
    else:
        assert (first.process.wait(PATIENCE), first.process.stderr.read()) == (-number, b"")


@pytest.mark.parametrize("limit", [{"ACCELSHARD_WAIT": "0.5"}, {"TEST_TIMEOUT": "1"}])
def test_a_wait_that_runs_out_is_75(machine, limit):
    machine.simulate("1xh100").hold("--exclusive")
    result = machine.run("/bin/echo", **limit)
    assert (result.returncode, result.stdout) == (75, "")
    assert "gave up after 0.5 s" in result.stderr
    assert machine.status()["waiting"] == []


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


def test_a_lease_outlives_a_killed_wrapper_but_not_its_test(machine):
    holder = machine.simulate("1xh100", slots=1).hold()
    holder.process.kill()
    holder.process.wait()
    waiter = machine.request().queued()
    assert "its test runs on" in machine.ok("status")
    os.kill(holder.test_pid, signal.SIGKILL)
    waiter.granted().release()
    eventually(
        lambda: [path.name for path in machine.state.iterdir()] == [f"history.{os.getuid()}"]
    )


def test_a_lease_outlives_a_test_closing_its_descriptors(machine):
    machine.simulate("1xh100", slots=1)
    code = "import os; os.closerange(3, 4096); print(os.getpid(), flush=True); input()"
    Holder(machine.start("exec", "--", "python", "-c", code)).granted()
    assert machine.is_full()


def test_a_nested_run_uses_its_parents_lease(machine):
    machine.hold("--simulate", "2xh100", "--exclusive")
    nested = [ACCELSHARD, "exec", "--exclusive", "--", *Holder.COMMAND]
    assert (
        Holder(machine.start("--simulate", "2xh100", "--exclusive", *nested)).granted().mask == "1"
    )
    assert len(machine.status()["leases"]) == 2


def test_nested_runs_are_spread_over_the_parents_devices(machine):
    show = "accelshard exec -- printenv CUDA_VISIBLE_DEVICES"
    script = f"accelshard exec -- sh -c 'echo up; exec sleep 600' | (read _; {show}; kill 0)"
    parent = machine.simulate("2xh100").start("exec", "--gpus", "2", "--", "sh", "-c", script)
    assert parent.stdout.read() == b"1\n"


@pytest.mark.parametrize("options", [["--gpus", "2"], ["--exclusive"]])
def test_a_nested_run_cannot_have_more_than_its_parent(machine, options):
    result = machine.simulate("2xh100").run(ACCELSHARD, *options, "/bin/echo")
    assert (result.returncode, result.stdout) == (125, "")
    assert "inside the lease" in result.stderr


def test_the_variable_of_an_ended_lease_is_no_way_past_the_queue(machine):
    stale = machine.simulate("1xh100", slots=1).environment()["ACCELSHARD_LEASE"]
    machine.hold()
    assert machine.is_full(ACCELSHARD_LEASE=stale)
