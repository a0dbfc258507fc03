"""Wrappers of every release and of this checkout share a pool."""

import select
from collections import Counter

import pytest

from support import release
from support.machine import ACCELSHARD, PATIENCE, Holder, read_line


@pytest.fixture(scope="module")
def commands(tmp_path_factory):
    return {
        version: release.install(tmp_path_factory.mktemp("release"), commit)
        for version, commit in release.COMMITS.items()
    }


@pytest.fixture(params=release.COMMITS)
def released(commands, request):
    return commands[request.param]


def request_with(machine, command, *options):
    return Holder(machine.spawn(*command, "exec", *options, "--", *Holder.COMMAND))


def test_a_mix_of_all_releases_never_overbooks(machine, commands):
    machine.simulate("2xh100", slots=2)
    slots_taken = {(): 1, ("--exclusive",): 2, ("--gpus", "2"): 1}
    waiting = {
        request_with(machine, command, *options): slots
        for options, slots in slots_taken.items()
        for command in [*commands.values(), [ACCELSHARD]]
    }
    for each in waiting:  # has a lease or a ticket, before any lease ends
        read_line(each.process.stderr)
    holding = {}
    while waiting:
        outputs = {each.process.stdout: each for each in waiting}
        if ready := select.select(outputs, [], [], 0 if holding else PATIENCE)[0]:
            holder = outputs[ready[0]].granted()
            holding[holder] = holder.mask.split(",") * waiting.pop(holder)
            loads = Counter(device for devices in holding.values() for device in devices)
            assert max(loads.values()) <= 2
        else:
            assert holding, "requests wait on an idle host"
            oldest = next(iter(holding))
            del holding[oldest]
            oldest.release()


def test_they_share_capacity_and_one_queue(machine, released):
    holder = machine.simulate("1xh100", slots=1).hold()
    for waiter in [request_with(machine, each).queued() for each in (released, [ACCELSHARD]) * 2]:
        holder.release()
        holder = waiter.granted()


def test_it_reads_our_leases_as_no_larger_than_they_are(machine, released):
    machine.simulate("2xh100").hold("--exclusive")
    assert request_with(machine, released, "--exclusive", "--wait", "0").granted().mask == "1"


def test_its_waiters_are_passed_but_not_starved(machine, released):
    shell = machine.simulate("4xh100").hold("--exclusive")
    large = request_with(machine, released, "--gpus", "all").queued()
    younger = machine.hold("--exclusive", "--wait", "0")
    shell.release()
    assert machine.is_full()
    younger.release()
    assert large.granted().mask == "0,1,2,3"


def test_it_does_not_starve_our_waiters(machine, released):
    shell = machine.simulate("2xh100").hold("--exclusive")
    large = machine.request("--gpus", "all").queued()
    younger = machine.hold("--exclusive")
    shell.release()
    assert machine.call(*released, "exec", "--wait", "0", "--", "true").returncode == 75
    younger.release()
    assert large.granted().mask == "0,1"


def test_release_0_2_0_keeps_room_for_our_waiter_behind_another(machine, commands):
    machine.simulate("2xh100", slots=2).hold(CUDA_VISIBLE_DEVICES="0")
    older = machine.hold(CUDA_VISIBLE_DEVICES="1")
    machine.request("--gpus", "all", "--exclusive").queued()
    machine.request("--exclusive").queued()
    machine.hold(CUDA_VISIBLE_DEVICES="1")
    older.release()
    assert machine.call(*commands["0.2.0"], "exec", "--wait", "0", "--", "true").returncode == 75


@pytest.mark.parametrize(
    ("version", "arguments"),
    [
        ("0.1.0", "StateDir(os.environ)"),
        ("0.2.0", "StateDir(os.environ['ACCELSHARD_STATE_DIR']), history.PastLease"),
    ],
    ids=release.COMMITS,
)
def test_each_keeps_its_own_inventory_and_reads_the_others_history(
    machine, commands, version, arguments
):
    python, script = commands[version]
    machine.nvidia({})
    machine.ok("exec", "--", "true", "argument")
    assert machine.call(python, script, "/bin/false").returncode == 1
    assert [run["label"] for run in machine.runs()] == ["true argument", "false"]
    code = "from accelshard.pool import history; from accelshard.statedir import StateDir\n"
    code += f"import os; print(*sorted(r.label for r in history.read({arguments})))"
    site = script.removesuffix("/run.py")
    assert machine.call(python, "-c", code, PYTHONPATH=site).stdout == "false true\n"


def test_they_nest_in_any_order(machine, released):
    new, old = ["accelshard", "exec", "--exclusive", "--"], [*released, "exec", "--exclusive", "--"]
    machine.simulate("1xh100")
    for chain in (old + new + old + new, new + new + old + old + new):
        assert machine.spawn(*chain, "true").wait(PATIENCE) == 0


def test_our_plugin_gives_workers_the_need_of_its_wrapper(machine, released):
    machine.simulate("2xh100").write("test_it.py", "def test_it(): pass")
    result = machine.call(*released, "exec", "--exclusive", "--", "pytest", "-n", "3")
    assert "-n 3 lowered to 2" in result.stdout, result.stderr
