"""AMD and Intel, over a stand-in for the kernel's fdinfo."""

import sys

import pytest

from support import sysfs
from support.machine import ACCELSHARD

# It opens clients, and ends once the trace has a figure and a later look.
CLIENT = """
import glob, os, sys, time
for node, text in zip(sys.argv[1::2], sys.argv[2::2]):
    os.write(client := os.memfd_create(node), text.encode())
    os.dup(client)
child = os.fork()
[trace] = glob.glob(os.environ["TMPDIR"] + "/*/memory/trace")
while open(trace).read().partition("holds")[2].count("looked") < 5:
    time.sleep(0.01)
child and os.wait()
"""
AMD = "drm-driver:\tamdgpu\ndrm-client-id:\t{}\ndrm-pdev:\t0000:{:02x}:00.0\n"
INTEL = "drm-driver:\txe\ndrm-client-id:\t7\ndrm-pdev:\t0000:29:00.0\n"


@pytest.fixture
def host(machine):
    machine.drm()
    machine.env["TMPDIR"] = str(machine.cwd)
    return machine


def peak_mib(host, *clients, before="", within=(), **variables):
    command = [ACCELSHARD, "exec", "--measure", "--", sys.executable, "-c", before + CLIENT]
    # These looks read every process, so a busy host can make one late, and the peak unknown.
    for _ in range(3):
        assert host.call(*within, *command, *clients, **variables).returncode == 0
        if peak := host.runs()[-1]["peak_memory_bytes"]:
            return peak >> 20
    return None


@pytest.mark.parametrize(
    "figures",
    [
        "drm-memory-vram:\t2048 KiB\ndrm-memory-gtt:\t9000 KiB\n",
        "drm-total-gtt:\t9 MiB\ndrm-total-vram:\t2 MiB\ndrm-resident-vram:\t2 MiB\n"
        "drm-memory-vram:\t2048 KiB\n",
        "drm-resident-vram:\t2097152\n",
    ],
)
def test_amd_clients_are_each_counted_once_on_their_own_gpu(host, figures):
    sysfs.kfd(host.sysroot, {}, {})
    clients = ["renderD129", AMD.format(5, 2) + figures, "renderD129", AMD.format(6, 2) + figures]
    clients += ["renderD128", AMD.format(7, 1) + figures]
    assert peak_mib(host, *clients, ROCR_VISIBLE_DEVICES="1") == 4


def linux_6_12(number, vram, gtt=4):
    """The fdinfo of a client of GPU `number`, in MiB. A peer's buffers are not marked as shared."""
    held = {"vram": vram << 10, "gtt": gtt << 10, "cpu": 0}
    text = f"pasid:\t32770\n{AMD.format(10 + number, number)}"
    text += "".join(f"drm-memory-{name}:\t{kib} KiB\n" for name, kib in held.items())
    text += "".join(f"drm-shared-{name}:\t0 KiB\n" for name in held)
    return f"renderD{127 + number}", text


def kfd_folder(host, pasid):
    """Code for the client, by which it has 3 GiB on each of two GPUs in KFD's eyes."""
    for number in (1, 2):
        sysfs.put(host.sysroot / sysfs.TOPOLOGY / f"nodes/{number}/gpu_id", 5000 + number)
    files = {"pasid": pasid, "vram_5001": 3 << 30, "vram_5002": 3 << 30}
    return f"""import os
pid = os.environ.get("HOSTS_PID", os.getpid())
os.makedirs(folder := f"{host.sysroot}/sys/class/kfd/kfd/proc/{{pid}}", exist_ok=True)
for name, figure in {files}.items():
    with open(f"{{folder}}/{{name}}", "w") as file: print(figure, file=file)
"""


PEERS = [*linux_6_12(1, 6144), *linux_6_12(2, 6144)]
HIVE = {"hive_id": 7}


def test_linked_gpus_count_each_others_buffers_so_kfd_is_asked(host):
    sysfs.kfd(host.sysroot, HIVE, HIVE)
    assert peak_mib(host, *PEERS, before=kfd_folder(host, 32770), ACCELSHARD_GPUS="2") == 3072


@pytest.mark.parametrize(("pasid", "peak"), [(32770, 3072), (0, None)])
def test_in_a_container_kfd_knows_a_process_by_its_pasid_or_not_at_all(host, as_root, pasid, peak):
    sysfs.kfd(host.sysroot, HIVE, HIVE)
    variables = {"ACCELSHARD_GPUS": "2", "HOSTS_PID": "77777"}
    within = ["unshare", "--pid", "--fork", "--mount-proc"]
    before = kfd_folder(host, pasid)
    assert peak_mib(host, *PEERS, before=before, within=within, **variables) == peak


@pytest.mark.parametrize(
    ("link", "gpus", "peak"), [(HIVE, "2", None), (HIVE, "1", 6144), ({}, "2", 6144)]
)
def test_without_kfd_only_a_test_on_several_linked_gpus_is_unknown(host, link, gpus, peak):
    sysfs.kfd(host.sysroot, link, link)
    assert peak_mib(host, *PEERS, ACCELSHARD_GPUS=gpus) == peak


def test_the_partitions_of_one_gpu_are_linked_too(host):
    sysfs.kfd(host.sysroot, *sysfs.partitions(1, 2))
    clients = ["renderD128", AMD.format(5, 1) + "drm-total-vram:\t6 GiB\n"]
    clients += ["renderD129", AMD.format(6, 1) + "drm-total-vram:\t6 GiB\n"]
    assert peak_mib(host, *clients, ACCELSHARD_GPUS="2") is None


@pytest.mark.parametrize(
    ("gpu", "vram_total", "peak"),
    [
        ({"gfx_target_version": 110500}, None, 24581),
        ({"gfx_target_version": 90402, "device_id": 0x74A0}, None, 24581),
        ({"gfx_target_version": 130000}, 512 << 20, 24581),  # an APU that is yet to come
        ({"gfx_target_version": 90402, "device_id": 0x74A1}, 64 << 30, 5),
    ],
)
def test_gtt_is_an_apus_own_memory_and_a_discrete_gpus_is_the_hosts(host, gpu, vram_total, peak):
    sysfs.kfd(host.sysroot, gpu)
    if vram_total:
        sysfs.put(host.sysroot / "sys/class/drm/renderD128/device/mem_info_vram_total", vram_total)
    assert peak_mib(host, *linux_6_12(1, vram=5, gtt=24576)) == peak


def test_an_amd_partition_is_known_by_its_render_node(host):
    sysfs.kfd(host.sysroot, *({"location_id": 0x100 + n, "unique_id": 77} for n in range(2)))
    clients = ["renderD128", AMD.format(5, 1) + "drm-total-vram:\t9 MiB\n"]
    clients += ["renderD129", AMD.format(6, 1) + "drm-total-vram:\t3 MiB\n"]
    assert peak_mib(host, *clients, ROCR_VISIBLE_DEVICES="1") == 3


@pytest.mark.parametrize("region", ["vram", "local"])
def test_each_intel_tile_has_its_own_figure(host, region):
    sysfs.intel_card(host.sysroot, 0, "0000:29:00.0", tiles=2)
    figures = (
        f"drm-total-system:\t1 GiB\ndrm-total-{region}0:\t9 MiB\ndrm-total-{region}1:\t5 MiB\n"
    )
    assert peak_mib(host, "renderD200", INTEL + figures, ZE_AFFINITY_MASK="1") == 5


def test_doctor_tries_the_kernel(host):
    sysfs.kfd(host.sysroot, {}, {})
    sysfs.put(host.sysroot / "dev/dri/renderD128", AMD.format(1, 1) + "drm-memory-vram:\t0 KiB")
    output = host.ok("doctor")
    assert "peaks are measured on amd:0\n" in output
    assert "peaks are unknown on amd:1: the kernel's fdinfo does not say" in output
