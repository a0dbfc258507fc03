"""Waiting: the order, backfill, and what a waiter is told."""

import getpass
import re
import signal

import pytest

from support.machine import PATIENCE, Holder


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


def test_idle_devices_are_used_while_a_large_request_cannot(machine):
    shell = machine.simulate("8xh100").hold("--gpus", "2", "--exclusive")
    large = machine.request("--gpus", "all").queued()
    small = [machine.hold("--exclusive", "--wait", "0") for _ in range(6)]
    assert [holder.mask for holder in small] == list("234567")
    waiter = machine.request("--exclusive").queued()
    small.pop().release()
    small.append(waiter.granted())
    shell.release()
    assert machine.is_full()  # two devices are free, but kept
    for holder in small:
        holder.release()
    assert large.granted().mask == "0,1,2,3,4,5,6,7"


def test_small_requests_do_not_starve_a_large_one(machine):
    older = machine.simulate("2xh100").hold()
    large = machine.request("--gpus", "2", "--exclusive").queued()
    younger = machine.hold()
    older.release()
    small = machine.request().queued()
    younger.release()
    large.granted()
    assert len(machine.status()["waiting"]) == 1
    large.release()
    small.granted()


def test_a_lease_is_as_old_as_its_request(machine):
    first = machine.simulate("2xh100").hold("--gpus", "2", "--exclusive")
    shell = machine.request("--exclusive").queued()
    machine.request("--gpus", "all").queued()
    small = machine.request().queued()
    first.release()
    assert (shell.granted().mask, small.granted().mask) == ("0", "1")


def test_a_large_request_is_not_starved_from_a_container_that_sees_one_of_its_devices(machine):
    older = machine.simulate("2xh100").hold()
    machine.request("--gpus", "2", "--exclusive").queued()
    machine.hold(CUDA_VISIBLE_DEVICES="1")
    older.release()
    assert machine.is_full("--simulate", "1xh100")


def test_a_waiter_names_only_the_leases_that_leave_it_no_room(machine):
    machine.simulate("2xh100").hold(TEST_TARGET="//:harmless")
    hog = machine.hold("--exclusive", TEST_TARGET="//:hog")
    line = machine.request("--gpus", "2").queued().line
    assert line.endswith(f"held by //:hog ({getpass.getuser()}, pid {hog.process.pid})")


def test_a_waiter_with_room_names_the_request_ahead_and_what_blocks_that(machine):
    older = machine.simulate("2xh100").hold()
    machine.request("--gpus", "2", "--exclusive", TEST_TARGET="//:large").queued()
    machine.hold(TEST_TARGET="//:younger")
    older.release()
    line = machine.request(CUDA_VISIBLE_DEVICES="0").queued().line
    assert re.search(
        r"held by //:younger \(.*1 request ahead in the queue: //:large \(\w+, pid", line
    )


# A front end with any hints that a test likes.
WITH_HINT = """
import os, sys
from accelshard.pool import Hint, Pool
from accelshard.wrapper.settings import read_settings
settings = read_settings({}, dict(os.environ))
pool = Pool(settings.pool)
hint = Hint(run=sys.argv[1], rank=int(sys.argv[2]), seconds=float(sys.argv[3]))
lease = pool.lease(settings.need(), "hinted", pool.devices(), hint)
print(os.getpid(), lease.mask["CUDA_VISIBLE_DEVICES"], flush=True)
sys.stdin.read()
"""


def hinted(machine, run="", rank=0, seconds=0, **variables):
    return Holder(
        machine.spawn("python", "-c", WITH_HINT, run, str(rank), str(seconds), **variables)
    )


def test_ranks_order_a_run_but_pass_no_other_run(machine):
    holder = machine.simulate("1xh100", slots=1).hold()
    arrivals = [("a", 5), ("a", 3), ("a", 4), ("b", 9), ("a", 2), ("a", 1)]
    waiters = {arrival: hinted(machine, *arrival).queued() for arrival in arrivals}
    for turn in [("a", 3), ("a", 4), ("a", 5), ("b", 9), ("a", 1), ("a", 2)]:
        holder.release()
        holder = waiters[turn].granted()


def test_a_waiter_behind_a_crowd_of_about_its_size_still_finds_a_gap(machine):
    machine.simulate("1xh100").hold("--memory", "60%")
    brief = machine.hold("--memory", "40%")
    for percent in range(70, 58, -1):
        machine.request("--memory", f"{percent}%").queued()
    last = machine.request("--memory", "40%").queued()
    brief.release()
    last.granted().release()
    assert not machine.is_full("--memory", "40%")


def test_with_estimates_only_what_will_not_delay_a_blocked_request_passes_it(machine):
    older = hinted(machine.simulate("2xh100", slots=1), seconds=1000).granted()
    large = hinted(machine, ACCELSHARD_GPUS="2").queued()
    long = hinted(machine, seconds=2000).queued()
    short = hinted(machine, seconds=10).granted()
    short.release()
    older.release()
    large.granted().release()
    long.granted()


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


def test_a_request_that_does_not_wait_leaves_no_descriptor_open(machine):
    machine.simulate("1xh100", slots=1).hold()
    script = """
import os
from accelshard.pool import Pool
from accelshard.wrapper.settings import read_settings
settings = read_settings({}, dict(os.environ))
pool = Pool(settings.pool)
before = os.listdir("/proc/self/fd")
assert not pool.lease_if_free(settings.need(), "refused", pool.devices())
assert os.listdir("/proc/self/fd") == before
"""
    result = machine.call("python", "-c", script)
    assert result.returncode == 0, result.stderr
