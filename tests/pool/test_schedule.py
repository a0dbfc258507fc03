"""The scheduler: its rules by example, and its guarantees over generated workloads."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from accelshard.devices import Device
from accelshard.needs import WHOLE
from accelshard.pool.schedule import Lease, in_order, must_follow, schedule

from support.scheduling import Job, play, ticket

DEVICES = [Device(id=name) for name in "abcd"]
A, B, C, D = DEVICES
ESTIMATES = ["right", "wrong", "missing", "mixed"]


def starts(leases, *tickets, now=0):
    """The devices that each ticket gets. They arrive in the order given, after lease 0."""
    numbered = [one.replace(name=str(n), arrival=n) for n, one in enumerate(tickets, 1)]
    decisions = sorted(schedule(DEVICES, leases, numbered, now), key=lambda v: v.ticket.arrival)
    return ["".join(device.id for device in decision.devices) for decision in decisions]


def holding(names, **fields):
    return Lease(shares=dict.fromkeys(names, WHOLE), **fields)


def test_without_estimates_a_ticket_is_passed_only_while_an_older_lease_blocks_it():
    everything, one = ticket(DEVICES, 4), ticket(DEVICES)
    assert starts([holding("a")], everything, one, one) == ["", "b", "c"]
    assert starts([holding("a", arrival=9)], everything, one) == ["", ""]


def test_with_estimates_a_ticket_is_passed_only_by_what_will_not_delay_it():
    three = ticket(DEVICES, 3)
    long, short = ticket(DEVICES, seconds=11), ticket(DEVICES, seconds=10)
    # It needs all but one device, so one long test is harmless and a second is not.
    assert starts([holding("ab", ends=10)], three, long, long, short) == ["", "d", "", "c"]


def test_the_devices_kept_are_those_that_will_really_be_free():
    ending = Lease(shares={"a": WHOLE // 4, "b": WHOLE // 4}, ends=10)
    leases = [ending, Lease(shares={"c": 1}, arrival=9), holding("d")]
    long = ticket(DEVICES, share=WHOLE // 2, seconds=11)
    linked = [A, B.replace(island="x"), C.replace(island="x"), D]
    tickets = [ticket(DEVICES, 2, arrival=1), long.replace(arrival=2)]
    assert [[d.id for d in v.devices] for v in schedule(linked, leases, tickets, 0)] == [[], ["c"]]


def test_a_lease_that_has_outrun_its_estimate_keeps_no_device_idle():
    long = ticket(DEVICES, seconds=100)
    assert starts([holding("a", ends=10)], ticket(DEVICES, 4), long, now=11) == ["", "b"]


@pytest.mark.parametrize(
    ("waiting", "later_one_starts"),
    [
        (ticket([A, B], 2), False),
        (ticket([B, Device(id="unseen")], 2), False),
        (ticket([C, D], 2), True),
    ],
)
def test_chips_of_a_mesh_are_kept_for_any_ticket_that_can_use_them(waiting, later_one_starts):
    chips = [device.replace(position=n) for n, device in enumerate(DEVICES)]
    juniors = Lease(shares=dict.fromkeys(["a", "c", "unseen"], WHOLE), arrival=9)
    tickets = [waiting.replace(name="1", arrival=1), ticket([B], name="2", arrival=2)]
    _, later = schedule(chips, [juniors], tickets, 0)
    assert bool(later.devices) == later_one_starts


@st.composite
def workloads(draw, estimates, runs=("",)):
    """Jobs in order of arrival, close enough together that a queue forms."""
    random = draw(st.randoms(use_true_random=True))  # seeded by Hypothesis
    jobs, now = [], 0
    for _ in range(random.randint(5, 70)):
        now += random.choice([0, 0, 1, 2])
        lasts = random.choice([1, 2, 3, 5, 8, 30])
        guesses = {"right": lasts, "wrong": random.choice([0.1, 1, 4, 20, 1e6]), "missing": 0}
        guesses["mixed"] = random.choice(list(guesses.values()))
        devices = random.choice([DEVICES] * 4 + [[A, B], [B, C, D], [D]])
        count = min(len(devices), random.choice([1] * 6 + [2, 2, 3, 4]))
        share = WHOLE * random.choice([1, 1, 1, 2, 3, 4]) // 4
        run = random.choice(runs)
        hints = {"seconds": guesses[estimates], "run": run, "rank": random.randrange(9) * bool(run)}
        jobs.append(Job(ticket(devices, count, share, **hints), now, lasts))
    return play(DEVICES, jobs)


def seniors_of(job, jobs):
    def outranks(other):
        return job.ticket.run and other.run == job.ticket.run and other.rank < job.ticket.rank

    return [j for j in jobs if j.ticket.arrival < job.ticket.arrival or outranks(j.ticket)]


def overtakers_of(job, jobs):
    """The juniors that got one of its devices while it waited."""
    seniors = seniors_of(job, jobs)
    return [
        other
        for other in jobs
        if job.arrives <= other.started < job.started
        and other not in seniors
        and any(device.id in job.ticket.acceptable for device in other.devices)
    ]


def has_room(job, beside):
    def load(device):
        return sum(j.ticket.acceptable[device.id] for j in beside if device in j.devices)

    shares = job.ticket.acceptable
    roomy = [d for d in job.ticket.candidates(DEVICES) if load(d) + shares[d.id] <= WHOLE]
    return len(roomy) >= job.ticket.count


@pytest.mark.parametrize("estimates", ESTIMATES)
@given(data=st.data())
def test_every_job_gets_all_its_devices_at_once_within_their_capacity(estimates, data):
    jobs = data.draw(workloads(estimates, runs=("", "x", "y")))
    for job in jobs:
        assert len(set(job.devices)) == job.ticket.count
        running = [other for other in jobs if other.started <= job.started < other.ended]
        for device in job.devices:
            assert (
                sum(j.ticket.acceptable[device.id] for j in running if device in j.devices) <= WHOLE
            )


@pytest.mark.parametrize("estimates", ESTIMATES)
@given(data=st.data())
def test_overtaking_ends_with_a_jobs_seniors_and_so_does_its_wait(estimates, data):
    jobs = data.draw(workloads(estimates, runs=("", "x", "x", "y")))
    for job in jobs:
        seniors_gone = max([job.arrives, *(senior.ended for senior in seniors_of(job, jobs))])
        assert all(other.started < seniors_gone for other in overtakers_of(job, jobs))
        assert job.started <= seniors_gone + max(other.lasts for other in jobs)


@pytest.mark.parametrize("estimates", ESTIMATES)
@pytest.mark.parametrize("seconds", [1, 3, 8])
def test_an_endless_stream_overtakes_a_large_job_a_bounded_number_of_times(estimates, seconds):
    def overtakes(length):
        def guess(n):
            wrong = [0.1, 1e6 - 10 * n][n % 2]  # ever shorter, so that each seems to fit the gap
            return {"right": seconds, "wrong": wrong, "missing": 0}.get(estimates, wrong * (n % 3))

        stream = [
            Job(ticket(DEVICES, seconds=guess(n)), n * seconds / 3, seconds) for n in range(length)
        ]
        large = Job(ticket(DEVICES, 4), 0, 1)
        jobs = play(DEVICES, [Job(ticket([A], seconds=guess(1)), 0, 20), large, *stream])
        assert large.started <= 20 + seconds
        return len(overtakers_of(large, jobs))

    assert overtakes(100) == overtakes(200) <= 3 * (20 // seconds + 1)


@given(workloads("missing"))
def test_without_estimates_every_overtaken_job_was_blocked_by_older_leases(jobs):
    for job in jobs:
        for other in overtakers_of(job, jobs):
            older = [j for j in seniors_of(job, jobs) if j.turn < other.turn]
            assert not has_room(job, [j for j in older if j.ended > other.started])


@given(workloads("right"))
def test_with_right_estimates_nothing_delays_the_head_of_the_queue(jobs):
    for job in jobs:
        seniors = seniors_of(job, jobs)
        first_at = max([job.arrives, *(senior.started for senior in seniors)])
        already = seniors + [
            other for other in jobs if other.started <= first_at and other is not job
        ]
        moments = sorted({first_at, *(j.ended for j in already if j.ended > first_at)})
        possible = next(m for m in moments if has_room(job, [j for j in already if j.ended > m]))
        assert job.started <= possible


@pytest.mark.parametrize("estimates", ESTIMATES)
@given(data=st.data())
def test_the_queues_shortcut_agrees_with_the_scheduler(estimates, data):
    jobs = data.draw(workloads(estimates, runs=("", "x", "x", "y")))
    for job in jobs:
        earlier = [other for other in jobs if other.ticket.arrival < job.ticket.arrival]
        assert all(j.turn < job.turn for j in earlier if must_follow(job.ticket, j.ticket))


@given(st.lists(st.tuples(st.sampled_from(["", "x", "y"]), st.integers(0, 5)), max_size=12))
def test_ranks_never_change_the_order_between_runs(arrivals):
    tickets = [
        ticket(DEVICES, arrival=n, run=run, rank=rank) for n, (run, rank) in enumerate(arrivals)
    ]
    ordered = in_order(tickets)
    for position, first in enumerate(ordered):
        for second in ordered[position + 1 :]:
            if not first.run or first.run != second.run:
                assert first.arrival < second.arrival
    alone = in_order([one for one in tickets if one.run == "x"])
    assert [one.rank for one in alone] == sorted(one.rank for one in alone)


def test_a_run_that_keeps_sending_better_ranks_does_not_starve_another():
    other = Job(ticket([A], run="y"), 0, 1)
    stream = [Job(ticket([A], run="x", rank=99 - n), max(0, n - 2), 1) for n in range(50)]
    play(DEVICES, [*stream[:2], other, *stream[2:]])
    assert other.started == 2
