"""AMD and Intel, over a stand-in for the kernel's fdinfo."""

import sys

import pytest

from support import sysfs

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


def peak_mib(host, *clients, **variables):
    # These looks read every process, so a busy host can make one late, and the peak unknown.
    for _ in range(3):
        host.ok("exec", "--measure", "--", sys.executable, "-c", CLIENT, *clients, **variables)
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
