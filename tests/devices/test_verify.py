"""`accelshard doctor --verify`, over stand-in runtimes."""

import re

import pytest

from support import sysfs
from support.machine import PATIENCE, eventually
from support.stand_ins import L4, LOST, NOT_SUPPORTED

OLD_HIP = 60140093


def verify(machine, **variables):
    """The exit status, and what was said of verifying."""
    result = machine.run("doctor", "--verify", **variables)
    assert result.stderr == ""
    return result.returncode, result.stdout[result.stdout.index("verify: ") :]


def assert_verified(machine, leases, **variables):
    status, text = verify(machine, **variables)
    assert status == 0, text
    assert re.search(f"ok +verify: {leases} of {leases} leases? verified\n$", text), text
    return text


def nvidia(machine, *gpus, **runtime):
    uuids = machine.nvidia(*gpus)
    lines = [{"uuid": uuid, "bus": 1 + n} | gpus[n] for n, uuid in enumerate(uuids)]
    machine.runtime("cuda", *lines, **runtime)
    return uuids


def hip(machine, gpus, **runtime):
    lines = [
        {"uuid": f"GPU-{g['unique_id']:016x}", "location": g["location_id"]}
        | {"domain": g.get("domain", 0)}
        for g in gpus
    ]
    machine.runtime("hip", *lines, **runtime)


def amd(machine, *gpus, **runtime):
    hip(machine, sysfs.kfd(machine.sysroot, *gpus), **runtime)


def intel(machine, *cards, **runtime):
    """Each card is its number of tiles."""
    lines = []
    for number, tiles in enumerate(cards):
        sysfs.intel_card(machine.sysroot, number, f"0000:2{number}:00.0", tiles=tiles)
        numbers = [{"tile": tile} for tile in range(tiles)] if tiles > 1 else [{}]
        lines += [{"bus": 0x20 + number} | tile for tile in numbers]
    machine.runtime("ze", *lines, **runtime)


HOSTS = {
    "nvidia": lambda machine, **runtime: nvidia(machine, {}, {}, {}, **runtime),
    "amd": lambda machine, **runtime: amd(machine, {}, {}, {}, **runtime),
    "partitions": lambda machine, **runtime: amd(machine, *sysfs.partitions(1, 3), **runtime),
    "intel": lambda machine, **runtime: intel(machine, 1, 1, 1, **runtime),
    "tiles": lambda machine, **runtime: intel(machine, 3, **runtime),
}
on_every_host = pytest.mark.parametrize("install", HOSTS.values(), ids=HOSTS)


@on_every_host
def test_each_device_and_a_pair_are_verified_and_nothing_is_left_behind(machine, install):
    install(machine)
    assert_verified(machine, 4)
    assert (machine.status()["leases"], machine.runs()) == ([], [])


@on_every_host
def test_a_runtime_that_orders_devices_differently_is_caught(machine, install):
    install(machine, backwards=1)
    status, text = verify(machine)
    assert status == 1
    assert re.search(r"mismatch: the lease is on \w+:0 .*, but .* sees \w+:2 ", text)
    assert "1 of 4 leases verified, 3 failed" in text  # the middle one keeps its place


@on_every_host
def test_a_runtime_that_shows_more_than_the_lease_is_caught(machine, install):
    install(machine, ignores_mask=1)
    status, text = verify(machine)
    assert (status, text.count("mismatch")) == (1, 4)


@on_every_host
def test_a_runtime_that_cannot_start_fails(machine, install):
    install(machine, init=803)
    status, text = verify(machine)
    assert (status, text.count("Init gave error 803")) == (1, 4)


@pytest.mark.parametrize("vendor", ["nvidia", "amd"])
def test_the_fix_for_another_order_works(machine, vendor):
    HOSTS[vendor](machine, backwards=1)
    assert "fix: try ACCELSHARD_IDS=uuid" in verify(machine)[1]
    assert_verified(machine, 4, ACCELSHARD_IDS="uuid")


def test_a_runtime_that_sees_no_device_or_a_strange_one_is_a_mismatch(machine):
    machine.nvidia({}, {})
    machine.runtime("cuda", {"uuid": "GPU-ffffffff-0000-0000-0000-000000000000"})
    status, text = verify(machine)
    assert status == 1
    assert "sees an unknown device (ffffffff-0000-" in text
    assert "sees no device" in text


def test_the_output_has_what_a_bug_report_needs_and_no_other_variable(machine):
    uuids = nvidia(machine, {}, {})
    sysfs.put(machine.sysroot / "sys/module/nvidia/version", "580.1.2")
    text = assert_verified(machine, 3, CUDA_LICENSE_KEY="secret")
    assert re.match(r"verify: accelshard \S+, Python \S+, Linux .*, nvidia 580.1.2\n", text)
    masks = "CUDA_DEVICE_ORDER='PCI_BUS_ID' CUDA_VISIBLE_DEVICES='1'"
    assert f"CUDA 12.8 sees just nvidia:1 ({uuids[1]}), under {masks}\n" in text
    assert "secret" not in text


@pytest.mark.parametrize(
    ("gpus", "variables", "leases"),
    [
        ([L4, {"speed": 9}], {}, 3),
        ([L4, {"speed": 9}], {"CUDA_DEVICE_ORDER": "FASTEST_FIRST"}, 3),
        ([{}, {}, {}], {"CUDA_VISIBLE_DEVICES": "2,1"}, 3),
        ([{"failing": LOST}, {}], {}, 1),
        ([{"no_uuid": NOT_SUPPORTED}] * 10, {}, 11),
        ([{"mode": 3}], {"ACCELSHARD_GPUS": "0", "ACCELSHARD_MEMORY": "900GiB"}, 1),
    ],
)
def test_nvidia_hosts_of_every_kind(machine, gpus, variables, leases):
    nvidia(machine, *gpus)
    assert_verified(machine, leases, **variables)


def test_mig_instances_are_told_apart_and_never_paired(machine):
    machine.nvidia({"mig": 0b11})
    machine.runtime("cuda", *({"uuid": device["id"]} for device in machine.devices()))
    assert_verified(machine, 2)


def test_a_jetson_is_verified_by_its_uuid(machine):
    bare = "36baf986-26a8-5222-9d8b-823f8d7b1f4e"
    machine.nvidia({"uuid": bare, "no_memory": NOT_SUPPORTED, "no_pci": NOT_SUPPORTED})
    machine.runtime("cuda", {"uuid": f"GPU-{bare}"})
    assert_verified(machine, 1, ACCELSHARD_IDS="uuid")


@pytest.mark.parametrize(("capture", "leases"), [("8xmi210", 9), ("8xmi308-32-partitions", 33)])
def test_real_amd_topologies(machine, capture, leases):
    hip(machine, sysfs.captured_kfd(machine.sysroot, capture))
    assert_verified(machine, leases)


@pytest.mark.parametrize("ids", ["auto", "index", "uuid"])
def test_amd_inside_inherited_masks(machine, ids):
    amd(machine, {}, {}, {}, {})
    masks = {"ROCR_VISIBLE_DEVICES": "3,1,2", "HIP_VISIBLE_DEVICES": "2,0"}
    assert_verified(machine, 3, ACCELSHARD_IDS=ids, **masks)


@pytest.mark.parametrize("hierarchy", ["FLAT", "COMBINED", "COMPOSITE"])
def test_intel_tiles_under_each_hierarchy(machine, hierarchy):
    intel(machine, 2, 1, 2)
    assert_verified(machine, 6, ZE_FLAT_DEVICE_HIERARCHY=hierarchy)


def test_each_vendor_of_a_host_is_verified(machine):
    nvidia(machine, {}, {})
    amd(machine, {})
    assert_verified(machine, 4)


def test_a_mask_that_one_vendor_refuses_fails_only_its_leases(machine):
    nvidia(machine, {}, {})
    intel(machine, 1)
    status, text = verify(machine, ACCELSHARD_IDS="uuid")
    assert (status, "no lease on intel:0: --ids uuid" in text) == (1, True)
    assert "3 of 4 leases verified, 1 failed" in text


def test_a_hip_that_cannot_tell_partitions_apart_still_shows_the_wrong_gpu(machine):
    amd(machine, *sysfs.partitions(2, 2), version=OLD_HIP, backwards=1)
    status, text = verify(machine)
    assert (status, text.count("mismatch")) == (1, 5)


def test_a_library_that_does_not_load_is_named(machine):
    sysfs.kfd(machine.sysroot, {})
    sysfs.put(machine.driver / "libamdhip64.so.6")
    text = verify(machine, LD_LIBRARY_PATH=str(machine.driver))[1]
    assert f"no HIP to ask ({machine.driver}/libamdhip64.so.6: " in text


def test_busy_devices_are_not_waited_for_and_a_free_slot_is_enough(machine):
    nvidia(machine, {}, {})
    machine.hold("--exclusive")
    machine.hold()
    status, text = verify(machine)
    assert status == 0
    assert "nvidia:0 not checked: busy" in text
    assert "a pair of nvidia devices not checked: busy" in text
    assert "1 of 3 leases verified, 2 not checked" in text


def test_the_runtime_is_asked_inside_a_real_lease(machine):
    [uuid] = nvidia(machine, {}, gated=1)
    doctor = machine.start("doctor", "--verify")
    eventually((machine.driver / "starts").exists)
    [lease] = machine.status()["leases"]
    assert (lease["label"], lease["devices"]) == ("accelshard doctor --verify", [uuid])
    (machine.driver / "gate").touch()
    assert doctor.wait(PATIENCE) == 0


def test_inside_a_lease_only_its_devices_are_verified(machine):
    nvidia(machine, {}, {})
    holder = machine.hold("--exclusive", CUDA_VISIBLE_DEVICES="1")
    assert "sees just nvidia:1" in assert_verified(machine, 1, **holder.variables())


def test_a_broken_driver_fails_even_where_tests_could_do_without_it(machine):
    machine.nvidia(init=18)
    status, text = verify(machine, ACCELSHARD_GPUS="0")
    assert (status, "not checked: the NVIDIA driver is broken" in text) == (1, True)


def test_a_crash_fails_in_the_runtimes_own_words(machine):
    nvidia(machine, {}, crash=1)
    status, text = verify(machine)
    assert (status, "the runtime's last words" in text) == (1, True)


def test_a_runtime_that_hangs_fails_and_is_not_asked_again(machine):
    nvidia(machine, {}, {}, gated=1)
    status, text = verify(machine)
    assert (status, "no answer in 20 s" in text) == (1, True)
    assert "0 of 3 leases verified, 1 failed, 2 not checked" in text
    assert (machine.driver / "starts").read_text() == "."


@pytest.mark.parametrize(
    ("install", "variables", "why"),
    [
        (lambda machine: None, {}, "no usable device"),
        (lambda machine: machine.nvidia({}, {}), {}, "no CUDA to ask (libcuda.so.1"),
        (lambda machine: sysfs.kfd(machine.sysroot, {}), {}, "no HIP to ask"),
        (lambda machine: sysfs.intel_card(machine.sysroot, 0, "0000:29:00.0"), {}, "no Level Zero"),
        (lambda machine: sysfs.tpus(machine.sysroot, 4), {}, "only through a framework"),
        (HOSTS["nvidia"], {"ACCELSHARD_SIMULATE": "2xh100"}, "simulated"),
        (lambda machine: None, {"TF_GPU_COUNT": "2"}, "scripts' variables"),
        (lambda machine: HOSTS["partitions"](machine, version=OLD_HIP), {}, "before 6.2"),
        (lambda machine: amd(machine, sysfs.partitions(1, 4)[2], version=OLD_HIP), {}, "6.2"),
        (lambda machine: nvidia(machine, {"no_uuid": 3, "no_pci": 3}), {}, "neither a UUID"),
    ],
)
def test_what_cannot_be_asked_is_not_checked_and_never_called_verified(
    machine, install, variables, why
):
    install(machine)
    status, text = verify(machine, **variables)
    assert status == 0
    assert re.search(f"not checked: .*{re.escape(why)}", text)
    assert not re.search("^ok", text, re.MULTILINE)


def test_plain_doctor_starts_no_runtime(machine):
    nvidia(machine, {}, crash=1)
    assert "verify" not in machine.ok("doctor").replace(str(machine.folder), "")
    assert not (machine.driver / "starts").exists()
