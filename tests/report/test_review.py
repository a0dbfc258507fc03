"""What to change: the lower bound, and the tests to shard, resize or declare."""

import shlex

import pytest

from accelshard.needs import WHOLE
from accelshard.results import history
from accelshard.results.changes import Overhead
from accelshard.results.outcome import Allocation, Outcome
from accelshard.results.periods import Capacity, Period
from accelshard.results.review import review as review_of_periods

from support.gpus import Gpus
from support.past import GIB, NOON, append, record, report
from support.recorded_suite import Suite


def outcome(test, seconds, share=WHOLE // 4, devices=1, is_sized=False, **fields):
    allocation = Allocation(
        devices=devices, share=share, asked=share, device_bytes=80 * GIB, is_sized=is_sized
    )
    return Outcome(test=test, seconds=seconds, allocation=allocation.encode(), **fields)


def review(outcomes, seconds, devices, jobs, overhead=None):
    capacity = Capacity(devices=devices, jobs=jobs)
    return review_of_periods(outcomes, [Period(ended=seconds)], capacity, "", lambda _: overhead)


FILLER = [outcome(f"//:{number}", 10) for number in range(32)]  # 20 s of four devices


@pytest.mark.parametrize(
    ("more", "jobs", "bound", "limit"),
    [
        ([], 99, 20, "the room on 4 devices"),
        ([outcome("//:wide", 5, WHOLE, 4)], 16, 25, "the room on 4 devices"),
        ([], 8, 40, "the limit of 8 tests at once"),
        ([Outcome(test="//:on_cpu", seconds=30)], 16, 30, "the longest test, //:on_cpu"),
    ],
)
def test_the_bound_is_the_greatest_of_three(more, jobs, bound, limit):
    found = review(FILLER + more, 2 * bound, 4, jobs)
    assert (found.bound, found.limit) == (bound, limit)
    assert ", 2.00 times the lower bound of " in found.headline()


@pytest.mark.parametrize(
    ("test", "change"),
    [
        (
            outcome("//:t", 80),
            "shard //:t: it ran for 1 m 20 s; shard_count = 4 would save up to 52.5 s, if each "
            "shard takes 10.0 s to start",
        ),
        (outcome("//:t", 80, shard="1/3"), "its slowest shard ran for 1 m 20 s; shard_count = 12 "),
        (outcome("a.py::t[1]", 80), "split a.py::t[1]: it ran for 1 m 20 s; making it 4 cases"),
        (
            outcome("//:t", 1, peak=30 * GIB),
            "declare //:t: it states no size, and used 30.0 GiB on a slot of 20.0 GiB; "
            'write memory = "35GiB"',
        ),
        (
            outcome("//:t", 1, is_sized=True, peak=30 * GIB),
            'resize //:t: it asks for 20.0 GiB but used 30.0 GiB; write memory = "35GiB"',
        ),
        (
            outcome("//:t", 20, WHOLE, is_sized=True, peak=6 * GIB, is_measured=True),
            "resize //:t: it asks for 80.0 GiB but used 6.0 GiB; if it can share a device, "
            'write memory = "7GiB" and no `exclusive`, to free 18% of',
        ),
    ],
)
def test_each_kind_of_change(test, change):
    [found] = review([*FILLER, test], 100, 4, 99).changes
    assert change in found


@pytest.mark.parametrize(
    ("test", "overhead", "advice"),
    [
        ("//:t", Overhead(start=0), "shard_count = 3 would save up to 53.3 s"),
        ("//:t", Overhead(start=40), "shard_count = 6 would save up to 33.3 s"),
        ("//:t", Overhead(start=2, longest_case=60), "shard_count = 2 would save up to 18.0 s"),
        ("//:t", Overhead(start=78), None),
        ("//:t", Overhead(start=1, longest_case=78), None),
        ("a.py::t", Overhead(start=40), "making it 7 cases would save up to 28.6 s"),
        ("a.py::t", Overhead(start=70), None),
    ],
)
def test_advice_to_shard_counts_what_a_shard_costs_to_start(test, overhead, advice):
    changes = review([*FILLER, outcome(test, 80)], 100, 4, 99, overhead).changes
    assert [advice in change for change in changes] == ([True] if advice else [])


def test_nor_is_it_given_for_a_few_seconds():
    assert review([outcome("//:t", 4), outcome("//:u", 0.1)], 4, 4, 99).changes == ()


OVERSIZED = outcome("a.py::t[0]", 20, WHOLE, is_sized=True, peak=GIB, is_measured=True)


@pytest.mark.parametrize(
    "tests",
    [
        [outcome("//:hung", 300, result="timeout")],
        [outcome("//:at_bazels_limit", 300, shard="0/50")],
        [outcome("bash", 300)],
        [OVERSIZED.replace(is_measured=False)],
        [OVERSIZED.replace(result="failed")],
        [OVERSIZED.replace(seconds=1)],
        [OVERSIZED.replace(cached=60 * GIB)],
        [OVERSIZED, OVERSIZED.replace(test="a.py::t[1]", peak=60 * GIB)],
        [OVERSIZED, OVERSIZED.replace(test="a.py::t[1]", peak=0, is_measured=False)],
    ],
)
def test_no_change_that_the_figures_do_not_bear_out(tests):
    assert review([*FILLER, OVERSIZED], 100, 4, 99).changes
    assert review([*FILLER, *tests], 100, 4, 99).changes == ()


def test_a_size_covers_the_shards_on_devices_of_every_size():
    on_small = Allocation(devices=1, share=WHOLE, asked=WHOLE, device_bytes=40 * GIB, is_sized=True)
    shards = [OVERSIZED.replace(allocation=on_small.encode()), OVERSIZED.replace(peak=18 * GIB)]
    [change] = review([*FILLER, *shards], 100, 4, 99).changes
    assert 'write memory = "21GiB"' in change


def test_a_test_that_leases_what_its_plan_did_not_know_of():
    assert review([outcome("//:t", 5, WHOLE, 2, peak=GIB)] * 2, 10, 0, 2).bound == 10


def test_the_greatest_gains_come_first():
    long = [outcome(f"//:t{seconds}", seconds) for seconds in range(100, 800, 100)]
    changes = review(long, 1000, 4, 99).changes
    assert [change.split()[1] for change in changes] == [f"//:t{n}00:" for n in (7, 6, 5, 4, 3)]


def test_leases_of_no_front_end_are_reviewed_without_the_time_between_them(machine):
    record(machine, "//:long (shard 1/2)", 0, 60, candidates=2)
    record(machine, "//:short", 0, 2, candidates=2)
    record(machine, "//:late", 1000, 1020, candidates=2)
    found = report(machine)["review"]
    assert (found["run"], found["seconds"], found["lower_bound_seconds"]) == (None, 80, 60)
    assert "shard_count = 4 would save up to 17.0 s" in found["changes"][0]
    assert machine.ok("report").startswith("What to change\nThese tests took 1 m 20 s, 1.33 times")


def test_a_change_that_was_made_is_not_suggested_again(machine):
    record(machine, "//:t", 0, 1, peak=50 * GIB)
    assert report(machine)["review"]["changes"][0].startswith("declare //:t")
    record(machine, "//:t", 5, 6, share=WHOLE * 3 // 4, peak=50 * GIB, is_sized=True)
    assert report(machine)["review"]["changes"] == []


def test_a_serial_pytest_under_exec_is_sized_whole_and_not_split(machine):
    record(machine, "pytest", 0, 60, peak=50 * GIB, name="l")
    case = history.PastCase(test="a.py::t", ended=NOON + 60, seconds=59)
    append(machine, history.PastCases(lease="l", count=1, seconds=59, notable=(case.encode(),)))
    [change] = report(machine)["review"]["changes"]
    assert change.startswith("declare pytest: it states no size, and used 50.0 GiB")
    assert 'class="bar passed over"' in machine.ok("report", "--format", "html")


def closing_review(output):
    """Its first line and its changes. A busy host may add lines about lost time."""
    lines = output[output.index("accelshard: the tests took ") :].splitlines()
    return lines[0], [line for line in lines if line.split()[1] in ("declare", "resize")]


def assert_report_agrees(machine, verdict, changes):
    opening = machine.ok("report", "--run", "last").partition("\n\n")[0].splitlines()
    assert opening[1].endswith(verdict.removeprefix("accelshard: the tests") + ".")
    assert [f"accelshard: {line[2:]}" for line in opening[-2:]] == changes


def test_accelshard_pytest_closes_with_what_its_report_opens_with(machine):
    gpus, suite = Gpus(machine), Suite(machine)
    suite.conftest(f"sys.path.append({str(gpus.folder)!r})")
    suite.write(
        """
        import vram
        @needs(exclusive=True)
        def test_modest():
            with vram.holding(1000): pass
        def test_greedy():
            with vram.holding(3000): pass
        """
    )
    for _ in range(2):  # an estimate that has raised its share is no reason to leave it undeclared
        verdict, changes = closing_review(suite.run("-n1"))
        assert sorted(change.split()[1:3] for change in changes) == [
            ["declare", "test_it.py::test_greedy:"],
            ["resize", "test_it.py::test_modest:"],
        ]
    assert_report_agrees(machine, verdict, changes)


def test_accelshard_bazel_test_does_too(workspace, machine):
    gpus = Gpus(machine)
    sizes = {"modest": 1000, "greedy": 3000}
    workspace.build_file("\n".join(f'test("{name}", src = "{name}.sh")' for name in sizes))
    for name, mib in sizes.items():
        program = shlex.join(gpus.program(f"allocate({mib}); seen()"))
        machine.write(f"{name}.sh", f"#!/bin/sh\nexec {program}\n", 0o755)
    machine.write("accelshard.toml", "jobs = 1\n[[need]]\ntargets = '//:modest'\nmemory = '12GiB'")
    machine.ok("exec", "--label", "another", "--", "true")
    verdict, changes = closing_review(output := workspace.drives("//...").output)
    assert sorted(change.split()[1:3] for change in changes) == [
        ["declare", "//:greedy:"],
        ["resize", "//:modest:"],
    ]
    assert output.splitlines()[-1] == "accelshard: 2 tests: 2 passed"
    assert_report_agrees(machine, verdict, changes)
    labels = {run["label"] for run in report(machine, "--run", "last")["runs"]}
    assert labels == {"//:modest", "//:greedy"}
    workspace.drives("//...")  # all cached
    assert report(machine, "--run", "last")["runs"] == []
