"""Which workers start, and which cases each runs, with pretended workers and a pretended clock."""

import random
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from accelshard.needs import WHOLE

from support.fake_workers import FOUR, HALF, PAIR, SLOT, Fake, FakeRun


def most_at_once(spans):
    changes = sorted(change for start, end in spans for change in ((start, 1), (end, -1)))
    return max(sum(step for _, step in changes[:n]) for n in range(len(changes) + 1))


@settings(max_examples=120)
@given(
    cases=st.lists(
        st.builds(
            Fake,
            file=st.sampled_from("abc"),
            seconds=st.sampled_from([0.002, 2, 9]),
            need=st.sampled_from([SLOT, SLOT, HALF, PAIR, FOUR]),
            estimate=st.sampled_from([None, 0.001, 1, 30]),
            block=st.sampled_from(["", "", "", "x"]),
            fixtures=st.sampled_from([(), ("model",)]),
            skips=st.booleans(),
            crashes=st.sampled_from([False] * 9 + [True]),
        ),
        min_size=1,
        max_size=25,
    ),
    cap=st.integers(1, 6),
    per_file=st.sampled_from([0, 3]),
    slots=st.sampled_from([1, 2, 32]),
    is_remembered=st.booleans(),
    unasked=st.integers(0, 3),
)
def test_each_case_runs_once_within_the_limits(cases, cap, per_file, slots, is_remembered, unasked):
    run = FakeRun(cases, cap, per_file=per_file, slots=slots)
    (run.queue_cases() if is_remembered else run).play(0 if is_remembered else unasked)
    assert sorted(each.number for each in run.ran) == list(range(len(cases)))
    assert most_at_once((each.start, each.end) for each in run.ran) <= cap
    assert most_at_once((r.start, r.end) for r in run.ran if r.worker.group is run.serial) <= 1
    for each in run.ran:
        assert (each.worker.group is run.serial) == cases[each.number].skips
    if not any(case.crashes for case in cases):
        tied = [r for r in run.ran if cases[r.number].block and not cases[r.number].skips]
        assert len({each.worker for each in tied}) == len({each.worker.group for each in tied})


def order_of_needs(run):
    return list(dict.fromkeys(run.cases[each.number].need for each in run.ran))


def test_whole_devices_go_first_and_the_idle_collector_gives_way():
    run = FakeRun([Fake("a", 1), Fake("b", 1, PAIR), Fake("c", 1, FOUR)], cap=1).play()
    assert order_of_needs(run) == [FOUR, PAIR, SLOT]


def test_a_worker_that_has_collected_runs_its_cases_before_those_on_whole_devices():
    cases = [*[Fake("a", 2)] * 8, Fake("b", 1, FOUR)]
    run = FakeRun(cases, cap=4, start=5).play(unasked=4)
    assert order_of_needs(run) == [SLOT, FOUR]
    assert sorted(len(run.cases_of(worker)) for worker in run.started) == [0, 1, 2, 2, 2, 2]


@pytest.mark.parametrize(("seconds", "workers"), [(0.01, 1), (1, 3), (10, 8)])
def test_a_worker_is_added_only_if_it_saves_more_than_its_start(seconds, workers):
    run = FakeRun([Fake("a", seconds, estimate=seconds)] * 8, cap=8, start=3).play()
    assert len(run.started) == 1 + workers


def test_workers_are_added_when_cases_prove_longer_than_was_thought():
    run = FakeRun([Fake("a", 30, estimate=0.2)] * 4, cap=4, start=3).play()
    assert run.now < 60


def test_retries_run_beside_the_other_workers_in_the_collector():
    cases = [*[Fake("a", 3, skips=True)] * 3, *[Fake("a", 2)] * 30]
    run = FakeRun(cases, cap=4).play()
    retries = [each for each in run.ran if each.worker.is_collector]
    assert len(retries) == 3
    assert retries[-1].end < 0.7 * run.now


def test_a_retry_that_comes_after_the_collector_gave_way_gets_a_new_worker():
    run = FakeRun([Fake("a", 1, FOUR), Fake("b", 1, skips=True)], cap=2).play()
    assert [worker.group.is_serial for worker in run.started] == [True, False, False, True]


def test_later_workers_collect_only_their_own_files_if_files_are_slow():
    cases = [Fake(str(n // 4), 5) for n in range(32)]
    run = FakeRun(cases, cap=4, per_file=2).play()
    files = [worker.queue.files for worker in run.started if not worker.is_collector]
    assert Counter(file for each in files for file in each) == dict.fromkeys("01234567", 1)


def test_a_late_worker_relieves_all_those_that_cannot_steal_from_each_other():
    cases = [Fake(str(n // 4), 2, estimate=2) for n in range(96)] + [Fake("x", 3, HALF, 3)] * 3
    run = FakeRun(cases, cap=8, start=4, per_file=0.5, slots=32).queue_cases().play()
    assert run.now < 37  # of 33 at best


def test_small_cases_run_while_whole_devices_are_held_elsewhere():
    run = FakeRun([Fake("a", 1, FOUR), *[Fake("b", 1)] * 4], cap=2)
    run.held[run.serial.candidates[0].id] = WHOLE // 2
    run.after(20, run.held.clear)
    assert [each.end < 20 for each in run.play().ran] == [True] * 4 + [False]


@pytest.mark.parametrize("awaits_all", [False, True])
def test_cases_can_wait_until_every_starting_worker_is_checked(awaits_all):
    cases = [Fake("a", 1), Fake("b", 1, HALF), Fake("c", 1, HALF)]
    run = FakeRun(cases, cap=2, start=0, per_file=10).queue_cases()
    run.policy.awaits_all_workers = awaits_all
    first = min(each.start for each in run.play().ran)
    assert first == (30 if awaits_all else 10)  # the collector takes 30 s


def test_quick_files_stay_whole():
    cases = [Fake(str(n // 10), 0.01) for n in range(40)]
    run = FakeRun(cases, cap=2).play()
    assert len({(cases[each.number].file, each.worker) for each in run.ran}) == 4


def test_a_file_that_proves_long_is_shared():
    cases = [Fake("a", 5)] * 20 + [Fake("b", 1)] * 20
    assert FakeRun(cases, cap=2).play().now <= 67  # of 61 at best, and 101 unshared


def test_a_file_whose_time_is_its_fixture_is_not_shared():
    cases = [Fake("ab"[n // 20], 60 if n == 0 else 1, fixtures=("ab"[n // 20],)) for n in range(40)]
    run = FakeRun(cases, cap=2).play()
    assert len({(cases[each.number].file, each.worker) for each in run.ran}) == 2


@pytest.mark.parametrize("is_learned", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_a_mixed_suite_ends_near_its_lower_bound(seed, is_learned):
    draw, cases, bound = random.Random(seed), [], 0
    for file, count, need, devices in (
        ("a", 2, FOUR, 4),
        ("b", 8, PAIR, 2),
        ("c", 8, HALF, 1 / 2),
        ("d", 40, SLOT, 1 / 4),
    ):
        for seconds in (draw.uniform(2, 6) for _ in range(count)):
            cases.append(Fake(file, seconds, need, seconds if is_learned else None))
            bound += seconds * devices / 4
    assert FakeRun(cases, cap=16).play().now <= 1.2 * bound
