"""Properties of placement."""

from hypothesis import assume, given
from hypothesis import strategies as st

from accelshard.base.errors import Error
from accelshard.devices import GIB, Device
from accelshard.needs import ALL, WHOLE, Need
from accelshard.pool.capacity import most_at_once
from accelshard.pool.placement import place, raised, ticket_for
from accelshard.pool.reserve import EVERYTHING

hosts = st.lists(
    st.builds(
        Device,
        vendor=st.sampled_from(["nvidia", "nvidia", "amd"]),
        arch=st.sampled_from(["sm80", "sm90"]),
        memory_bytes=st.sampled_from([4 * GIB, 16 * GIB, 80 * GIB]),
        island=st.sampled_from(["", "a", "b"]),
        crowded=st.booleans(),
        one_process=st.sampled_from([False, False, True]),
        reason=st.sampled_from(["", "", "", "lost"]),
    ),
    min_size=1,
    max_size=8,
).map(lambda devices: [device.replace(id=str(n)) for n, device in enumerate(devices)])
needs = st.builds(
    Need,
    gpus=st.sampled_from([1, 1, 2, 3, ALL]),
    slots_per_device=st.integers(0, 7),
    memory_bytes=st.sampled_from([0, 0, 3 * GIB, 20 * GIB]),
    exclusive=st.sampled_from([False, False, True]),
)


def ticket_if_possible(need, devices):
    try:
        return ticket_for(need, devices)
    except Error:
        return None


def charge(loads, ticket, chosen, sign=1):
    for device in chosen:
        loads[device.id] = loads.get(device.id, 0) + sign * ticket.acceptable[device.id]


@given(hosts, st.lists(needs, max_size=30), st.sets(st.sampled_from("01234567")))
def test_grants_are_whole_suitable_and_within_capacity(devices, sequence, reserved):
    loads = {}
    for need in sequence:
        if not (ticket := ticket_if_possible(need, devices)):
            continue
        roomy = [
            d.vendor
            for d in ticket.candidates(devices)
            if d.id not in reserved and loads.get(d.id, 0) + ticket.acceptable[d.id] <= WHOLE
        ]
        chosen = place(ticket, [d for d in devices if d.id not in reserved], loads)
        assert bool(chosen) == any(roomy.count(vendor) >= ticket.count for vendor in roomy)
        assert len({device.id for device in chosen}) in (0, ticket.count)
        assert len({device.vendor for device in chosen}) <= 1
        for device in chosen:
            assert device.usable
            assert device.id not in reserved
            assert ticket.acceptable[device.id] * device.memory_bytes >= need.memory_bytes * WHOLE
        charge(loads, ticket, chosen)
        assert max(loads.values(), default=0) <= WHOLE


@given(hosts, needs)
def test_a_request_is_refused_exactly_when_an_idle_host_cannot_serve_it(devices, need):
    suited = [d.vendor for d in devices if d.usable and d.memory_bytes >= need.memory_bytes]
    possible = any(suited.count(vendor) >= need.gpus for vendor in suited)
    ticket = ticket_if_possible(need, devices)
    assert bool(ticket and place(ticket, devices, {})) == bool(ticket) == possible


@given(st.integers(1, 8), st.integers(1, 70))
def test_equal_devices_fill_evenly_to_exactly_their_slots(count, slots):
    devices = [Device(id=str(n)) for n in range(count)]
    ticket = ticket_for(Need(slots_per_device=slots), devices)
    loads, order = {}, []
    while chosen := place(ticket, devices, loads):
        charge(loads, ticket, chosen)
        order.append(int(chosen[0].id))
    assert order == list(range(count)) * slots
    assert most_at_once(ticket, devices) == count * slots


@given(hosts, needs, st.randoms(use_true_random=False))
def test_as_many_tests_as_the_capacity_never_wait(devices, need, random):
    assume(ticket := ticket_if_possible(need, devices))
    loads, running = {}, []
    for _ in range(150):
        if len(running) == most_at_once(ticket, devices):
            charge(loads, ticket, running.pop(random.randrange(len(running))), -1)
        running.append(place(ticket, devices, loads))
        assert running[-1]
        charge(loads, ticket, running[-1])


@given(hosts, needs, st.sampled_from([1, 3 * GIB, 20 * GIB, EVERYTHING]))
def test_a_reserve_only_raises_shares_and_never_makes_a_need_unfit(devices, need, reserve):
    try:
        ticket = ticket_for(need, devices)
    except Error:
        assume(False)
    larger = raised(ticket, devices, reserve, {})
    assert all(ticket.acceptable[id] <= share <= WHOLE for id, share in larger.acceptable.items())
    chosen = place(larger, devices, {})
    assert len(chosen) == ticket.count
    for device in chosen:
        assert larger.acceptable[device.id] * device.memory_bytes >= WHOLE * min(
            reserve, device.memory_bytes
        )


def test_a_reserve_avoids_devices_that_are_too_small():
    devices = [Device(id=str(size), memory_bytes=size * GIB) for size in (16, 80)]
    ticket = ticket_for(Need(), devices)
    assert raised(ticket, devices, 20 * GIB, {}).acceptable == {"80": WHOLE // 4}
    assert raised(ticket, devices, EVERYTHING, {}).acceptable == {"80": WHOLE}


@given(st.sets(st.integers(0, 7), min_size=1), st.integers(1, 8), st.sets(st.integers(0, 7)))
def test_a_mesh_serves_exactly_the_requests_that_have_a_free_aligned_block(usable, count, busy):
    chips = [Device(id=str(n), position=n, one_process=True) for n in usable]
    blocks = [set(range(n, n + count)) for n in range(0, 8, count) if count in (1, 2, 4, 8)]
    ticket = ticket_if_possible(Need(gpus=count), chips)
    assert bool(ticket) == any(block <= usable for block in blocks)
    if ticket:
        assert most_at_once(ticket, chips) == sum(block <= usable for block in blocks)
        chosen = place(ticket, chips, {str(n): WHOLE for n in busy})
        free = [block for block in blocks if block <= usable - busy]
        assert {chip.position for chip in chosen} in (free or [set()])


@given(st.lists(st.integers(0, 4), min_size=1, max_size=5), st.integers(1, 12), st.randoms())
def test_a_request_spans_the_fewest_cards_that_can_hold_it(rooms, count, random):
    devices = [Device(id=f"{c}.{n}", card=str(c)) for c, k in enumerate(rooms) for n in range(k)]
    assume(ticket := ticket_if_possible(Need(gpus=count, slots_per_device=4), devices))
    chosen = place(ticket, devices, {d.id: random.randrange(4) * WHOLE // 4 for d in devices})
    largest = sorted(rooms, reverse=True)
    fewest = next(n for n in range(6) if sum(largest[:n]) >= count)
    assert len({device.card for device in chosen}) == fewest
