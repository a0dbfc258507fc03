"""How many workers there are, on which devices, and which cases each runs."""

import json
import os
import sys
from collections import Counter, defaultdict

import pytest

from support.machine import ACCELSHARD, PATIENCE, eventually
from support.stand_ins import LOST


def meeting(count, marker=""):
    return f"""
{marker}
@pytest.mark.parametrize("n", range({count}))
def test_meet(n): meet("room", {count})
"""


def test_workers_fill_the_slots_and_have_their_masks_before_any_conftest(suite, machine):
    suite.write(meeting(8))
    suite.conftest("""
        with open("at-import", "a") as log:
            print(json.dumps([WORKER, MASK]), file=log)
    """)
    assert "up to 8 workers, set by the room on the devices" in suite.run("-n", "20")
    seen = dict(map(json.loads, (machine.cwd / "at-import").read_text().splitlines()))
    assert seen.pop(None) == seen.pop("gw8") == "0,1,2,3"  # the main process and the collector
    assert Counter(seen.values()) == dict.fromkeys("0123", 2)
    assert len({call.env["ACCELSHARD_SLOT"] for call in suite.calls()}) == 8


@pytest.mark.parametrize(
    ("arguments", "configuration", "variables", "source"),
    [
        (["-n", "3"], "jobs = 5", {}, "-n"),
        (["-n", "auto"], "jobs = 3", {}, "`jobs` in accelshard.toml"),
        (["-n5", "--maxprocesses=3"], "", {}, "--maxprocesses"),
        ([], "", {"PYTEST_XDIST_AUTO_NUM_WORKERS": "3"}, "PYTEST_XDIST_AUTO_NUM_WORKERS"),
    ],
)
def test_one_line_says_what_caps_them(suite, machine, arguments, configuration, variables, source):
    suite.write("@pytest.mark.parametrize('n', range(12))\ndef test_meet(n): meet('room', 3)")
    machine.write("accelshard.toml", configuration)
    assert f"12 cases; up to 3 workers, set by {source}\n" in suite.run(*arguments, **variables)
    assert len({call.worker for call in suite.calls()}) == 3


def test_by_default_the_host_caps_them(suite, machine):
    suite.write("def test_it(): pass")
    one_core = ["taskset", "-c", min(os.sched_getaffinity(0))]
    output = machine.call(*one_core, ACCELSHARD, "pytest").stdout
    assert "up to 1 worker, set by this host's cores" in output


def test_the_cap_and_the_devices_hold_over_all_needs(suite, machine):
    suite.write("""
        import fcntl
        def take_one_of(names):
            for name in names:
                file = open(f"seat-{name}", "w")
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    return file
                except OSError:
                    pass
            raise AssertionError(f"all of {names} are taken")
        held = []
        @pytest.mark.parametrize("n", range(4))
        @pytest.mark.parametrize("halves", [
            pytest.param(1),
            pytest.param(1, marks=needs(gpus=0)),
            pytest.param(1, marks=needs(gpus=3)),
            pytest.param(2, marks=needs(memory="75%")),
            pytest.param(2, marks=needs(gpus=2, exclusive=True)),
        ])
        def test_it(halves, n):
            if not held:  # until this worker's process ends
                held.append(take_one_of(range(5)))
                held.extend(take_one_of([d + "a", d + "b"]) for d in DEVICES * halves)
    """)
    assert "20 passed" in suite.run("-n", "5")


def test_workers_that_share_all_devices_start_on_different_ones(suite, machine):
    machine.simulate("2xh100", slots=2)
    suite.write(meeting(2, "@needs(gpus='all')"))
    suite.run("-n", "2")
    assert sorted(call.devices for call in suite.calls()) == [["0", "1"], ["1", "0"]]


CONCLUDES = """
    os.environ.setdefault("COUNT", str(len(DEVICES)))
    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart():
        os.environ.setdefault("SERVER", f"of {WORKER}")
        os.environ.setdefault("WORLD_SIZE", str(len(DEVICES)))
        if not WORKER: os.environ["IS_READY"] = "1"
"""


def test_workers_get_what_the_main_process_set_in_hooks_but_not_on_import(suite, machine):
    suite.write("def test_it(): pass")
    suite.write("os.environ.setdefault('EARLY', MASK)", "early.py")
    suite.conftest(CONCLUDES)
    machine.env["PYTHONPATH"] += f":{machine.cwd}"
    assert "warning" not in suite.run("-p", "early")
    [seen] = [call.env for call in suite.calls()]
    assert (seen["COUNT"], len(seen["EARLY"]), seen["SERVER"]) == ("1", 1, "of None")
    assert (seen["WORLD_SIZE"], seen["IS_READY"]) == ("1", "1")


def test_where_a_device_admits_one_process_nothing_that_the_main_one_concludes_is_passed_on(suite):
    suite.machine.simulate("4xv6e")
    suite.write("def test_it(): pass")
    suite.conftest("""
        def pytest_configure():
            if os.environ.get("TPU_VISIBLE_CHIPS", "") in ("", "-1"): os.environ["ON_CPU"] = "1"
    """)
    assert "workers do not inherit ON_CPU" in suite.run()
    assert "ON_CPU" not in suite.ran()["test_it"].env


def test_the_first_lease_ends_although_a_script_and_a_server_outlive_it(suite, machine):
    script = f'#!/bin/sh\n{sys.executable} -m pytest "$@"\n'
    machine.write("bin/pytest", script, 0o755)
    suite.write("@needs(gpus=4, exclusive=True)\ndef test_wide(): pass")
    suite.conftest("if not (WORKER or os.fork()): time.sleep(600)")
    assert "1 passed" in suite.run(PATH=f"{machine.cwd}/bin:{machine.env['PATH']}")


def test_workers_join_when_a_neighbour_leaves(suite, machine):
    neighbour = machine.simulate("4xh100", slots=1).hold("--gpus", "3")
    suite.write("@pytest.mark.parametrize('n', range(16))\ndef test_meet(n): meet('room', 4)")
    run = machine.start("pytest", "-n", "4")
    eventually(suite.calls)
    neighbour.release()
    assert run.wait(PATIENCE) == 0
    assert {device for call in suite.calls() for device in call.devices} == set("0123")


def test_waiting_spends_no_timeout(suite, machine):
    neighbour = machine.hold("--exclusive")
    suite.load("timeout")
    suite.write("""
        @needs(gpus=4)
        @pytest.mark.timeout(1)
        def test_wide(): pass
        def test_outlasts_that_timeout(): time.sleep(1.5)
    """)
    run = machine.start("pytest")
    assert any(b"waiting for 4 devices" in line for line in run.stdout)
    neighbour.release()
    assert b"2 passed" in run.stdout.read()
    assert run.wait() == 0


def test_a_run_that_gives_up_waiting_names_what_did_not_run(suite, machine):
    machine.hold("--exclusive")
    suite.write("def test_small(): pass\n@needs(gpus=4)\ndef test_wide(): pass")
    output = suite.run("--wait", "0", status=75)
    assert "1 case did not run: test_it.py::test_wide" in output
    assert "gave up after 0 s waiting for 4 devices" in output
    assert machine.status()["waiting"] == []


def test_two_runs_on_one_host_both_finish(suite, machine):
    suite.write("""
        @pytest.mark.parametrize("n", [
            *range(4), *(pytest.param(n, marks=needs(gpus=n - 2, exclusive=True)) for n in (5, 6))
        ])
        def test_it(n): pass
    """)
    runs = [machine.start("pytest", "-n", "3") for _ in range(2)]
    assert [run.wait(PATIENCE) for run in runs] == [0, 0]
    assert set(Counter(call.name for call in suite.calls()).values()) == {2}


def test_inside_a_lease_it_keeps_to_that_lease(suite, machine):
    suite.write(
        meeting(2) + "@needs(gpus=2)\ndef test_pair(): pass\n@needs(gpus=3)\ndef test_3(): 0"
    )
    output = machine.ok("exec", "--gpus", "2", "--", "accelshard", "pytest", "-n", "8", "-rs")
    assert "3 passed, 1 skipped" in output
    assert {device for call in suite.calls() for device in call.devices} == {"0", "1"}
    assert len(machine.runs()) == 1


def files_by_worker(suite):
    workers = defaultdict(set)
    for call in suite.calls():
        workers[call.name.partition("[")[0]].add(call.worker)
    return workers


@pytest.mark.oldest
def test_a_group_has_one_worker_with_enough_for_all_of_it(suite):
    suite.write("""
        @pytest.mark.xdist_group("server")
        @pytest.mark.parametrize("n", [0, 1, pytest.param(2, marks=needs(gpus=2, memory="1GiB"))])
        def test_grouped(n): pass
        def test_free(): pass
    """)
    suite.run("-n", "4")
    assert len(files_by_worker(suite)["test_grouped"]) == 1
    assert sorted(suite.counts().values()) == [1, 2, 2, 2]
    assert "CUPY_GPU_MEMORY_LIMIT" not in suite.ran()["test_grouped[0]"].env


def test_a_group_has_enough_bytes_for_each_case_on_unlike_devices(suite, machine):
    machine.simulate("1xl4,1xh100")
    suite.write("""
        pytestmark = pytest.mark.xdist_group("models")
        @needs(memory="20GiB")
        def test_most_of_the_smaller_device(): pass
        @needs(memory="30%")
        def test_part(): pass
        @needs(memory="40GiB")
        def test_large(): pass
    """)
    suite.run()
    limits = {(call.env["CUPY_GPU_MEMORY_LIMIT"], *call.devices) for call in suite.calls()}
    assert limits == {(str(40 << 30), "1")}


def test_a_case_gets_one_of_the_architectures_that_it_names(suite, machine):
    machine.simulate("1xrtxpro6000,1xh100,1xb200")
    machine.write("accelshard.toml", "[[need]]\nmarker = 'slow'\narch = ['sm80', 'sm100']")
    suite.write("""
        @needs(arch="sm90")
        def test_marked(): pass
        @pytest.mark.slow
        def test_ruled(): pass
        @needs(arch="sm80")
        def test_unmet(): pass
        @pytest.mark.xdist_group("g")
        class TestTied:
            @needs(arch=["sm120", "sm100"], memory="20GiB")
            def test_first(self): pass
            @needs(arch=["sm90", "sm100"])
            def test_second(self): pass
    """)
    assert "sm90, not sm80" in suite.run()
    devices = {name: "".join(call.devices) for name, call in suite.ran().items()}
    assert devices == {"test_marked": "1", "test_ruled": "2", "test_first": "2", "test_second": "2"}
    suite.run("--require-all", "-k", "unmet", status=1)


def test_a_lost_gpu_may_have_been_of_the_architecture_that_is_named(suite, machine):
    del machine.env["ACCELSHARD_SIMULATE"]
    machine.nvidia({"sm": 80}, {"failing": LOST})
    suite.write("@needs(arch='sm90')\ndef test_it(): pass")
    assert "is faulty" in suite.run(status=1)


def test_a_case_runs_after_the_one_that_it_depends_on(suite):
    suite.load("dependency")
    suite.write("""
        @needs(gpus=2)
        @pytest.mark.dependency()
        def test_train(): pass
        @pytest.mark.dependency(depends=["test_train"])
        def test_serve(): pass
        @needs(gpus=8)
        @pytest.mark.dependency()
        def test_huge(): pass
        @pytest.mark.dependency(depends=["test_huge"])
        def test_after_huge(): pass
    """)
    assert "2 passed, 2 skipped" in suite.run("-n", "4")


def test_a_dependency_that_needs_part_fails_rather_than_skips(suite):
    suite.load("dependency")
    suite.write("""
        from pytest_dependency import depends
        @needs(gpus=2)
        @pytest.mark.dependency()
        def test_train(): pass
        def test_serve(request): depends(request, ["test_train"])
    """)
    assert "depends on test_it.py::test_train, which did not run" in suite.run(status=1)


def test_learned_durations_put_the_longest_need_first(suite, machine):
    suite.write("""
        @needs(memory="20%")
        def test_larger(): pass
        @needs(memory="10%")
        def test_longer(): time.sleep(1)
    """)
    machine.env["ACCELSHARD_ESTIMATES"] = "estimates.json"
    suite.run("-n", "1")
    assert list(suite.ran()) == ["test_larger", "test_longer"]
    suite.run("-n", "1")
    assert list(suite.ran()) == ["test_longer", "test_larger"]
    machine.write("estimates.json", "{ damaged")
    assert "2 passed" in suite.run("-n", "1")
