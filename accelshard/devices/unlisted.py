"""On Jetson and WSL2, a GPU works without NVML, and has device nodes of its own."""

import ctypes
import os

from accelshard.devices import NO_INDEX, Device, sysfs

_TEGRA_NODES = ("/dev/nvgpu", "/dev/nvhost-gpu", "/dev/nvhost-ctrl-gpu")
_WSL_LIBRARIES = "/usr/lib/wsl/lib"


def tegra_node(sysroot: str) -> str:
    return next((node for node in _TEGRA_NODES if os.path.exists(sysroot + node)), "")


def unlisted_gpus(sysroot: str, why: str) -> list[Device]:
    """Find a Jetson's or WSL2's GPU by its device node. `why` says why NVML listed none."""
    gpu = Device(id="nvidia-unlisted", vendor="nvidia", index=0, name="NVIDIA GPU", unlisted=True)
    unseen = "set TF_GPU_COUNT=1 to lease it unseen"
    if node := tegra_node(sysroot):
        fix = f"install NVML, which JetPack 6 has, or {unseen}"
        return [gpu.with_fault(f"Tegra's {node} is there, but {why}", fix)]
    if not os.path.exists(sysroot + sysfs.WSL_NODE):
        return []
    reason = f"WSL2's {sysfs.WSL_NODE} is there, but {why}"
    if _has_cuda_on_wsl(sysroot):
        return [gpu.with_fault(reason, f"put {_WSL_LIBRARIES} on LD_LIBRARY_PATH, or {unseen}")]
    # Any laptop's graphics give WSL2 that node.
    fix = f"if tests should use that GPU, {unseen}"
    return [gpu.replace(id="wsl-gpu", index=NO_INDEX, name="unknown GPU", reason=reason, fix=fix)]


def _has_cuda_on_wsl(sysroot: str) -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return any(name.startswith("libcuda.") for name in sysfs.names(sysroot + _WSL_LIBRARIES))
    return True
