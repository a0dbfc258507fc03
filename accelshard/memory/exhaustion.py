"""The messages by which frameworks and runtimes say that a device is out of memory."""

from __future__ import annotations

import re

_TAIL_BYTES = 64 << 20
# Neither the host's own failures, nor TensorFlow's harmless "ran out of memory" warning.
_MESSAGES = (
    r"(?:CUDA|HIP|XPU) out of memory",
    r"would exceed allowed memory\. \(out of memory\)",
    r"(?:CUDA|Cuda|cuda|HIP|hip) ?(?:runtime )?(?:[Ee]rror|failure)[^\n]{0,40}out of memory",
    r"cudaErrorMemoryAllocation|CUDA_ERROR_OUT_OF_MEMORY|hipErrorOutOfMemory",
    r"(?:ZE|UR)_RESULT_ERROR_OUT_OF_DEVICE_MEMORY",
    r"Out of memory while trying to allocate",
    r"Out of memory allocating [\d,]+ bytes",
    r"Failed to allocate request for",
    r"OOM when allocating tensor[^\n]*GPU_\d+_bfc",
    r"ResourceExhaustedError:[^\n]*failed to allocate memory",
    r"(?:CUBLAS|HIPBLAS|CUSOLVER|CUDNN)_STATUS_ALLOC_FAILED",
    r"CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
    r"Failed to CUDA calloc",
)
_ANY_MESSAGE = re.compile("|".join(_MESSAGES))
# Lines of code in pytest's and Python's tracebacks, which may only mention a message.
_QUOTED_CODE = re.compile(r"^[> ]   (?!Which is: ).*", re.MULTILINE)


def says_out_of_memory(text: str) -> bool:
    return bool(_ANY_MESSAGE.search(text))


def log_says_out_of_memory(path: str, start: int) -> bool:
    """Search the tail of a log, no earlier than byte `start`, for an out-of-memory message."""
    try:
        with open(path, "rb") as log:
            log.seek(max(start, log.seek(0, 2) - _TAIL_BYTES))
            text = log.read().decode(errors="replace")
    except OSError:
        return False
    return says_out_of_memory(_QUOTED_CODE.sub("", text))
