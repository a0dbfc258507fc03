"""In a worker: whether an error has spoilt its GPU context, which only a new process mends."""

from __future__ import annotations

import ctypes
import os
import sys
from _thread import start_new_thread  # a suite may mock `threading`, or `ctypes.CDLL`
from contextlib import suppress
from ctypes import CDLL
from queue import Empty, SimpleQueue

_PATIENCE = 30.0


def fault_of_contexts() -> str:
    """Wait for the work of each context that exists, and give its error or ""."""
    answers: SimpleQueue[str] = SimpleQueue()
    # In a thread, since the failure may have been that a kernel never ends.
    start_new_thread(lambda: answers.put(_ask()), ())
    try:
        return answers.get(timeout=_PATIENCE)
    except Empty:
        return f"its devices were still busy after {_PATIENCE:g} s"


def _ask() -> str:
    with suppress(Exception):  # CUDA is not loaded, or the suite has mocked something
        return _ask_cuda(CDLL("libcuda.so.1", os.RTLD_NOLOAD))
    return _ask_pytorch()


def _ask_cuda(cuda: CDLL) -> str:
    """Synchronize the primary contexts, which PyTorch, JAX, CuPy and Triton use. Create none."""
    count, device, context = ctypes.c_int(), ctypes.c_int(), ctypes.c_void_p()
    flags, is_active = ctypes.c_uint(), ctypes.c_int()
    cuda.cuDeviceGetCount(ctypes.byref(count))
    for ordinal in range(count.value):
        cuda.cuDeviceGet(ctypes.byref(device), ordinal)
        error = cuda.cuDevicePrimaryCtxGetState(device, *map(ctypes.byref, (flags, is_active)))
        if is_active.value and not error:
            error = cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
        if is_active.value and not error:
            error = cuda.cuCtxSetCurrent(context) or cuda.cuCtxSynchronize()
            cuda.cuDevicePrimaryCtxRelease_v2(device)
        if error:
            return f"CUDA error {error}"
    return ""


def _ask_pytorch() -> str:
    """Synchronize through PyTorch, which covers AMD's and Intel's GPUs."""
    for name in ("cuda", "xpu"):
        backend = getattr(sys.modules.get("torch"), name, None)
        try:
            if backend and hasattr(backend, "is_initialized") and backend.is_initialized():
                backend.synchronize()
        except Exception as error:
            return str(error).partition("\n")[0] or type(error).__name__
    return ""
