"""Wrappers of release 701dc07 and of this checkout share a pool."""

import json

import pytest

from support import release
from support.machine import PATIENCE, Holder

pytestmark = pytest.mark.skipif(
    not release.is_available(), reason=f"needs commit {release.COMMIT} in the git history"
)


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    return release.install(tmp_path_factory.mktemp("release"))


@pytest.fixture
def request_old(machine, released):
    def request(*options, **variables):
        return Holder(
            machine.spawn(*released, "exec", *options, "--", *Holder.COMMAND, **variables)
        )

    return request


def test_they_share_capacity_and_one_queue(machine, request_old):
    holder = machine.simulate("1xh100", slots=1).hold()
    for waiter in [ask().queued() for ask in (request_old, machine.request) * 2]:
        holder.release()
        holder = waiter.granted()


def test_it_reads_our_leases_as_no_larger_than_they_are(machine, request_old):
    machine.simulate("2xh100").hold("--exclusive")
    assert request_old("--exclusive", "--wait", "0").granted().mask == "1"


def test_its_waiters_are_passed_but_not_starved(machine, request_old):
    shell = machine.simulate("4xh100").hold("--exclusive")
    large = request_old("--gpus", "all").queued()
    small = request_old().queued()
    younger = machine.hold("--exclusive", "--wait", "0")
    shell.release()
    assert machine.is_full()
    younger.release()
    assert (large.granted().mask, small.granted().mask) == ("0,1,2,3", "0")


def test_each_keeps_its_own_inventory_and_reads_the_others_history(machine, released):
    machine.nvidia({})
    machine.ok("/bin/true")
    assert machine.call(*released, "/bin/false").returncode == 1
    assert [run["label"] for run in machine.runs()] == ["true", "false"]
    code = "from accelshard.pool import history; from accelshard.statedir import StateDir\n"
    code += (
        "import json, os; print(json.dumps([r.label for r in history.read(StateDir(os.environ))]))"
    )
    site = released[1].removesuffix("/run.py")
    assert json.loads(machine.call(released[0], "-c", code, PYTHONPATH=site).stdout) == [
        "true",
        "false",
    ]


def test_they_nest_in_any_order(machine, released):
    new, old = ["accelshard", "exec", "--exclusive", "--"], [*released, "exec", "--exclusive", "--"]
    machine.simulate("1xh100")
    for chain in (old + new + old + new, new + new + old + old + new):
        assert machine.spawn(*chain, "true").wait(PATIENCE) == 0


def test_our_plugin_gives_workers_the_need_of_its_wrapper(machine, released):
    machine.simulate("2xh100").write("test_it.py", "def test_it(): pass")
    result = machine.call(*released, "exec", "--exclusive", "--", "pytest", "-n", "3")
    assert "-n 3 lowered to 2" in result.stdout, result.stderr
