"""Intel GPUs, from generated sysfs trees and a stand-in for the kernel's memory query."""

import pytest

from support import sysfs

GIB = 1 << 30


def test_intel_graphics_do_not_make_a_laptop_a_gpu_host(machine):
    sysfs.intel_card(machine.sysroot, 0, "0000:00:02.0", device=0x46A6)
    assert "running on the CPU" in machine.run("/bin/true").stderr


def test_discrete_intel_gpus_are_counted_before_the_integrated_one(machine):
    for number, address in enumerate(["0000:00:02.0", "0000:9a:00.0", "0000:29:00.0"]):
        sysfs.intel_card(machine.sysroot, number, address)
    found = [(device["id"], device["usable"]) for device in machine.devices()]
    assert found[0] == ("intel-0000:29:00.0", True)
    assert found[2] == ("intel-0000:00:02.0", False)
    assert machine.environment("--gpus", "all")["ZE_AFFINITY_MASK"] == "0,1"
    assert machine.environment(ZE_ENABLE_PCI_ID_DEVICE_ORDER="1")["ZE_AFFINITY_MASK"] == "1"
    assert machine.usable(ZE_AFFINITY_MASK="") == [0, 1]
    assert machine.usable(ZE_AFFINITY_MASK="9,1") == [1]


def test_intel_tiles_are_named_as_the_hierarchy_asks(machine):
    for number in range(2):
        sysfs.intel_card(machine.sysroot, number, f"0000:2{number}:00.0", tiles=2)
    assert machine.environment(ZE_AFFINITY_MASK="3")["ZE_AFFINITY_MASK"] == "3"
    machine.env |= {"ZE_FLAT_DEVICE_HIERARCHY": "COMPOSITE", "ZE_AFFINITY_MASK": "1"}
    assert machine.environment("--gpus", "all")["ZE_AFFINITY_MASK"] == "1.0,1.1"


def sizes(machine):
    return [(device["memory_bytes"] // GIB, device["slots"]) for device in machine.devices()]


@pytest.mark.parametrize("driver", ["xe", "i915"])
def test_each_tiles_memory_comes_from_the_drivers_query(machine, driver):
    machine.drm()
    answer = f"{64 * GIB} {62 * GIB}"
    sysfs.intel_card(machine.sysroot, 0, "0000:29:00.0", tiles=2, driver=driver, answer=answer)
    sysfs.intel_card(machine.sysroot, 1, "0000:3a:00.0", driver=driver, answer=str(12 * GIB))
    assert sizes(machine) == [(64, 32), (62, 31), (12, 6)]


@pytest.mark.parametrize(
    "files",
    [
        {"lmem_total_bytes": 128 * GIB},
        {"gt/gt0/addr_range": f"{64 * GIB:#018x}", "gt/gt1/addr_range": f"{64 * GIB:#018x}"},
    ],
)
def test_intels_own_i915_has_the_size_in_files(machine, files):
    machine.drm()
    card = sysfs.intel_card(
        machine.sysroot, 0, "0000:29:00.0", tiles=2, driver="i915", answer="old"
    )
    assert sizes(machine) == [(0, 1)] * 2
    for name, size in files.items():
        sysfs.put(card / name, size)
    assert sizes(machine) == [(64, 32)] * 2


def test_a_query_that_fails_leaves_one_slot_and_doctor_says_so(machine):
    sysfs.intel_card(machine.sysroot, 0, "0000:29:00.0")
    assert sizes(machine) == [(0, 1)]
    assert "intel:0 has one slot" in machine.ok("doctor")
