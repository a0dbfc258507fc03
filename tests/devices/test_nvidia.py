"""NVIDIA hosts, through the real nvidia-ml-py."""

import os
import socket
import sys
from types import SimpleNamespace

import pytest

from accelshard.base.errors import Error
from accelshard.devices.vendors import nvidia

from support import sysfs
from support.machine import assert_refused
from support.stand_ins import L4, LOST, NO_PERMISSION, NOT_SUPPORTED, RESET_REQUIRED, UNKNOWN


@pytest.mark.oldest
def test_a_gpu_is_described(machine):
    [uuid] = machine.nvidia({})
    assert machine.devices() == [
        {
            "id": uuid,
            "vendor": "nvidia",
            "index": 0,
            "name": "NVIDIA H100",
            "arch": "sm90",
            "memory_bytes": 81559 << 20,
            "slots": 32,
            "usable": True,
            "reason": None,
            "simulated": False,
        }
    ]
    assert "nvidia:0  NVIDIA H100  sm90  79.6 GiB  32" in machine.ok("devices")


@pytest.mark.oldest
@pytest.mark.parametrize("query", ["uuid", "name", "pci", "capability", "mode", "rows", "fields"])
def test_any_query_may_be_unsupported(machine, query):
    machine.nvidia(*[{f"no_{query}": NOT_SUPPORTED}] * 2)
    assert machine.mask("--gpus", "2") == "0,1"


def test_a_unified_memory_part_has_the_hosts_memory(machine):
    machine.nvidia({"no_memory": NOT_SUPPORTED})
    host_memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert machine.devices()[0]["memory_bytes"] == host_memory


@pytest.mark.parametrize(
    "gpu",
    [
        {"no_memory": UNKNOWN},
        {"no_memory": NO_PERMISSION},
        {"no_memory": NOT_SUPPORTED, "mig": 1},
        {"mib": 0},
    ],
)
def test_any_other_failed_memory_query_means_an_unknown_size(machine, gpu):
    machine.nvidia(gpu)
    assert [(d["memory_bytes"], d["slots"], d["usable"]) for d in machine.devices()] == [
        (0, 1, True)
    ]
    assert_refused(machine.run("--memory", "1GiB", "/bin/echo"), "memory unknown")


@pytest.mark.oldest
def test_a_driver_without_the_second_memory_query_is_asked_the_first(machine):
    machine.nvidia({"no_memory_v2": NOT_SUPPORTED})
    assert machine.devices()[0]["memory_bytes"] == 81559 << 20


def test_a_jetsons_uuid_gets_its_prefix_in_masks(machine):
    bare = "36baf986-26a8-5222-9d8b-823f8d7b1f4e"
    machine.nvidia({"uuid": bare, "no_memory": NOT_SUPPORTED, "no_pci": NOT_SUPPORTED})
    assert machine.mask("--ids", "uuid") == f"GPU-{bare}"
    assert machine.usable(CUDA_VISIBLE_DEVICES="GPU-36baf986") == [0]
    assert machine.devices()[0]["id"] == bare  # by which earlier releases lease it


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (["dev/nvgpu/igpu0/ctrl"], ["/dev/nvgpu", "JetPack"]),
        (["dev/nvhost-ctrl-gpu", "dev/nvidia0"], ["/dev/nvhost-ctrl-gpu", "JetPack"]),
        (["dev/dxg", "usr/lib/wsl/lib/libcuda.so.1"], ["/dev/dxg", "LD_LIBRARY_PATH"]),
    ],
)
def test_a_gpu_that_works_without_nvml_is_never_used_unleased(machine, files, words):
    for file in files:
        sysfs.put(machine.sysroot / file)
    for mask in ({}, {"CUDA_VISIBLE_DEVICES": "0"}, {"CUDA_VISIBLE_DEVICES": "GPU-36ba"}):
        assert_refused(machine.run("/bin/echo", **mask), "libnvidia-ml.so.1", *words)
    assert_refused(machine.run("tags"), *words)
    doctor = machine.run("doctor")
    assert (doctor.returncode, words[0] in doctor.stdout) == (1, True)
    assert machine.mask("--gpus", "0") == ""
    assert machine.hold("--exclusive", TF_GPU_COUNT="1").mask == "0"
    assert machine.is_full(TF_GPU_COUNT="1")


def test_wsl2_without_cuda_runs_on_the_cpu_and_hides_its_gpu(machine):
    sysfs.put(machine.sysroot / "dev/dxg")
    for output in (machine.run("/bin/true").stderr, machine.ok("doctor"), machine.ok("devices")):
        assert "/dev/dxg" in output
    environment = machine.environment()
    assert (environment["HIP_VISIBLE_DEVICES"], environment["ZE_AFFINITY_MASK"]) == ("", "9999")
    machine.runtime("cuda")  # as in a container that was given the GPU, but not NVML
    assert_refused(machine.run("/bin/echo"), "/dev/dxg")
    machine.nvidia()
    assert "NVML lists no GPU" in machine.devices()[0]["reason"]
    machine.nvidia({})
    assert (machine.usable(), machine.mask()) == ([0], "0")


def test_an_mps_daemon_on_its_default_pipe_means_uuids(machine, monkeypatch):
    uuids = machine.nvidia({}, {})
    sysfs.put(machine.sysroot / "tmp/nvidia-mps/log")
    assert machine.mask() == "0"
    monkeypatch.chdir(machine.sysroot / "tmp/nvidia-mps")  # a socket's path must be short
    with socket.socket(socket.AF_UNIX) as daemon:
        daemon.bind("control")
        assert machine.mask() == uuids[0]


def test_gpus_that_differ_only_in_pci_domain_are_counted_in_that_order(machine):
    uuids = machine.nvidia(*({"bus": 1, "domain": domain} for domain in (9, 8, 0x18)))
    assert [device["id"] for device in machine.devices()] == [uuids[1], uuids[0], uuids[2]]


@pytest.mark.parametrize(
    ("inherited", "shown"),
    [
        ("2,1", "2,1"),
        ("0,2,-1,1", "0,2"),
        ("1,7,2", "1"),
        ("0, 1", "0,1"),
        ("1gpu2,2x", "1,2"),
        ("GPU-3a,GPU-1a5e", "3,1"),
        ("GPU-2,GPU-,GPU-1", "2"),
        ("GPU-2,1", "2"),
        ("1,GPU-2", "1"),
        ("-0,+1", "0,1"),
        ("GPU-3-A", "3"),
        ("GPU-2, GPU-1", "2"),
    ],
)
def test_an_inherited_mask_is_read_as_cuda_reads_it(machine, inherited, shown):
    machine.nvidia({}, {}, {}, {})
    assert machine.mask("--gpus", "all", CUDA_VISIBLE_DEVICES=inherited) == shown


def test_what_follows_a_whole_uuid_is_ignored(machine):
    uuids = machine.nvidia({}, {})
    assert machine.mask(CUDA_VISIBLE_DEVICES=f"{uuids[1]}\r") == "1"


@pytest.mark.parametrize(
    "inherited", ["", "-1", "NoDevFiles", "0,0", "GPU-0,GPU-0", "GPU-f", "GPU-", " GPU-0"]
)
def test_a_mask_that_shows_nothing_means_the_cpu_unless_a_gpu_was_asked_for(machine, inherited):
    machine.nvidia({}, {})
    machine.env["CUDA_VISIBLE_DEVICES"] = inherited
    assert "running on the CPU" in machine.run("/bin/true").stderr
    assert machine.mask() == inherited
    assert_refused(machine.run("--gpus", "1", "/bin/echo"), "outside CUDA_VISIBLE_DEVICES")


def test_indices_come_with_their_order_and_uuids_are_used_where_that_is_unsure(machine):
    uuids = machine.nvidia({}, {})
    assert machine.environment()["CUDA_DEVICE_ORDER"] == "PCI_BUS_ID"
    assert machine.mask("--ids", "uuid") == uuids[0]
    assert machine.mask(CUDA_DEVICE_ORDER="FASTEST_FIRST") == uuids[0]
    assert machine.mask(CUDA_MPS_PIPE_DIRECTORY="/run/mps") == uuids[0]


def test_inherited_indices_on_mixed_models_need_their_order_stated(machine):
    machine.nvidia(L4, {})
    assert_refused(machine.run("/bin/echo", CUDA_VISIBLE_DEVICES="0"), "CUDA_DEVICE_ORDER")
    assert machine.mask(CUDA_VISIBLE_DEVICES="1", CUDA_DEVICE_ORDER="PCI_BUS_ID") == "1"


@pytest.mark.oldest
def test_mig_instances_are_leased_singly_and_their_parent_never(machine):
    [parent] = machine.nvidia({"mig": 0b101})
    ids = [device["id"] for device in machine.devices()]
    assert [name[:4] for name in ids] == ["MIG-", "MIG-"]
    assert [machine.hold("--exclusive").mask for _ in ids] == ids
    assert machine.is_full(CUDA_VISIBLE_DEVICES=parent)
    assert_refused(machine.run("--gpus", "2", "/bin/echo"), "only one")
    assert_refused(machine.run("--ids", "index", "/bin/echo"), "MIG")


def test_a_mask_can_name_one_mig_instance(machine):
    machine.nvidia({"mig": 0b11}, {})
    second = machine.devices()[1]["id"]
    assert machine.mask(CUDA_VISIBLE_DEVICES=second) == second


def test_compute_instances_divide_their_gpu_instances_memory(machine):
    machine.nvidia({"mig": 0b11, "one_gpu_instance": 1})
    assert [device["memory_bytes"] for device in machine.devices()] == [5 << 30] * 2


def test_exclusive_process_mode_admits_one_test(machine):
    machine.nvidia({"mode": 3})
    machine.hold("--slots-per-device", "8")
    assert machine.is_full("--memory", "1GiB")


@pytest.mark.oldest
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"mode": 2}, "Prohibited"),
        ({"no_handle": LOST}, "GPU is lost"),
        ({"failing": LOST}, "GPU is lost"),
        ({"no_memory": RESET_REQUIRED}, "requires restart"),
        ({"recovery": 1}, "needs a reset"),
        ({"remap_failed": 1}, "row remapping"),
        ({"mig": 0}, "no instances"),
        ({"no_handle": NO_PERMISSION}, "Insufficient Permissions"),
    ],
)
def test_a_bad_gpu_is_left_out_and_the_others_keep_their_identity(machine, fault, reason):
    uuids = machine.nvidia(fault, {})
    bad, good = machine.devices()
    assert (bad["usable"], good["usable"], good["id"]) == (False, True, uuids[1])
    assert reason in bad["reason"]
    assert machine.mask() == uuids[1]


def test_asking_for_less_is_advised_only_while_a_gpu_is_usable(machine):
    uuids = machine.nvidia({"mode": 2}, {})
    assert_refused(machine.run("exec", "--gpus", "2", "--", "true"), "Prohibited", "ask for less")
    alone = machine.run("/bin/echo", CUDA_VISIBLE_DEVICES=uuids[0])
    assert_refused(alone, f"for nvidia:0, as root, run `nvidia-smi -i {uuids[0]} -c DEFAULT`")


def test_corrected_errors_are_no_fault(machine):
    machine.nvidia({"corrected": 12})
    assert machine.usable() == [0]


def test_indices_skip_a_forbidden_gpu_as_under_slurm(machine):
    uuids = machine.nvidia({"no_handle": NO_PERMISSION}, {})
    assert machine.mask(CUDA_VISIBLE_DEVICES="0") == uuids[1]


def test_a_lost_gpu_named_by_uuid_neither_hides_the_rest_nor_means_the_cpu(machine):
    uuids = machine.nvidia({"no_handle": LOST}, {})
    assert machine.mask(CUDA_VISIBLE_DEVICES=",".join(uuids)) == uuids[1]
    assert_refused(machine.run("/bin/echo", CUDA_VISIBLE_DEVICES=uuids[0]), "GPU is lost")


@pytest.mark.oldest
def test_linked_gpus_are_preferred_but_not_waited_for(machine):
    machine.nvidia(*({"nvlink": link} for link in (1, 2, 1, 2)))
    assert machine.mask("--gpus", "2") == "0,2"
    machine.hold("--exclusive", CUDA_VISIBLE_DEVICES="0")
    assert machine.mask("--gpus", "2") == "1,3"
    machine.hold("--exclusive", CUDA_VISIBLE_DEVICES="3")
    assert machine.mask("--gpus", "2", "--wait", "0") == "1,2"


def test_a_gpu_filled_from_outside_is_used_last(machine):
    machine.nvidia({"used": 70000}, {})
    assert [machine.hold("--slots-per-device", "2").mask for _ in range(3)] == ["1", "1", "0"]


def test_memory_used_by_the_pools_own_test_does_not_count_as_outside(machine):
    machine.nvidia({}, {})
    holder = machine.hold("--exclusive")
    machine.nvidia({"used": 70000}, {})
    machine.devices()
    holder.release()
    assert machine.mask() == "0"


def test_an_old_pynvml_that_hides_the_vendors_package_is_named(machine, monkeypatch):
    """PyPI's pynvml 11.4.1 is a package, which Python prefers to nvidia-ml-py's module."""
    old = SimpleNamespace(__file__="/site/pynvml/__init__.py", nvmlInit=lambda: None)
    old.nvmlDeviceGetCount = lambda: 1
    monkeypatch.setitem(sys.modules, "pynvml", old)
    with pytest.raises(Error, match=r"/site/pynvml/.*pip uninstall pynvml"):
        nvidia.discover(str(machine.sysroot))
