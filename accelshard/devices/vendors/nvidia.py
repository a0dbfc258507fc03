"""NVIDIA GPUs and MIG instances, through NVML."""

from __future__ import annotations

from accelshard.base.errors import Error
from accelshard.devices import NO_INDEX, Device, NoDriverError, sysfs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

MASK_VARIABLES = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")
EMPTY_MASK = {"CUDA_VISIBLE_DEVICES": ""}
LIBRARY = "libnvidia-ml.so.1"
MODELS = {
    "p100": ("Tesla P100", "sm60", 16384),
    "v100": ("Tesla V100", "sm70", 16384),
    "t4": ("Tesla T4", "sm75", 15360),
    "a100": ("NVIDIA A100-SXM4-40GB", "sm80", 40960),
    "l4": ("NVIDIA L4", "sm89", 23034),
    "l40s": ("NVIDIA L40S", "sm89", 46068),
    "h100": ("NVIDIA H100 80GB HBM3", "sm90", 81559),
    "h200": ("NVIDIA H200", "sm90", 143771),
    "b200": ("NVIDIA B200", "sm100", 183359),
    "gb200": ("NVIDIA GB200", "sm100", 189471),
    "gb300": ("NVIDIA GB300", "sm103", 284208),
    "rtx5090": ("NVIDIA GeForce RTX 5090", "sm120", 32607),
    "rtxpro6000": ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "sm120", 97887),
}

_RECOVERY_ACTION_FIELD = 230  # older bindings have no name for it
_FABRIC_ONLY_ACTIONS = (3, 5)  # draining peer traffic or an IMEX domain: the GPU itself works


def simulate(device: Device, serial: str) -> Device:
    uuid = f"GPU-{serial[:8]}-0000-0000-0000-0000{serial[8:]}"
    return device.replace(id=uuid, alias=uuid)


def discover(sysroot: str) -> list[Device]:
    import pynvml as nvml

    from accelshard.devices.unlisted import tegra_node, unlisted_gpus

    try:
        nvml.nvmlInit()
        count = nvml.nvmlDeviceGetCount()
    except nvml.NVMLError_LibraryNotFound:
        if tegra_node(sysroot) or not sysfs.numbered(f"{sysroot}/dev", "nvidia"):
            return unlisted_gpus(sysroot, f"{LIBRARY} cannot be loaded")
        raise Error(
            f"this host has NVIDIA devices but {LIBRARY} cannot be loaded",
            "put its directory on LD_LIBRARY_PATH (Bazel: --test_env), or give the "
            "container the 'utility' capability",
        ) from None
    except nvml.NVMLError_DriverNotLoaded as error:
        raise NoDriverError(
            f"the NVIDIA driver is broken: {error}",
            "see what nvidia-smi says, or on a host with no GPU set ACCELSHARD_GPUS=0",
        ) from None
    except nvml.NVMLError as error:
        raise Error(f"the NVIDIA driver is broken: {error}", "see what nvidia-smi says") from None
    if not count:
        return unlisted_gpus(sysroot, "NVML lists no GPU")
    if not hasattr(nvml, "nvmlMemory_v2"):
        raise Error(
            f"an old pynvml, at {nvml.__file__}, hides the nvidia-ml-py that accelshard needs",
            "run `pip uninstall pynvml`, or install accelshard in an environment of its own",
        )

    gpus = [_Gpu(nvml, position) for position in range(count)]
    if all(gpu.address for gpu in gpus):
        gpus.sort(key=lambda gpu: gpu.address)
    devices = []
    counted = [gpu for gpu in gpus if not gpu.forbidden]  # CUDA skips what it may not open
    for gpu in gpus:
        devices += gpu.devices(counted.index(gpu) if gpu in counted else NO_INDEX, gpus)
    return devices


def handles(nvml: Any) -> dict[str, Any]:
    """Give the NVML handles of GPUs and MIG instances, by the ids that `discover` gives."""
    found = {}
    for gpu in (_Gpu(nvml, position) for position in range(nvml.nvmlDeviceGetCount())):
        found[gpu.id] = gpu.handle
        found |= {gpu.ask("UUID", of=handle): handle for handle in gpu.instance_handles()}
    return found


def running_pids() -> list[int]:
    """List the processes that the driver knows on any GPU."""
    import pynvml as nvml

    nvml.nvmlInit()
    gpus = [_Gpu(nvml, position) for position in range(nvml.nvmlDeviceGetCount())]
    return [process.pid for gpu in gpus for process in gpu.ask("ComputeRunningProcesses_v3") or ()]


class _Gpu:
    """One physical GPU. Any query may be unsupported, or find that the GPU is gone."""

    def __init__(self, nvml: Any, position: int) -> None:
        self.nvml = nvml
        self.fault = ""
        self.forbidden = False
        self.last_error: Any = None
        self.handle = None
        try:
            self.handle = nvml.nvmlDeviceGetHandleByIndex(position)
        except nvml.NVMLError as error:
            self.fault = str(error)
            self.forbidden = error.value == nvml.NVML_ERROR_NO_PERMISSION
        self.uuid = self.ask("UUID") or ""
        pci = self.ask("PciInfo")
        self.address = (pci.domain, pci.bus, pci.device) if pci else ()
        address = "{:04x}:{:02x}:{:02x}".format(*self.address) if self.address else ""
        self.bus_id = f"{address}.0" if address else ""
        self.id = self.uuid or f"nvidia-{address or position}"

    def ask(self, query: str, *arguments: object, of: object = None) -> Any:
        nvml = self.nvml
        if self.handle is None:
            return None
        try:
            return getattr(nvml, f"nvmlDeviceGet{query}")(of or self.handle, *arguments)
        except nvml.NVMLError as error:
            if error.value != nvml.NVML_ERROR_FUNCTION_NOT_FOUND:
                self.last_error = error
            if error.value in (nvml.NVML_ERROR_GPU_IS_LOST, nvml.NVML_ERROR_RESET_REQUIRED):
                self.fault = str(error)
            return None

    def devices(self, index: int, gpus: list[_Gpu]) -> list[Device]:
        capability = self.ask("CudaComputeCapability")
        mode = self.ask("ComputeMode")
        gpu = Device(
            id=self.id,
            vendor="nvidia",
            index=index,
            # Jetson's NVML leaves out the prefix that a mask needs.
            alias=self.uuid and f"GPU-{self.uuid.removeprefix('GPU-')}",
            address=self.bus_id,
            name=self.ask("Name") or "NVIDIA GPU",
            arch="sm{}{}".format(*capability) if capability else "",
            island=next((peer.uuid for peer in gpus if self._links_to(peer)), ""),
            one_process=mode == self.nvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS,
        )
        whole = self._with_memory(gpu, self.handle)
        smi = f"nvidia-smi -i {self.uuid or self.bus_id or index}"
        if self.forbidden:
            return [whole.with_fault(self.fault, "if it is meant for you, get access to its node")]
        if mode == self.nvml.NVML_COMPUTEMODE_PROHIBITED:
            fix = f"as root, run `{smi} -c DEFAULT`"
            return [whole.with_fault("its compute mode is Prohibited", fix)]
        if fault := self._health():
            return [whole.with_fault(fault)]
        is_mig_on, _pending = self.ask("MigMode") or (False, False)
        if is_mig_on:
            fix = f"as root, create some with `nvidia-smi mig -cgi PROFILE -C`, or `{smi} -mig 0`"
            empty = whole.with_fault("MIG is on, but has no instances", fix)
            return self._instances(gpu) or [empty]
        return [whole]

    def _with_memory(self, device: Device, handle: object, sharers: int = 1) -> Device:
        self.last_error = None
        # Only the second version leaves the driver's own reserve out of `used`.
        second_version = self.ask("MemoryInfo", self.nvml.nvmlMemory_v2, of=handle)
        if (memory := second_version or self.ask("MemoryInfo", of=handle)) and memory.total:
            crowded = memory.used > memory.total / 2
            return device.replace(memory_bytes=memory.total // sharers, crowded=crowded)
        is_unified = isinstance(self.last_error, self.nvml.NVMLError_NotSupported)
        if is_unified and not device.slice_of:
            return device.replace(memory_bytes=sysfs.host_memory_bytes())
        return device.replace(memory_error=f"NVML says {self.last_error or 'nothing'}")

    def _links_to(self, peer: _Gpu) -> bool:
        if peer is self or peer.handle is None:
            return peer is self
        try:
            status = self.handle and self.nvml.nvmlDeviceGetP2PStatus(
                self.handle, peer.handle, self.nvml.NVML_P2P_CAPS_INDEX_NVLINK
            )
        except self.nvml.NVMLError:  # not through `ask`: it may be the peer that is lost
            return False
        return bool(status == self.nvml.NVML_P2P_STATUS_OK)

    def _health(self) -> str:
        *_, has_remapping_failed = self.ask("RemappedRows") or [False]
        if has_remapping_failed:
            return "row remapping has failed"
        for field in self.ask("FieldValues", [_RECOVERY_ACTION_FIELD]) or ():
            if not field.nvmlReturn and field.value.uiVal not in (0, *_FABRIC_ONLY_ACTIONS):
                return "it needs a reset"
        return self.fault

    def instance_handles(self) -> list[Any]:
        slots = range(self.ask("MaxMigDeviceCount") or 0)
        return list(filter(None, (self.ask("MigDeviceHandleByIndex", slot) for slot in slots)))

    def _instances(self, gpu: Device) -> list[Device]:
        handles = self.instance_handles()
        owners = [self.ask("GpuInstanceId", of=handle) for handle in handles]
        instances = []
        for handle, owner in zip(handles, owners, strict=True):
            if uuid := self.ask("UUID", of=handle):
                # The compute instances of one GPU instance share its memory.
                sharers = 1 if owner is None else owners.count(owner)
                instance = gpu.replace(
                    id=uuid,
                    alias=uuid,
                    slice_of=gpu.id,
                    name=self.ask("Name", of=handle) or f"{gpu.name} MIG",
                )
                instances.append(self._with_memory(instance, handle, sharers))
        return instances


def read_mask(devices: list[Device], environ: dict[str, str]) -> list[Device]:
    """Indices are read as the host numbers its GPUs, even where an MPS daemon renumbers them."""
    mask = environ.get("CUDA_VISIBLE_DEVICES")
    if mask is None:
        return devices
    by_uuid = mask.startswith(("GPU-", "MIG-"))
    shown: list[Device] = []
    for entry in mask.split(","):
        named = _by_uuid(devices, entry, shown) if by_uuid else _by_index(devices, entry)
        if not named:
            break
        if named[0] in shown:
            return []
        shown += named
    if not by_uuid and 0 < len(shown) < len(devices) and _order_is_unknown(devices, environ):
        raise Error(
            f"CUDA_VISIBLE_DEVICES={mask} is ambiguous on a host with several GPU models, which "
            "CUDA numbers by speed",
            "set CUDA_DEVICE_ORDER=PCI_BUS_ID too, or list UUIDs",
        )
    return shown


def _by_index(devices: list[Device], entry: str) -> list[Device]:
    entry = entry.lstrip()
    sign, entry = (entry[0], entry[1:]) if entry.startswith(("+", "-")) else ("", entry)
    digits = entry[: len(entry) - len(entry.lstrip("0123456789"))]  # CUDA ignores what follows
    index = int(sign + digits) if 0 < len(digits) < 20 else NO_INDEX
    return [device for device in devices if device.index == index != NO_INDEX]


def _canonical(uuid: str) -> str:
    """Normalize a UUID as CUDA does: ignore dashes, case and whatever follows its digits."""
    return uuid.replace("-", "").lower()[: len("gpu") + 32]


def _by_uuid(devices: list[Device], entry: str, shown: list[Device]) -> list[Device]:
    prefix = _canonical(entry)
    if not (entry.startswith(("GPU-", "MIG-")) and prefix[3:]):
        return []
    if entry.startswith("MIG-GPU-"):
        raise Error(f"CUDA_VISIBLE_DEVICES has {entry}", "use the MIG UUID from `nvidia-smi -L`")
    uuids = {u for d in devices for u in (d.alias, d.slice_of) if _canonical(u).startswith(prefix)}
    if not uuids:
        # A lost GPU cannot tell its UUID. Ending the list here would send tests to the CPU.
        return [d for d in devices if d.faulty and not d.alias and d not in shown][:1]
    return [d for d in devices if len(uuids) == 1 and uuids & {d.alias, d.slice_of}]


def _order_is_unknown(devices: list[Device], environ: dict[str, str]) -> bool:
    models = {d.name for d in devices if not (d.simulated or d.faulty or d.slice_of)}
    return len(models) > 1 and environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID"


def write_mask(
    chosen: list[Device], devices: list[Device], environ: dict[str, str], ids: str
) -> dict[str, str]:
    indices_are_certain = (
        not any(device.faulty or device.slice_of for device in devices)
        and environ.get("CUDA_DEVICE_ORDER", "PCI_BUS_ID") == "PCI_BUS_ID"
        and "CUDA_MPS_PIPE_DIRECTORY" not in environ  # an MPS daemon renumbers devices
    )
    has_uuids = all(device.alias for device in chosen)
    if ids == "uuid" or (ids == "auto" and has_uuids and not indices_are_certain):
        if not has_uuids:
            raise Error("--ids uuid: the driver gives no UUID for these GPUs", "use --ids auto")
        return {"CUDA_VISIBLE_DEVICES": ",".join(device.alias for device in chosen)}
    if any(device.slice_of for device in chosen):
        raise Error("--ids index: a MIG instance has no index", "use --ids auto")
    return {
        "CUDA_VISIBLE_DEVICES": ",".join(str(device.index) for device in chosen),
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
    }
