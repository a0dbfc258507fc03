"""AMD hosts, from KFD's sysfs and through the real amdsmi."""

import pytest

from support import sysfs
from support.machine import assert_refused


def leased_environments(machine, count, *options, **variables):
    """What each of `count` simultaneous exclusive tests sees."""
    environments = []
    for _ in range(count):
        environments.append(machine.environment("--exclusive", *options, **variables))
        machine.hold("--exclusive", *options, **variables)
    return environments


@pytest.mark.parametrize("ids", ["auto", "uuid", "index"])
def test_each_test_on_a_real_mi210_host_sees_exactly_its_device(machine, ids):
    gpus = sysfs.captured_kfd(machine.sysroot, "8xmi210")
    by_address = sorted(gpu["location_id"] for gpu in gpus)  # amdsmi's order, unlike ROCr's
    machine.amdsmi(*({"location": n, "name": f"MI210_at_{n}", "mib": 65520} for n in by_address))
    devices = machine.devices()
    assert [device["name"] for device in devices] == [f"MI210 at {g['location_id']}" for g in gpus]
    assert {(device["arch"], device["slots"]) for device in devices} == {("gfx90a", 31)}

    seen = [sysfs.seen_by_hip(gpus, env) for env in leased_environments(machine, 8, "--ids", ids)]
    leased = [lease["devices"] for lease in machine.status()["leases"]]
    assert [[f"GPU-{gpu['unique_id']:016x}" for gpu in one] for one in seen] == leased
    assert seen == [[gpu] for gpu in gpus]


def test_a_real_partitioned_mi308_host_has_32_distinct_devices(machine):
    gpus = sysfs.captured_kfd(machine.sysroot, "8xmi308-32-partitions")
    devices = machine.devices()
    assert len({device["id"] for device in devices}) == 32
    assert {(d["arch"], round(d["memory_bytes"] / 2**30)) for d in devices} == {("gfx942", 48)}
    assert sysfs.seen_by_hip(gpus, machine.environment("--gpus", "all")) == gpus


def test_partitions_that_share_a_uuid_are_distinct_and_named_by_index(machine):
    sysfs.kfd(machine.sysroot, *({"unique_id": 7, "location_id": 0x100 + n} for n in range(2)))
    masks = [env["ROCR_VISIBLE_DEVICES"] for env in leased_environments(machine, 2)]
    assert masks == ["0", "1"]
    assert_refused(machine.run("--ids", "uuid", "/bin/echo"), "no UUID of their own")
    assert machine.usable(ROCR_VISIBLE_DEVICES="GPU-0000000000000007") == []


@pytest.mark.parametrize("properties", [{"hive_id": 9}, {"unique_id": 0}])
@pytest.mark.parametrize(
    ("busy", "wanted", "shown"),
    [
        ("0", 4, "4,5,6,7"),
        ("0,1,2", 2, "4,5"),
        ("0", 8, "4,5,6,7,8,9,10,11"),
        ("8,9", 2, "10,11"),
        ("8,9,10", 5, "0,1,2,3,11"),
        ("0,4,8", 4, "1,2,3,5"),
    ],
)
def test_partitions_come_from_as_few_gpus_as_have_room(machine, properties, busy, wanted, shown):
    sysfs.kfd(machine.sysroot, *sysfs.partitions(3, 4, **properties))
    machine.hold("--gpus", "all", "--exclusive", ROCR_VISIBLE_DEVICES=busy)
    environment = machine.environment("--gpus", str(wanted), "--exclusive")
    assert environment["ROCR_VISIBLE_DEVICES"] == shown


def test_on_a_real_mi308_host_a_shared_request_takes_a_whole_free_gpu(machine):
    gpus = sysfs.captured_kfd(machine.sysroot, "8xmi308-32-partitions")
    machine.hold()
    assert sysfs.seen_by_hip(gpus, machine.environment("--gpus", "4")) == gpus[4:8]


def test_sysfs_alone_serves_when_amdsmi_does_not_load(machine):
    sysfs.kfd(machine.sysroot, {}, {"gfx_target_version": 110000})
    found = [(device["arch"], device["memory_bytes"]) for device in machine.devices()]
    assert found == [("gfx90a", 64 << 30), ("gfx1100", 64 << 30)]


@pytest.mark.parametrize(
    ("rocr", "hip", "cuda", "indices"),
    [
        ("3,1", None, None, [3, 1]),
        ("3,1,2", "2,0", None, [2, 3]),
        ("3,1", None, "1", [1]),
        ("3,1", "0", "1", [3]),
        (" 0x2 , 01,2,3", None, None, [2, 1]),
        ("gpu-A4,0,GPU-a,1", None, None, [3, 0]),
        (None, "1,1,2, 3", None, [1, 2]),
        (None, "GPU-a3,01", None, [2]),
        (None, '"2,1"', None, [2, 1]),
        ("3,1", None, ' "1" ', [1]),
        (None, '""', "2", [2]),
    ],
)
@pytest.mark.parametrize("ids", ["auto", "index"])
def test_inherited_masks_are_read_rocr_first_then_hip(machine, rocr, hip, cuda, indices, ids):
    gpus = sysfs.kfd(machine.sysroot, {}, {}, {}, {})
    masks = {"ROCR": rocr, "HIP": hip, "CUDA": cuda}
    machine.env |= {f"{k}_VISIBLE_DEVICES": v for k, v in masks.items() if v is not None}
    environment = machine.environment("--gpus", "all", "--ids", ids)
    assert environment["HIP_VISIBLE_DEVICES"] == environment["CUDA_VISIBLE_DEVICES"]
    if ids == "index":
        assert environment.get("ROCR_VISIBLE_DEVICES") == rocr
        if rocr:  # as it was typed, which the plain model of the runtime does not read
            assert machine.usable(**environment) == sorted(indices)
            return
    assert sysfs.seen_by_hip(gpus, environment) == [gpus[index] for index in indices]


@pytest.mark.parametrize(
    "masks",
    [
        {"ROCR": ""},
        {"HIP": "", "CUDA": "0"},
        {"ROCR": "1", "HIP": "1"},
        {"ROCR": '"0"'},
        {"HIP": '"0'},
        {"HIP": "'0'"},
    ],
)
def test_masks_that_show_nothing(machine, masks):
    sysfs.kfd(machine.sysroot, {}, {})
    assert machine.usable(**{f"{k}_VISIBLE_DEVICES": v for k, v in masks.items()}) == []


def test_a_container_counts_only_the_render_nodes_that_it_can_open(machine):
    gpus = sysfs.kfd(machine.sysroot, {}, {}, {})
    (machine.sysroot / "dev/dri/renderD129").unlink()
    assert "renderD129" in machine.devices()[0]["reason"]
    environment = machine.environment("--gpus", "all")
    assert environment["ROCR_VISIBLE_DEVICES"] == "0,1"
    machine.hold("--gpus", "all")
    assert machine.status()["leases"][0]["devices"] == [
        f"GPU-{g['unique_id']:x}" for g in gpus[::2]
    ]


def test_a_container_with_no_render_node_is_a_cpu_host(machine):
    sysfs.kfd(machine.sysroot, {})
    (machine.sysroot / "dev/dri/renderD128").unlink()
    assert "running on the CPU" in machine.run("/bin/true").stderr


def test_an_apu_is_used_alone_but_not_beside_a_discrete_gpu(machine):
    apu = {"gfx_target_version": 110501}
    gpus = sysfs.kfd(machine.sysroot, apu)
    machine.amdsmi({"location": gpus[0]["location_id"], "mib": 512})  # only the carve-out
    assert [(d["usable"], d["memory_bytes"]) for d in machine.devices()] == [(True, 64 << 30)]
    sysfs.kfd(machine.sysroot, apu, {})
    assert machine.environment()["ROCR_VISIBLE_DEVICES"] == "1"


def test_gpus_without_uuids_that_differ_only_in_pci_domain_are_distinct(machine):
    sysfs.kfd(machine.sysroot, *({"unique_id": 0, "location_id": 256, "domain": n} for n in (0, 1)))
    assert len({device["id"] for device in machine.devices()}) == 2


def test_gpus_of_one_hive_are_preferred(machine):
    sysfs.kfd(machine.sysroot, *({"hive_id": hive} for hive in (5, 6, 6, 5)))
    assert machine.environment("--gpus", "2")["ROCR_VISIBLE_DEVICES"] == "0,3"


def test_only_uncorrectable_errors_are_a_fault(machine):
    sysfs.kfd(machine.sysroot, {}, {})
    machine.amdsmi({"location": 0x100, "uncorrected": 2}, {"location": 0x200, "corrected": 9})
    assert "uncorrectable" in machine.devices()[0]["reason"]
    assert machine.environment()["ROCR_VISIBLE_DEVICES"] == "1"


def test_a_missing_driver_is_an_error_but_an_amdsmi_that_fails_is_not(machine):
    sysfs.pci(machine.sysroot, "0000:63:00.0", 0x1002, 0x740F, **{"class": "0x120000"})
    assert_refused(machine.run("/bin/echo"), "has no driver")
    sysfs.kfd(machine.sysroot, {})
    machine.amdsmi(init=34)
    assert machine.environment()["ROCR_VISIBLE_DEVICES"] == "0"


def test_on_a_host_of_two_vendors_a_test_sees_only_its_own(machine):
    sysfs.kfd(machine.sysroot, {})
    machine.nvidia({})
    on_amd = machine.environment(ACCELSHARD_VENDOR="amd")
    assert (on_amd["HIP_VISIBLE_DEVICES"], on_amd["CUDA_VISIBLE_DEVICES"]) == ("0", "")
    on_nvidia = machine.environment(ACCELSHARD_VENDOR="nvidia")
    assert (on_nvidia["ROCR_VISIBLE_DEVICES"], on_nvidia["CUDA_VISIBLE_DEVICES"]) == ("", "0")
    assert_refused(machine.run("--gpus", "2", "/bin/echo"), "of one vendor")


def test_a_container_with_render_nodes_but_no_kfd_is_told_so(machine, as_root):
    sysfs.kfd(machine.sysroot, {})
    dev = machine.sysroot / "dev"
    (dev / "kfd").rename(dev / "null")
    (dev / "shm").mkdir()
    script = f"""mount --bind /dev/null {dev}/null; mount --bind /dev/shm {dev}/shm
        mount --bind {machine.sysroot}/sys /sys; mount --rbind {dev} /dev; accelshard /bin/echo"""
    result = machine.call("unshare", "--mount", "sh", "-ec", script, ACCELSHARD_SYSROOT="")
    assert_refused(result, "--device /dev/kfd")
