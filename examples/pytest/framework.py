"""A stand-in for a GPU framework, so that this suite runs on any machine."""

import os
import time

KERNEL_SECONDS = 1


def device_count():
    """Count the GPUs in view, from the variable that CUDA reads."""
    return len([index for index in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if index])


def run_kernel(name, devices=1):
    """Sleep, as a test does while it waits for a GPU."""
    if device_count() < devices:
        raise RuntimeError(f"{name} needs {devices} of the GPUs in CUDA_VISIBLE_DEVICES")
    time.sleep(KERNEL_SECONDS)
