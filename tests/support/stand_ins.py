"""C libraries that the real nvidia-ml-py and amdsmi, or `doctor`, load in place of a vendor's."""

import importlib.util
import re
import subprocess
from pathlib import Path

HERE = Path(__file__).parent
H100 = {"name": "NVIDIA_H100", "sm": 90, "mib": 81559}
L4 = {"name": "NVIDIA_L4", "sm": 89, "mib": 23034}
NOT_SUPPORTED, NO_PERMISSION, LOST, RESET_REQUIRED, UNKNOWN = 3, 4, 15, 16, 999
RUNTIMES = {"cuda": "libcuda.so.1", "hip": "lib/libamdhip64.so.6", "ze": "libze_loader.so.1"}


def compile_libraries(folder):
    # amdsmi binds every symbol as it is imported.
    wrapper = Path(importlib.util.find_spec("amdsmi").origin).with_name("amdsmi_wrapper.py")
    symbols = set(re.findall(r"_libraries\['libamd_smi.so'\]\.(\w+)", wrapper.read_text()))
    stubs = folder / "stubs.c"
    stubs.write_text("".join(f"__attribute__((weak)) int {s}() {{ return 2; }}\n" for s in symbols))
    for name in ("nvml", "amdsmi", "no_locks", "drm", "runtimes"):
        extra = [stubs] if name == "amdsmi" else []
        output = folder / f"{name}.so"
        subprocess.run(
            ["cc", "-shared", "-fPIC", HERE / f"{name}.c", *extra, "-o", output, "-ldl"], check=True
        )
    return folder


def _install(library, destination, description, lines):
    destination.parent.mkdir(exist_ok=True)
    if not destination.exists():
        destination.write_bytes(library.read_bytes())
    text = "".join("".join(f" {k}={v}" for k, v in line.items()) + "\n" for line in lines)
    draft = destination.with_name("draft")
    draft.write_text(text)
    draft.rename(destination.with_name(description))


def install_nvml(libraries, folder, gpus, driver):
    gpus = [
        {"uuid": f"GPU-{n:x}a5e0000-1111-2222-3333-444455556666", "bus": n + 1} | H100 | gpu
        for n, gpu in enumerate(gpus)
    ]
    _install(libraries / "nvml.so", folder / "libnvidia-ml.so.1", "nvml.txt", [driver, *gpus])
    return [gpu["uuid"] for gpu in gpus]


def install_amdsmi(libraries, folder, gpus, driver):
    _install(libraries / "amdsmi.so", folder / "lib/libamd_smi.so", "amdsmi.txt", [driver, *gpus])


def install_runtime(libraries, folder, name, devices, driver):
    _install(libraries / "runtimes.so", folder / RUNTIMES[name], f"{name}.txt", [driver, *devices])
