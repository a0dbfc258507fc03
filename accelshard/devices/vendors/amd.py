"""AMD GPUs and partitions: KFD's sysfs gives ROCr's order, and amdsmi adds names and health."""

from __future__ import annotations

import errno
import os

from accelshard.base.errors import Error
from accelshard.devices import NO_INDEX, Device, DrmPlace, sysfs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

MASK_VARIABLES = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
EMPTY_MASK = {"ROCR_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
LIBRARY = ""
MODELS = {
    "mi100": ("AMD Instinct MI100", "gfx908", 32752),
    "mi210": ("AMD Instinct MI210", "gfx90a", 65520),
    "mi250": ("AMD Instinct MI250", "gfx90a", 65520),
    "mi300x": ("AMD Instinct MI300X", "gfx942", 196592),
    "mi355x": ("AMD Instinct MI355X", "gfx950", 294896),
}

_NODES = "/sys/class/kfd/kfd/topology/nodes"
_PCI_VENDOR = 0x1002
_PCI_ACCELERATOR_CLASS = 0x12
_DEVICE_HEAPS = (1, 2)
# KFD describes a recent APU just as it does a discrete GPU.
_APU_TARGETS = (90002, 90009, 90012, 100103, 100303, 100305, 100306, 100307, 110003)
_APU_FAMILY = 1105
_MI300A = 0x74A0  # its PCI id. It is an APU, of the same architecture as the discrete MI300X


def simulate(device: Device, serial: str) -> Device:
    return device.replace(id=f"GPU-{serial}", alias=f"GPU-{serial}")


def parse_properties(text: str) -> dict[str, int]:
    rows = [row for row in map(str.split, text.splitlines()) if len(row) == 2]
    return {name: int(digits) for name, digits in rows if digits.isdecimal() and len(digits) <= 20}


def _properties(directory: str) -> dict[str, int]:
    return parse_properties(sysfs.read(f"{directory}/properties"))


def _topology(sysroot: str) -> list[tuple[Device, dict[str, int]]]:
    """Each GPU or partition, with its node's properties."""
    found: list[tuple[Device, dict[str, int]]] = []
    for path in sysfs.numbered(sysroot + _NODES):
        # A node that the device cgroup denies cannot be read, and ROCr skips it too.
        if (node := _properties(path)).get("simd_count"):
            node["gpu_id"] = sysfs.read_number(f"{path}/gpu_id")
            device = _describe(path, node, sysroot)
            if any(device.id == other.id for other, _ in found):
                device = device.replace(id=f"{device.id}@{_address(node)}")
            found.append((device, node))
    return found


def drm_places(sysroot: str) -> dict[str, DrmPlace]:
    places = {}
    topology = _topology(sysroot)
    cards = [_gpus_address(node) for _, node in topology]
    for (device, node), card in zip(topology, cards, strict=True):
        drm = f"{sysroot}/sys/class/drm/{_render_node(node)}/device"
        place = DrmPlace(address=card, node=_render_node(node), link=device.island or card)
        vram = sysfs.read(f"{drm}/mem_info_vram_total")
        has_little_vram = vram.isdecimal() and 2 * int(vram) <= device.memory_bytes
        if device.integrated or node.get("device_id") == _MI300A or has_little_vram:
            # An APU allocates from the host's memory, as GTT, and KFD's count of that drifts.
            places[device.id] = place.replace(regions=("vram", "gtt"))
        else:
            used = f"{drm}/mem_info_vram_used" if cards.count(card) == 1 else ""
            own = f"vram_{node['gpu_id']}"
            places[device.id] = place.replace(regions=("vram",), kfd_file=own, used_file=used)
    return places


def discover(sysroot: str) -> list[Device]:
    if not sysfs.numbered(sysroot + _NODES):
        _refuse_driverless_cards(sysroot)
    if not (topology := _topology(sysroot)):
        return []
    # Under a sysroot, the /dev/kfd that ROCr opens is not the one that we see.
    lacks_kfd = not (_can_open(f"{sysroot}/dev/kfd") or sysroot)
    devices: list[Device] = []
    reports = None
    cards = [_gpus_address(node) for _, node in topology]
    for (device, node), card in zip(topology, cards, strict=True):
        if cards.count(card) > 1:
            device = device.replace(card=card)
        render_node = f"/dev/dri/{_render_node(node)}"
        if _can_open(sysroot + render_node):
            reports = _ask_amdsmi() if reports is None else reports
            report = reports.get(_address(node)) or reports.get(card, {})
            device = _joined(device, report)
            if lacks_kfd:
                reason = "/dev/kfd is missing (Docker: --device /dev/kfd)"
                device = device.with_fault(reason, "give the container that node")
            device = device.replace(index=sum(other.index != NO_INDEX for other in devices))
        else:
            device = device.replace(reason=f"{render_node} is not available to this process")
        devices.append(device)
    return devices


def _refuse_driverless_cards(sysroot: str) -> None:
    for path in sysfs.pci_functions(sysroot, _PCI_VENDOR):
        if sysfs.read_number(f"{path}/class") >> 16 == _PCI_ACCELERATOR_CLASS:
            address = os.path.basename(path)
            raise Error(f"the AMD accelerator at {address} has no driver", "load amdgpu")


def _can_open(path: str) -> bool:
    if (refusal := sysfs.refusal(path)) not in (0, errno.ENOENT, errno.EPERM):
        # On any other error ROCr gives up on every device, not just this one.
        raise Error(
            f"the AMD driver cannot be used: {path}: {os.strerror(refusal)}",
            "join the group that owns it (usually render; Docker: --group-add)",
        )
    return not refusal


def _address(node: dict[str, int]) -> str:
    location = node.get("location_id", 0)
    bus, slot, function = location >> 8 & 0xFF, location >> 3 & 0x1F, location & 7
    return f"{node.get('domain', 0):04x}:{bus:02x}:{slot:02x}.{function}"


def _gpus_address(node: dict[str, int]) -> str:
    """Give the whole GPU's PCI address. A partition has its number as the function."""
    return _address(node)[:-1] + "0"


def _render_node(node: dict[str, int]) -> str:
    return f"renderD{node.get('drm_render_minor', 0)}"


def _describe(path: str, node: dict[str, int], sysroot: str) -> Device:
    uuid = f"GPU-{node['unique_id']:016x}" if node.get("unique_id") else ""
    partition = node.get("location_id", 0) & 7  # partitions share their GPU's UUID
    by_uuid = f"{uuid}.{partition}" if partition else uuid
    target = node.get("gfx_target_version", 0)
    arch = f"gfx{target // 10000}{target // 100 % 100:x}{target % 100:x}" if target else ""
    drm = f"{sysroot}/sys/class/drm/{_render_node(node)}/device"
    banks = [_properties(bank) for bank in sysfs.numbered(f"{path}/mem_banks")]
    own_banks = [bank for bank in banks if bank.get("heap_type") in _DEVICE_HEAPS]
    vram = sysfs.read_number(f"{drm}/mem_info_vram_total")
    integrated = target in _APU_TARGETS or target // 100 == _APU_FAMILY
    return Device(
        id=by_uuid if uuid else f"amd-{_address(node)}",
        vendor="amd",
        alias=uuid,
        address=_address(node),
        name=sysfs.read(f"{drm}/product_name") or f"AMD {arch or 'GPU'}",
        arch=arch,
        # KFD's figure is the one that HIP uses; VRAM is only an APU's carve-out.
        memory_bytes=sum(bank.get("size_in_bytes", 0) for bank in own_banks or banks) or vram,
        island=str(node.get("hive_id") or ""),
        integrated=integrated or bool(node.get("cpu_cores_count")),
        crowded=_is_mostly_full(sysfs.read_number(f"{drm}/mem_info_vram_used"), vram),
    )


def _is_mostly_full(used: int, total: int) -> bool:
    return total > 0 and used > total / 2


def _ask_amdsmi() -> dict[str, dict[str, Any]]:
    """amdsmi's answers by PCI address. Its own order is not ROCr's."""
    os.environ["RSMI_MUTEX_THREAD_ONLY"] = "1"  # a killed discovery must not wedge its mutex
    try:
        import amdsmi
    except Exception:  # KeyError with no ROCm, AttributeError with another release of it
        return {}

    def ask(query: str, *arguments: object) -> Any:
        try:
            return getattr(amdsmi, f"amdsmi_get_gpu_{query}")(*arguments)
        except (amdsmi.AmdSmiException, AttributeError, ValueError):
            return None

    try:
        amdsmi.amdsmi_init()
        handles = amdsmi.amdsmi_get_processor_handles()
    except amdsmi.AmdSmiException:  # as it does on some hosts whose GPUs work
        return {}
    reports = {}
    for handle in handles:
        answers = {
            "name": (ask("asic_info", handle) or {}).get("market_name"),
            "total": ask("memory_total", handle, amdsmi.AmdSmiMemoryType.VRAM),
            "used": ask("memory_usage", handle, amdsmi.AmdSmiMemoryType.VRAM),
            "errors": (ask("total_ecc_count", handle) or {}).get("uncorrectable_count"),
        }
        known = {key: value for key, value in answers.items() if value and value != "N/A"}
        reports[ask("device_bdf", handle)] = known
    return reports


def _joined(device: Device, report: dict[str, Any]) -> Device:
    if report.get("errors"):
        device = device.with_fault(f"it needs a reset: {report['errors']} uncorrectable errors")
    if not (memory_bytes := device.memory_bytes or report.get("total", 0)):
        device = device.replace(memory_error="neither KFD nor amdsmi gives it")
    return device.replace(
        name=report.get("name", device.name),
        memory_bytes=memory_bytes,
        crowded=device.crowded or _is_mostly_full(report.get("used", 0), report.get("total", 0)),
    )


def read_mask(devices: list[Device], environ: dict[str, str]) -> list[Device]:
    shown = _shown_by_rocr(devices, environ)
    mask = _hip_flag(environ, "HIP_VISIBLE_DEVICES") or _hip_flag(environ, "CUDA_VISIBLE_DEVICES")
    if not mask:
        return shown
    picked: list[Device] = []
    for entry in mask.split(","):
        named = [
            device
            for position, device in enumerate(shown)
            if entry == str(position) or (entry[:4] == "GPU-" and device.alias.startswith(entry))
        ]
        if not named:
            break
        if named[0] not in picked:
            picked.append(named[0])
    return picked


def _hip_flag(environ: dict[str, str], name: str) -> str:
    """Read a variable as HIP does: without double quotes, and an empty value as a space."""
    if name not in environ:
        return ""
    text = environ[name].strip(" ")
    is_quoted = len(text) > 1 and text[0] == text[-1] == '"'
    return text[1:-1] if is_quoted else environ[name] or " "


def _shown_by_rocr(devices: list[Device], environ: dict[str, str]) -> list[Device]:
    devices = [device for device in devices if device.index != NO_INDEX]
    if "ROCR_VISIBLE_DEVICES" not in environ:
        return devices
    shown: list[Device] = []
    for entry in environ["ROCR_VISIBLE_DEVICES"].upper().split(","):
        entry = entry.strip()
        if entry.startswith("GPU-") and len(entry) > 4:
            named = [device for device in devices if device.alias.upper().startswith(entry)]
        else:
            named = [device for device in devices if device.index == _c_integer(entry)]
        if len(named) != 1 or named[0] in shown:
            break
        shown += named
    return shown


def _c_integer(text: str) -> int | None:
    """Parse all of `text` as strtol with base 0 does, so that 010 is eight."""
    digits = text.removeprefix("+")
    base = 16 if digits.startswith("0X") else 8 if digits.startswith("0") else 10
    try:
        return int(digits, base) if digits.isascii() and digits.isalnum() else None
    except ValueError:
        return None


def write_mask(
    chosen: list[Device], devices: list[Device], environ: dict[str, str], ids: str
) -> dict[str, str]:
    if ids == "index":
        shown = [device.id for device in _shown_by_rocr(devices, environ)]
        positions = ",".join(str(shown.index(device.id)) for device in chosen)
        return {"HIP_VISIBLE_DEVICES": positions, "CUDA_VISIBLE_DEVICES": positions}
    uuids = [device.alias for device in devices if device.alias and device.index != NO_INDEX]
    if ids == "uuid" and any(uuids.count(device.alias) != 1 for device in chosen):
        raise Error("--ids uuid: these AMD devices have no UUID of their own", "use --ids auto")
    # HIP counts within what ROCr shows. vLLM and Ray insist on all three variables.
    positions = ",".join(map(str, range(len(chosen))))
    return {
        "ROCR_VISIBLE_DEVICES": ",".join(
            d.alias if ids == "uuid" else str(d.index) for d in chosen
        ),
        "HIP_VISIBLE_DEVICES": positions,
        "CUDA_VISIBLE_DEVICES": positions,
    }
