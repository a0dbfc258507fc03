"""TPUs, from generated sysfs trees."""

import pytest

from support import sysfs
from support.machine import assert_refused


def chips_of(holder):
    return holder.variables()["TPU_VISIBLE_CHIPS"]


def test_a_tpu_chip_takes_one_test_and_comes_with_its_bounds(machine):
    sysfs.tpus(machine.sysroot, 4)
    assert [(d["vendor"], d["arch"], d["slots"]) for d in machine.devices()] == [
        ("google", "v6e", 1)
    ] * 4
    machine.hold(JAX_TESTS_PER_ACCELERATOR="8")
    assert machine.is_full(TPU_VISIBLE_CHIPS="0")
    environment = machine.environment()
    assert {
        name: value for name, value in environment.items() if "TPU" in name and "ACC" not in name
    } == {
        "TPU_VISIBLE_CHIPS": "1",
        "TPU_CHIPS_PER_PROCESS_BOUNDS": "1,1,1",
        "TPU_PROCESS_BOUNDS": "1,1,1",
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "true",
    }


def test_tpu_chips_come_in_the_counts_that_libtpu_accepts(machine):
    sysfs.tpus(machine.sysroot, 4, device=0x0076, functions=2)
    assert machine.environment("--gpus", "all")["TPU_CHIPS_PER_PROCESS_BOUNDS"] == "2,2,1"
    assert_refused(machine.run("--gpus", "3", "/bin/echo"), "1, 2, 4 or 8")


def test_tpu_device_paths_are_obeyed_and_narrowed(machine):
    sysfs.tpus(machine.sysroot, 4)
    environment = machine.environment(TPU_VISIBLE_DEVICE_PATHS="/dev/vfio/2,/dev/vfio/3")
    assert environment["TPU_VISIBLE_DEVICE_PATHS"] == "/dev/vfio/2"


def test_a_tpu_without_its_device_node_is_left_out(machine):
    sysfs.tpus(machine.sysroot, 2)
    (machine.sysroot / "dev/vfio/0").unlink()
    assert [device["usable"] for device in machine.devices()] == [False, True]


@pytest.mark.parametrize(
    ("count", "busy", "wanted", "chips"),
    [
        (4, "0", 2, "2,3"),
        (8, "0", 4, "4,5,6,7"),
        (8, "0347", 2, None),
        (8, "07", 4, None),
        (4, "2", 1, "3"),
        (8, "6", 2, "4,5"),
    ],
)
def test_chips_come_in_aligned_blocks_that_leave_larger_ones_whole(
    machine, count, busy, wanted, chips
):
    sysfs.tpus(machine.sysroot, count)
    for chip in busy:
        machine.hold(TPU_VISIBLE_CHIPS=chip)
    if chips:
        assert chips_of(machine.hold("--gpus", str(wanted))) == chips
    else:
        assert machine.is_full("--gpus", str(wanted))


def test_a_request_waits_for_a_block_though_enough_chips_are_free(machine):
    machine.simulate("4xv6e")
    _, last = (machine.hold(TPU_VISIBLE_CHIPS=chip) for chip in "03")
    pair = machine.request("--gpus", "2").queued()
    last.release()
    assert chips_of(pair.granted()) == "2,3"


def test_chips_that_can_never_form_a_block_are_refused_at_once(machine):
    sysfs.tpus(machine.sysroot, 4)
    result = machine.run("--gpus", "2", "/bin/echo", TPU_VISIBLE_CHIPS="1,2")
    assert_refused(result, "aligned block", "outside TPU_VISIBLE_CHIPS")
    for node in "03":  # the container's chips 0 and 1 are then the host's 1 and 2
        (machine.sysroot / "dev/vfio" / node).unlink()
    assert_refused(machine.run("--gpus", "2", "/bin/echo"), "aligned block")


@pytest.mark.parametrize(("mask", "chips"), [("1,2,3", "2,3"), ("3,2,1,0", "0,1,2,3")])
def test_all_is_the_largest_block_in_the_meshs_order(machine, mask, chips):
    sysfs.tpus(machine.sysroot, 4)
    assert chips_of(machine.hold("--gpus", "all", TPU_VISIBLE_CHIPS=mask)) == chips
