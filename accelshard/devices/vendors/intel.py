"""Intel GPUs, from DRM's sysfs. Each tile of a card is a device, as Level Zero counts them."""

import errno
import os

from accelshard.base.errors import Error, counted
from accelshard.devices import NO_INDEX, Device, DrmPlace, sysfs

MASK_VARIABLES = ("ZE_AFFINITY_MASK", "ZE_FLAT_DEVICE_HIERARCHY", "ZE_ENABLE_PCI_ID_DEVICE_ORDER")
EMPTY_MASK = {"ZE_AFFINITY_MASK": "9999"}  # an empty value would show every device
LIBRARY = ""
MODELS = {"max1100": ("Intel Data Center GPU Max 1100", "pvc", 49152)}

_PCI_VENDOR = 0x8086
_ARCHITECTURES = {0x0B: "pvc", 0x56: "dg2", 0xE2: "bmg"}  # by the PCI device's first byte
_INTEGRATED_ADDRESS = "0000:00:02.0"


def simulate(device: Device, serial: str) -> Device:
    return device.replace(id=f"intel-{serial}", alias=f"{device.index}.0")


def _cards(sysroot: str) -> dict[str, str]:
    """Give the sysfs path of each Intel GPU, by PCI address."""
    return {
        sysfs.link_name(f"{path}/device") or os.path.basename(path): path
        for path in sysfs.numbered(f"{sysroot}/sys/class/drm", "card")
        if sysfs.read_number(f"{path}/device/vendor") == _PCI_VENDOR
        and sysfs.link_name(f"{path}/device/driver") in ("i915", "xe")
    }


def _render_node(card: str) -> str:
    nodes = sysfs.numbered(f"{card}/device/drm", "renderD")
    return os.path.basename(nodes[0]) if nodes else ""


def drm_places(sysroot: str) -> dict[str, DrmPlace]:
    """Give each tile's names in DRM statistics. xe calls its memory vram, and i915 local."""
    return {
        tile.id: DrmPlace(
            address=address, node=_render_node(card), regions=(f"vram{number}", f"local{number}")
        )
        for address, card in _cards(sysroot).items()
        for number, tile in enumerate(_tiles(address, card))
    }


def discover(sysroot: str) -> list[Device]:
    cards = _cards(sysroot)
    devices: list[Device] = []
    opened_cards = opened_tiles = 0
    for address in sorted(cards, key=lambda address: (address == _INTEGRATED_ADDRESS, address)):
        node = _render_node(cards[address])
        tiles = _tiles(address, cards[address])
        if node and (refusal := sysfs.refusal(f"{sysroot}/dev/dri/{node}")):
            reason = f"/dev/dri/{node} is not available to this process"
            if refusal == errno.EACCES and address != _INTEGRATED_ADDRESS:
                fix = "join the group that owns it (usually render; Docker: --group-add)"
                devices += [tile.with_fault(reason, fix) for tile in tiles]
            else:
                devices += [tile.replace(reason=reason) for tile in tiles]
            continue
        if address != _INTEGRATED_ADDRESS:
            tiles = _with_memory(tiles, cards[address], f"{sysroot}/dev/dri/{node}")
        for number, tile in enumerate(tiles):
            devices.append(tile.replace(index=opened_tiles, alias=f"{opened_cards}.{number}"))
            opened_tiles += 1
        opened_cards += 1
    return devices


def _tiles(address: str, path: str) -> list[Device]:
    model = sysfs.read_number(f"{path}/device/device")
    arch = _ARCHITECTURES.get(model >> 8, f"{model:04x}")
    name = f"Intel GPU {model:04x}"
    card = Device(id=f"intel-{address}", vendor="intel", address=address, name=name, arch=arch)
    if address == _INTEGRATED_ADDRESS:  # nearly every laptop has one
        return [card.replace(integrated=True, reason="integrated graphics")]
    tiles = sysfs.numbered(f"{path}/device", "tile")  # xe has these; i915 has gt/
    count = len(tiles or sysfs.numbered(f"{path}/gt", "gt"))
    if count < 2:
        return [card]
    tile = card.replace(card=address, island=address)
    return [tile.replace(id=f"{card.id}.{n}", address=f"{address} tile {n}") for n in range(count)]


def _with_memory(tiles: list[Device], path: str, node: str) -> list[Device]:
    from accelshard.devices import drm_query

    try:
        sizes = drm_query.local_memory(node, sysfs.link_name(f"{path}/device/driver"))
        problem = f"the driver lists {counted(len(sizes), 'memory region')}"
    except OSError as error:
        sizes, problem = [], f"the driver's query gives: {error.strerror}"
    if not sizes:  # only Intel's own build of i915 has these files
        even_share = sysfs.read_number(f"{path}/lmem_total_bytes") // len(tiles)
        ranges = (sysfs.read_number(f"{path}/gt/gt{n}/addr_range") for n in range(len(tiles)))
        sizes = [even_share or size for size in ranges]
    if len(sizes) != len(tiles) or not all(sizes):
        return [tile.replace(memory_error=problem) for tile in tiles]
    return [tile.replace(memory_bytes=size) for tile, size in zip(tiles, sizes, strict=True)]


def _entries(device: Device, devices: list[Device], environ: dict[str, str]) -> list[str]:
    """The mask entries that show a device, the narrowest first."""
    card, _, tile = device.alias.partition(".")
    index = device.index
    by_address = environ.get("ZE_ENABLE_PCI_ID_DEVICE_ORDER") == "1"
    if by_address and any(other.integrated and other.index != NO_INDEX for other in devices):
        # The integrated GPU then comes first, not last.
        card, index = ("0", 0) if device.integrated else (str(int(card) + 1), index + 1)
    if environ.get("ZE_FLAT_DEVICE_HIERARCHY") != "COMPOSITE":
        return [str(index)]
    return [f"{card}.{tile}", card] if device.card else [card, f"{card}.0"]


def read_mask(devices: list[Device], environ: dict[str, str]) -> list[Device]:
    entries = {entry.strip() for entry in environ.get("ZE_AFFINITY_MASK", "").split(",")}
    if entries in ({""}, {"default"}):
        return devices
    opened = [device for device in devices if device.index != NO_INDEX]
    return [device for device in opened if entries & set(_entries(device, devices, environ))]


def write_mask(
    chosen: list[Device], devices: list[Device], environ: dict[str, str], ids: str
) -> dict[str, str]:
    if ids == "uuid":
        raise Error("--ids uuid: Intel's mask takes no UUIDs", "use --ids auto")
    variables = {"ZE_AFFINITY_MASK": ",".join(_entries(d, devices, environ)[0] for d in chosen)}
    if any(device.alias.endswith(".1") for device in devices):  # the default varies by driver
        variables["ZE_FLAT_DEVICE_HIERARCHY"] = environ.get("ZE_FLAT_DEVICE_HIERARCHY", "FLAT")
    return variables
