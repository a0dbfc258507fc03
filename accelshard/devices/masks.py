"""Masks across vendors: reading those that were inherited, and writing a lease's."""

import os

from accelshard.devices import Device
from accelshard.devices.vendors import vendor, vendor_names

# Listed here, so that a test need not import the vendors that its host lacks.
_MASK_PREFIXES = ("CUDA_", "HIP_", "ROCR_", "TPU_", "ZE_")
_MPS_PIPES = "/tmp/nvidia-mps"


def mask_variables() -> list[str]:
    return sorted({variable for name in vendor_names() for variable in vendor(name).MASK_VARIABLES})


def masks_in(environ: dict[str, str]) -> dict[str, str]:
    """Pick out the variables that the vendors' modules read."""
    return {name: value for name, value in environ.items() if name.startswith(_MASK_PREFIXES)}


def implied_masks(sysroot: str) -> dict[str, str]:
    """Name the default MPS pipe if a daemon is there, since CUDA joins it unasked."""
    has_daemon = any(os.path.exists(f"{root}{_MPS_PIPES}/control") for root in {"", sysroot})
    return {"CUDA_MPS_PIPE_DIRECTORY": _MPS_PIPES} if has_daemon else {}


def describe_masks(variables: tuple[str, ...], masks: dict[str, str]) -> str:
    return " ".join(f"{name}={masks[name]!r}" for name in variables if name in masks)


def _by_vendor(devices: list[Device]) -> dict[str, list[Device]]:
    groups: dict[str, list[Device]] = {}
    for device in devices:
        groups.setdefault(device.vendor, []).append(device)
    return groups


def apply_masks(devices: list[Device], masks: dict[str, str]) -> list[Device]:
    """List the visible devices in their mask's order, then the hidden ones, marked unusable."""
    shown: list[Device] = []
    hidden: list[Device] = []
    for name, group in _by_vendor(devices).items():
        inside = vendor(name).read_mask(group, masks)
        inside_ids = {device.id for device in inside}
        mask = describe_masks(vendor(name).MASK_VARIABLES, masks)
        shown += inside
        hidden += [
            device.replace(
                reason=device.reason or f"outside {mask}", masked=device.usable, faulty=False
            )
            for device in group
            if device.id not in inside_ids
        ]
    return shown + hidden


def write_masks(
    chosen: list[Device], devices: list[Device], masks: dict[str, str], ids: str
) -> dict[str, str]:
    """The variables that show `chosen`, of the host's `devices`, and nothing else."""
    if not chosen:
        return {k: v for name in vendor_names() for k, v in vendor(name).EMPTY_MASK.items()}
    groups = _by_vendor(devices)
    maker = chosen[0].vendor
    variables = vendor(maker).write_mask(chosen, groups.pop(maker), masks, ids)
    for name in groups:  # last, since an AMD mask may set CUDA_VISIBLE_DEVICES too
        variables |= vendor(name).EMPTY_MASK
    if chosen[0].assumed:
        # Nobody knows the vendor, so every runtime gets the indices, as under the scripts.
        indices = ",".join(str(device.index) for device in chosen)
        positions = ",".join(map(str, range(len(chosen))))
        variables |= {"TPU_VISIBLE_CHIPS": indices, "ROCR_VISIBLE_DEVICES": indices}
        variables |= {"HIP_VISIBLE_DEVICES": positions}
    return variables


def assume_devices(count: int) -> list[Device]:
    """Make up devices for TF_GPU_COUNT and the like. Only NVIDIA's can go undetected."""
    blank = Device(vendor="nvidia", name="undetected device", assumed=True)
    return [blank.replace(id=f"assumed-{index}", index=index) for index in range(count)]
