"""Where a run lost the time beyond its lower bound, and what is said of it."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from accelshard.bazel.driver.reviewing import overhead_of
from accelshard.needs import WHOLE
from accelshard.pool import PoolSettings
from accelshard.results import history
from accelshard.results.journal import BAZEL_DRIVER, PYTEST_DRIVER
from accelshard.results.outcome import Allocation, Outcome
from accelshard.results.periods import Capacity, Neighbour, PeriodLog, periods_of
from accelshard.results.review import Review, review
from accelshard.results.run_entry import RunEntry

from support.fake_workers import SLOT, Fake, FakeRun
from support.machine import PATIENCE, eventually
from support.past import NOON, append, record, report


def ran(name, start, end, devices=1, share=WHOLE, waited=0):
    allocation = Allocation(devices=devices, share=share, asked=share).encode()
    return Outcome(test=name, seconds=end - start, ended=end, waited=waited, allocation=allocation)


def in_turn(count, start, seconds, are_queued=True):
    """Tests that follow each other on one device."""
    starts = [start + number * seconds for number in range(count)]
    return [ran(f"//:at{s}", s, s + seconds, waited=s * are_queued) for s in starts]


def of_bazel(outcomes, neighbours=(), jobs=99, serial=()):
    capacity = Capacity(devices=2, jobs=jobs)
    periods = periods_of(outcomes, neighbours, capacity, serial)
    return review(outcomes, periods, capacity, BAZEL_DRIVER)


FULL = in_turn(4, 0, 10) * 2  # both devices, for 40 s


@pytest.mark.parametrize(
    ("found", "lost", "remedy"),
    [
        (of_bazel(FULL), {}, ""),
        (of_bazel([*FULL, ran("//:last", 40, 45, waited=40)]), {"tail": 2.5}, ""),
        (
            of_bazel([*FULL, ran("//:last", 40, 60, waited=40)]),
            {"tail": 10},
            "//:last ran for 20.0 s, and ended last",
        ),
        (
            of_bazel(in_turn(4, 0, 10), [Neighbour(0, 99, 1)]),
            {"waiting": 15, "tail": 5},
            "they held devices",
        ),
        # One slot of another run is enough to keep out a test that needs every device.
        (
            of_bazel([ran("//:wide", 30, 40, 2, waited=30)], [Neighbour(0, 30, 1 / 32)]),
            {"waiting": 30},
            "they held devices",
        ),
        (
            of_bazel(in_turn(4, 0, 10), [Neighbour(0, 99, 1 / 32)]),
            {"idle": 15, "tail": 5},
            "did not fit",
        ),
        (
            of_bazel(in_turn(4, 0, 10, are_queued=False)),
            {"starting": 15, "tail": 5},
            "Bazel had no test ready",
        ),
        (
            of_bazel(in_turn(4, 0, 10, False), serial={f"//:at{s}" for s in (0, 10, 20, 30)}),
            {"idle": 15, "tail": 5},
            "tagged `exclusive`",
        ),
        (
            of_bazel(
                [*(ran("//:w", s, s + 10, 2) for s in (0, 10, 20, 30, 40)), *in_turn(3, 50, 10)],
                jobs=1,
            ),
            {},
            "",
        ),
        # The device that is idle beside the longest test costs nothing.
        (
            of_bazel([ran("//:long", 8, 108, waited=8), ran("//:a", 8, 9)], [Neighbour(0, 8, 2)]),
            {"waiting": 8},
            "they held devices",
        ),
    ],
)
def test_each_cause_under_bazel(found, lost, remedy):
    assert {part: seconds for part, seconds in found.lost.items() if seconds} == lost
    assert (remedy in found.remedy, bool(found.remedy)) == (True, bool(remedy))


@given(st.lists(st.tuples(*[st.integers(0, 20)] * 3), min_size=1), st.integers(1, 6))
def test_the_parts_add_up_to_what_was_lost(tests, devices):
    outcomes, free_from = [], [0] * devices
    for number, (pause, waited, seconds) in enumerate(tests):
        start = free_from[number % devices] + pause + waited
        free_from[number % devices] = start + seconds
        outcomes.append(ran(f"//:t{number}", start, start + seconds, waited=waited))
    capacity = Capacity(devices=devices, jobs=devices)
    found = review(outcomes, periods_of(outcomes, [Neighbour(5, 30, 1)], capacity), capacity)
    assert min(found.lost.values()) >= 0
    assert sum(found.lost.values()) == pytest.approx(found.seconds - found.bound, abs=0.01)


def of_pytest(run):
    log, policy_review = PeriodLog(lambda: run.now), run.policy.review

    def review_and_note(*arguments):
        policy_review(*arguments)
        log.note(run.policy.hindrance)

    run.policy.review = review_and_note
    outcomes = []
    for each in run.play().ran:
        shares = list(each.worker.shares.values())
        outcomes.append(ran(f"t.py::{each.number}", each.start, each.end, len(shares), shares[0]))
    return review(outcomes, log.close(), Capacity(devices=4, jobs=run.cap), PYTEST_DRIVER)


def beside_a_neighbour(run, devices):
    run.held.update({device.id: WHOLE for device in run.default.candidates[:devices]})
    run.serial.ticket = run.default.ticket  # as the collector is narrowed to the free devices
    return run


LARGE = SLOT.replace(memory_share=WHOLE * 6 // 10)


@pytest.mark.parametrize(
    ("run", "part", "remedy"),
    [
        (lambda: FakeRun([Fake("a", 1)] * 64, 16, start=10), "starting", "a worker takes"),
        (lambda: beside_a_neighbour(FakeRun([Fake("a", 2)] * 99, 16), 3), "waiting", "they held"),
        (lambda: FakeRun([Fake("a", 3, skips=True)] * 20, 16), "idle", "ran one at a time"),
        (lambda: FakeRun([Fake("a", 3, LARGE)] * 40, 16), "idle", "did not fit"),
        (lambda: FakeRun([Fake("a", 3, block="x")] * 20, 16), "tail", "xdist_group"),
        (lambda: FakeRun([Fake("a", 2)] * 160 + [Fake("a", 30)], 16), "tail", "t.py::160 ran"),
    ],
)
def test_each_cause_under_pytest(run, part, remedy):
    found = of_pytest(run())
    assert (max(found.lost, key=found.lost.get), remedy in found.remedy) == (part, True), found


def test_a_pytest_under_exec_that_is_slow_to_start(machine):
    record(machine, "pytest", 0, 60, name="l")
    case = history.PastCase(test="a.py::t", ended=NOON + 59, seconds=20)
    append(machine, history.PastCases(lease="l", count=1, seconds=20, notable=(case.encode(),)))
    assert report(machine)["review"]["lost_seconds"]["starting"] == 40


def test_other_runs_count_though_the_report_is_not_about_them(machine):
    record(machine, "theirs", 0, 90, "b", WHOLE)
    for start in (0, 10, 20):
        record(machine, "ours", start, start + 10, "a", WHOLE, run="r", waited=start)
    record(machine, "ours", 90, 91, "b", WHOLE, run="r")
    record(machine, "ours", 90, 91, "a", WHOLE, run="r")
    assert report(machine, "--run", "r")["review"]["lost_seconds"]["waiting"] == 10


@pytest.mark.parametrize(
    ("found", "said"),
    [
        (of_bazel([*FULL, ran("//:last", 40, 45, waited=40)]), []),
        (
            of_bazel(in_turn(4, 0, 10), [Neighbour(0, 99, 1)]),
            [
                "the tests took 40.0 s, 2.00 times the lower bound of 20.0 s",
                "20.0 s was lost: 15.0 s to waiting for other runs, 5.0 s to the tail",
                "the largest part is waiting for other runs: they held devices",
                "`accelshard report --run r` has the details",
            ],
        ),
        (Review(changes=("declare x",)), ["the tests took", "declare x", "`accelshard report"]),
    ],
)
def test_a_run_closes_in_silence_unless_there_is_something_to_act_on(found, said, capfd):
    RunEntry("a run", PoolSettings(run="r")).close_with(found, "")
    lines = [line.removeprefix("accelshard: ") for line in capfd.readouterr().err.splitlines()]
    assert [line[: len(start)] for line, start in zip(lines, said, strict=True)] == said


@pytest.mark.parametrize(
    ("times", "overhead"),
    [((5, 20, 5), (10, 20)), ((40,), None), ((30, 30), None), (("x", "nan"), None)],
)
def test_a_shards_start_is_the_time_outside_the_cases_of_its_xml_file(tmp_path, times, overhead):
    cases = "".join(f'<testcase name="t" time="{seconds}"/>' for seconds in times)
    (file := tmp_path / "test.xml").write_text(f"<testsuite>{cases}</testsuite>")
    outcome = Outcome(test="//:t", shard="1/2", seconds=40)
    assert overhead_of({("//:t", 1): file}, outcome) == overhead


def test_a_real_pytest_run_with_a_neighbour_an_exclusion_and_a_case_that_needs_more(machine):
    machine.simulate("2xh100").load_plugins()
    machine.write("accelshard.toml", "[[exclude]]\ncases = ['*test_bad']\nreason = 'it <b>hangs'")
    machine.write(
        "test_it.py",
        """
        import os, pytest
        def test_bad(): assert False
        def test_pair():
            if "," not in os.environ["CUDA_VISIBLE_DEVICES"]: pytest.skip("needs two")
        """,
    )
    holder = machine.hold("--gpus", "2", "--exclusive")
    run = machine.start("pytest", "-n1")
    assert b"waiting for" in run.stderr.readline()
    holder.release()
    run.communicate(timeout=PATIENCE)
    document = report(machine, "--run", "last")
    found, lost = document["review"], document["review"]["lost_seconds"]
    assert min(lost["starting"], lost["waiting"]) > 0
    whole = found["seconds"] - found["lower_bound_seconds"]
    assert sum(lost.values()) == pytest.approx(whole, abs=0.01)
    [left_out], [needed] = document["left_out"], document["needed_more_devices"]
    assert (left_out["tests"], needed["tests"]) == (
        ["test_it.py::test_bad"],
        ["test_it.py::test_pair"],
    )
    for form, reason in ("text", "it <b>hangs"), ("markdown", r"it \<b\>h"), ("html", "it &lt;b"):
        text = machine.ok("report", "--format", form)
        assert reason in text
        assert re.search(r"Left out.*_bad.*Needed more.*_pair", text, re.DOTALL)
    assert (
        "test_bad" not in (machine.state / f"runs.{machine.state.stat().st_uid}.public").read_text()
    )


def test_a_real_bazel_run_with_a_neighbour_and_a_test_that_is_left_out(workspace, machine):
    workspace.build_file('test("one")\ntest("pair", tags = ["multi_gpu"])')
    holder = machine.simulate("1xh100").hold("--exclusive")
    run = machine.start("bazel", "test", "//...")
    eventually(lambda: machine.status()["waiting"])
    holder.release()
    run.communicate(timeout=PATIENCE)
    document = report(machine, "--run", "last")
    assert document["review"]["lost_seconds"]["waiting"] > 0
    assert [group["tests"] for group in document["left_out"]] == [["//:pair"]]
