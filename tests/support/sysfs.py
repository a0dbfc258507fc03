"""Generated /sys and /dev trees."""

import tarfile

import pytest

from support.machine import ROOT

TOPOLOGY = "sys/class/kfd/kfd/topology"


def put(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{text}\n")


def link(path, target):
    target.mkdir(parents=True, exist_ok=True)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)


def kfd(root, *gpus):
    """A CPU node and then these GPU nodes. Gives each GPU's properties."""
    put(root / TOPOLOGY / "nodes/0/properties", "cpu_cores_count 64\nsimd_count 0")
    for number, gpu in enumerate(gpus, 1):
        defaults = {
            "simd_count": 416,
            "gfx_target_version": 90010,
            "location_id": number << 8,
            "drm_render_minor": 127 + number,
            "unique_id": 0xA000000000000000 + (number << 56),
        }
        node = root / TOPOLOGY / f"nodes/{number}"
        put(node / "properties", "\n".join(f"{k} {v}" for k, v in (defaults | gpu).items()))
        put(node / "mem_banks/0/properties", f"heap_type 1\nsize_in_bytes {64 << 30}")
    return _open_render_nodes(root)


def captured_kfd(root, name):
    archive = ROOT.parent / f"shared/data/kfd/{name}.tar.gz"
    if not archive.exists():
        pytest.skip(f"the capture {name} is not beside this checkout")
    with tarfile.open(archive) as capture:
        for member in filter(tarfile.TarInfo.isfile, capture):
            if "caches" not in member.name and "_links" not in member.name:
                put(root / TOPOLOGY / member.name, capture.extractfile(member).read().decode())
    return _open_render_nodes(root)


def _open_render_nodes(root):
    nodes = sorted((root / TOPOLOGY / "nodes").iterdir(), key=lambda node: int(node.name))
    rows = [(node / "properties").read_text().split() for node in nodes]
    gpus = [dict(zip(row[::2], map(int, row[1::2]), strict=True)) for row in rows]
    gpus = [gpu for gpu in gpus if gpu["simd_count"]]
    for name in ["kfd", *(f"dri/renderD{gpu['drm_render_minor']}" for gpu in gpus)]:
        put(root / "dev" / name)
    return gpus


def seen_by_hip(gpus, environment):
    """The runtime's rules, apart from accelshard's own reading: ROCr filters, and then HIP."""
    if "ROCR_VISIBLE_DEVICES" in environment:
        names = {str(index): gpu for index, gpu in enumerate(gpus)}
        names |= {f"GPU-{gpu['unique_id']:016x}": gpu for gpu in gpus}
        gpus = [names[entry] for entry in environment["ROCR_VISIBLE_DEVICES"].split(",")]
    hip = environment.get("HIP_VISIBLE_DEVICES", environment.get("CUDA_VISIBLE_DEVICES"))
    return [gpus[int(entry)] for entry in hip.split(",")]


def pci(root, address, vendor, device, **files):
    path = root / "sys/bus/pci/devices" / address
    for name, value in ({"vendor": hex(vendor), "device": hex(device)} | files).items():
        put(path / name, value)
    return path


def intel_card(root, number, address, device=0x0BDA, tiles=1, driver="xe", answer=None):
    """Neither mainline driver has a file with the memory's size: drm.c gives the `answer`."""
    path = pci(root, address, 0x8086, device)
    link(path / "driver", root / f"sys/bus/pci/drivers/{driver}")
    link(root / f"sys/class/drm/card{number}/device", path)
    (path / f"drm/renderD{200 + number}").mkdir(parents=True)
    answer = answer or " ".join([str(48 << 30)] * tiles)
    put(root / f"dev/dri/renderD{200 + number}", f"{driver} {answer}")
    card = root / f"sys/class/drm/card{number}"
    for n in range(tiles):
        (path / f"tile{n}/gt{n}" if driver == "xe" else card / f"gt/gt{n}").mkdir(parents=True)
    return card


def tpus(root, count, device=0x006F, functions=1):
    pci(root, "0000:00:03.0", 0x1AE0, 0x0042)  # Google's network card
    for chip in range(count):
        for function in range(functions):
            path = pci(root, f"0000:00:{4 + chip:02x}.{function}", 0x1AE0, device)
            link(path / "driver", root / "sys/bus/pci/drivers/vfio-pci")
            link(path / "iommu_group", root / f"sys/kernel/iommu_groups/{chip}")
        put(root / f"dev/vfio/{chip}")


def partitions(gpus, each, **properties):
    """For `kfd`. A partition has its GPU's id, and its own number as the PCI function."""
    return [
        {"unique_id": gpu, "location_id": (gpu << 8) + number} | properties
        for gpu in range(1, gpus + 1)
        for number in range(each)
    ]
