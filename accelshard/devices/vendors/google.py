"""Google TPUs, from the PCI bus alone: the metadata server is never asked."""

import os

from accelshard.base.errors import Error
from accelshard.devices import BLOCK_SHAPES, GIB, NO_INDEX, Device, sysfs

MASK_VARIABLES = ("TPU_VISIBLE_CHIPS", "TPU_VISIBLE_DEVICES", "TPU_VISIBLE_DEVICE_PATHS")
EMPTY_MASK = {"TPU_VISIBLE_CHIPS": ""}
LIBRARY = ""
MODELS = {"v5e": ("TPU v5e", "v5e", 16384), "v6e": ("TPU v6e", "v6e", 32768)}

_PCI_VENDOR = 0x1AE0  # Google's network cards and disks have it too
_CHIPS = {  # PCI device: generation, GiB (0: not published)
    0x0027: ("v3", 32),
    0x0056: ("", 0),
    0x005E: ("v4", 32),
    0x0062: ("v5p", 95),
    0x0063: ("v5e", 16),
    0x006F: ("v6e", 32),
    0x0076: ("7x", 192),
    0x007C: ("8t", 0),
    0x0083: ("8i", 0),
}
_V2_SUBSYSTEM = 0x004E


def simulate(device: Device, serial: str) -> Device:
    return device.replace(id=f"tpu-{serial}", position=device.index, one_process=True)


def discover(sysroot: str) -> list[Device]:
    chips: dict[str, Device] = {}
    for path in sysfs.pci_functions(sysroot, _PCI_VENDOR):
        model = _CHIPS.get(sysfs.read_number(f"{path}/device"))
        address = os.path.basename(path).rpartition(".")[0]  # a chip may have two functions
        if model is None or address in chips:
            continue
        generation, gibibytes = model
        if generation == "v3" and sysfs.read_number(f"{path}/subsystem_device") == _V2_SUBSYSTEM:
            generation, gibibytes = "v2", 16
        chip = Device(
            id=f"tpu-{address}",
            vendor="google",
            alias=_device_node(path),
            name=f"TPU {generation}".strip(),
            arch=generation,
            memory_bytes=gibibytes * GIB,
            position=len(chips),  # a container's indices skip the chips that it lacks
            one_process=True,
        )
        if chip.alias and not os.path.exists(sysroot + chip.alias):
            chips[address] = chip.replace(reason=f"{chip.alias} is not available to this process")
        else:
            chips[address] = chip.replace(index=sum(c.index != NO_INDEX for c in chips.values()))
    return list(chips.values())


def _device_node(path: str) -> str:
    if nodes := sysfs.names(f"{path}/accel"):
        return f"/dev/{nodes[0]}"
    if sysfs.link_name(f"{path}/driver") == "vfio-pci":
        return f"/dev/vfio/{sysfs.link_name(f'{path}/iommu_group')}"
    return ""


def read_mask(devices: list[Device], environ: dict[str, str]) -> list[Device]:
    named = {str(device.index): device for device in devices if device.index != NO_INDEX}
    mask = environ.get("TPU_VISIBLE_CHIPS", environ.get("TPU_VISIBLE_DEVICES"))
    if paths := environ.get("TPU_VISIBLE_DEVICE_PATHS"):
        mask, named = paths, {device.alias: device for device in devices if device.alias}
    if mask is None:
        return devices
    entries = {entry.strip() for entry in mask.split(",")}
    return [device for name, device in named.items() if name in entries]


def write_mask(
    chosen: list[Device], devices: list[Device], environ: dict[str, str], ids: str
) -> dict[str, str]:
    if ids == "uuid":
        raise Error("--ids uuid: TPUs have no UUIDs", "use --ids auto")
    indices = ",".join(str(device.index) for device in chosen)
    variables = {
        "TPU_VISIBLE_CHIPS": indices,
        "TPU_CHIPS_PER_PROCESS_BOUNDS": BLOCK_SHAPES[len(chosen)],
        "TPU_PROCESS_BOUNDS": "1,1,1",
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "true",  # the lease replaces libtpu's host-wide lock
    }
    # Left as inherited, these two would override the chips.
    if "TPU_VISIBLE_DEVICES" in environ:
        variables["TPU_VISIBLE_DEVICES"] = indices
    if environ.get("TPU_VISIBLE_DEVICE_PATHS"):
        variables["TPU_VISIBLE_DEVICE_PATHS"] = ",".join(device.alias for device in chosen)
    return variables
