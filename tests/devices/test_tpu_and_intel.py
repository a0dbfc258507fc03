"""TPUs and Intel GPUs, from generated sysfs trees."""

from support import sysfs
from support.machine import assert_refused


def tpus(root, count, device=0x006F, functions=1):
    sysfs.pci(root, "0000:00:03.0", 0x1AE0, 0x0042)  # Google's network card
    for chip in range(count):
        for function in range(functions):
            path = sysfs.pci(root, f"0000:00:{4 + chip:02x}.{function}", 0x1AE0, device)
            sysfs.link(path / "driver", root / "sys/bus/pci/drivers/vfio-pci")
            sysfs.link(path / "iommu_group", root / f"sys/kernel/iommu_groups/{chip}")
        sysfs.put(root / f"dev/vfio/{chip}")


def test_a_tpu_chip_takes_one_test_and_comes_with_its_bounds(machine):
    tpus(machine.sysroot, 4)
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
    tpus(machine.sysroot, 4, device=0x0076, functions=2)
    assert machine.environment("--gpus", "all")["TPU_CHIPS_PER_PROCESS_BOUNDS"] == "2,2,1"
    assert_refused(machine.run("--gpus", "3", "/bin/echo"), "1, 2, 4 or 8")


def test_tpu_device_paths_are_obeyed_and_narrowed(machine):
    tpus(machine.sysroot, 4)
    environment = machine.environment(TPU_VISIBLE_DEVICE_PATHS="/dev/vfio/2,/dev/vfio/3")
    assert environment["TPU_VISIBLE_DEVICE_PATHS"] == "/dev/vfio/2"


def test_a_tpu_without_its_device_node_is_left_out(machine):
    tpus(machine.sysroot, 2)
    (machine.sysroot / "dev/vfio/0").unlink()
    assert [device["usable"] for device in machine.devices()] == [False, True]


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
