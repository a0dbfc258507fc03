"""Runs inside a lease."""

import pytest

from support.machine import ACCELSHARD, PATIENCE, Holder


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


@pytest.mark.parametrize(
    ("parent", "child", "masks"),
    [
        ("--gpus 2 --exclusive", "--exclusive", ["0", "1"]),
        ("--memory 50%", "--memory 25%", ["0", "0"]),
        ("--memory 21GiB", "--memory 7GiB", ["0", "0", "0"]),
        ("--gpus 2 --memory 10GiB", "--gpus 2 --memory 5GiB", ["0,1", "0,1"]),
    ],
)
def test_requests_with_a_size_queue_against_the_parents_share(machine, parent, child, masks):
    inside = machine.simulate("4xh100").hold(*parent.split()).variables()
    holders = [machine.hold(*child.split(), **inside, TEST_TARGET="//:job") for _ in masks]
    assert [holder.mask for holder in holders] == masks
    first, second = (machine.request(*child.split(), **inside).queued() for _ in range(2))
    assert "inside the lease of sh: held by //:job" in first.line
    assert len(machine.status()["waiting"]) == 2
    assert not machine.is_full("--exclusive")  # the host's own queue knows nothing of them
    holders[-1].release()
    assert first.granted().mask == masks[-1]
    assert machine.is_full(*child.split(), **inside)
    first.release()
    second.granted()


def test_requests_with_no_size_never_wait_and_block_nobody(machine):
    inside = machine.simulate("2xh100", slots=1).hold("--gpus", "2", "--exclusive").variables()
    assert machine.hold(**inside).mask == "0"
    assert [machine.hold("--exclusive", **inside).mask for _ in range(2)] == ["1", "0"]
    machine.request("--exclusive", **inside).queued()
    assert machine.mask("--wait", "0", "--gpus", "2", **inside) == "0,1"


def test_two_reservations_of_one_device_have_separate_queues(machine):
    parents = [machine.simulate("1xh100").hold("--memory", "50%").variables() for _ in range(2)]
    machine.hold("--memory", "50%", **parents[0])
    machine.request("--memory", "50%", **parents[0]).queued()
    assert not machine.is_full("--memory", "50%", **parents[1])


def test_no_depth_deadlocks(machine):
    sized, guest = ["accelshard", "exec", "--exclusive", "--"], ["accelshard", "exec", "--"]
    job = ["sh", "-c", "mkdir busy && ls > /dev/null && rmdir busy"]
    inside = machine.simulate("1xh100").hold("--exclusive").variables()
    chains = [sized * 20, (guest + sized) * 4, sized + guest * 2 + sized]
    processes = [machine.spawn(*chain, *job, **inside) for chain in chains]
    assert [process.wait(PATIENCE) for process in processes] == [0, 0, 0]


def test_a_size_is_judged_by_the_innermost_lease_that_has_one(machine):
    chain = "--exclusive -- accelshard exec --memory 25% -- accelshard exec -- accelshard exec"
    result = machine.simulate("1xh100").run("exec", *chain.split(), "--memory", "50%", "true")
    assert (result.returncode, "has a smaller share" in result.stderr) == (125, True)


def test_each_run_inside_has_a_slot_of_its_own(machine):
    parent = machine.simulate("1xh100").hold("--exclusive")
    inside = [machine.hold(*size, **parent.variables()) for size in ([], ["--memory", "1G"])]
    holders = [parent, *inside]
    assert [holder.variables()["ACCELSHARD_SLOT"] for holder in holders] == ["0", "1", "2"]
