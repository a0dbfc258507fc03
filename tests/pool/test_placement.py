"""Properties of placement."""

from hypothesis import assume, given
from hypothesis import strategies as st

from accelshard.devices.device import GIB, Device
from accelshard.errors import Error
from accelshard.pool.placement import Demand
from accelshard.pool.request import ALL, WHOLE, Request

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
requests = st.builds(
    Request,
    gpus=st.sampled_from([1, 1, 2, 3, ALL]),
    slots_per_device=st.integers(0, 7),
    memory_bytes=st.sampled_from([0, 0, 3 * GIB, 20 * GIB]),
    exclusive=st.sampled_from([False, False, True]),
)


def demand_for(request, devices):
    try:
        return Demand(request, devices)
    except Error:
        return None


def charge(loads, demand, chosen, sign=1):
    for device in chosen:
        loads[device.id] = loads.get(device.id, 0) + sign * demand.shares[device.id]


@given(hosts, st.lists(requests, max_size=30), st.sets(st.sampled_from("01234567")))
def test_grants_are_whole_suitable_and_within_capacity(devices, sequence, reserved):
    loads = {}
    for request in sequence:
        if not (demand := demand_for(request, devices)):
            continue
        roomy = [
            d.vendor
            for d in demand.candidates
            if d.id not in reserved and loads.get(d.id, 0) + demand.shares[d.id] <= WHOLE
        ]
        chosen = demand.place(loads, reserved)
        assert bool(chosen) == any(roomy.count(vendor) >= demand.count for vendor in roomy)
        assert len({device.id for device in chosen}) in (0, demand.count)
        assert len({device.vendor for device in chosen}) <= 1
        for device in chosen:
            assert device.usable
            assert device.id not in reserved
            assert demand.shares[device.id] * device.memory_bytes >= request.memory_bytes * WHOLE
        charge(loads, demand, chosen)
        assert max(loads.values(), default=0) <= WHOLE


@given(hosts, requests)
def test_a_request_is_refused_exactly_when_an_idle_host_cannot_serve_it(devices, request):
    suited = [d.vendor for d in devices if d.usable and d.memory_bytes >= request.memory_bytes]
    possible = any(suited.count(vendor) >= request.gpus for vendor in suited)
    demand = demand_for(request, devices)
    assert bool(demand and demand.place({}, set())) == bool(demand) == possible


@given(st.integers(1, 8), st.integers(1, 70))
def test_equal_devices_fill_evenly_to_exactly_their_slots(count, slots):
    demand = Demand(Request(slots_per_device=slots), [Device(id=str(n)) for n in range(count)])
    loads, order = {}, []
    while chosen := demand.place(loads, set()):
        charge(loads, demand, chosen)
        order.append(int(chosen[0].id))
    assert order == list(range(count)) * slots
    assert demand.seats() == count * slots


@given(hosts, requests, st.randoms(use_true_random=False))
def test_as_many_tests_as_the_capacity_never_wait(devices, request, random):
    assume(demand := demand_for(request, devices))
    loads, running = {}, []
    for _ in range(150):
        if len(running) == demand.seats():
            charge(loads, demand, running.pop(random.randrange(len(running))), -1)
        running.append(demand.place(loads, set()))
        assert running[-1]
        charge(loads, demand, running[-1])
