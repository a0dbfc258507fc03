"""The words in which frameworks and runtimes say that memory has run out, and whose memory."""

from __future__ import annotations

import re

DEVICE, HOST, UNCLEAR = "device", "host", "unclear"

_OF_DEVICE = (
    # Runtimes, and the frameworks that quote them: PyTorch, Triton, NCCL, TensorRT, ggml, Paddle.
    r"(?i:(?<![a-z/.])(?:cuda|cu(?=mem|sparse)|hip|gpu|xpu)[^\n]{0,80}out of memory)",
    r"(?i:out of (?:device|gpu) memory|out of memory error on gpu)",
    r"cudaErrorMemoryAllocation|(?:CUDA|HIP)_ERROR_(?:OUT_OF_MEMORY|OutOfMemory)",
    r"hipErrorOutOfMemory|ERROR_OUT_OF_DEVICE_MEMORY|ErrorOutOfDeviceMemory",
    r"CL_MEM_OBJECT_ALLOCATION_FAILURE|Failed to CUDA [cm]alloc",
    # The vendors' libraries, by status or in jaxlib's words.
    r"\b(?:CU|HIP)[A-Z_]+_ALLOC(?:ATION)?_FAILED|miopenStatusAllocFailed",
    r"rocblas_status_memory_error|\b(?:cu|hip)[A-Z]\w+ (?:resource )?allocation fail",
    r"Unable to allocate (?:device )?workspace",
    # PyTorch. On MIG, it fails in NVML as it words its message.
    r"torch(?:\.cuda)?\.OutOfMemoryError:|would exceed allowed memory\. \(out of memory\)",
    r"NVML_SUCCESS == .{0,200}CUDACachingAllocator",
    # XLA and TensorFlow.
    r"Out of memory while trying to allocate|Failed to allocate request for",
    r"out of memory in memory space hbm|Error allocating device buffer",
    r"OOM when allocating tensor.*device:GPU|ResourceExhaustedError:.*failed to allocate memory",
    # CuPy, RAPIDS, Warp and TensorRT.
    r"Out of memory allocating [\d,]+ bytes \(allocated so far",
    r"std::bad_alloc: out_of_memory|Failed to allocate \d+ bytes on device 'cuda",
    r"Error Code \d+: OutOfMemory",
    # vLLM and SGLang.
    r"Free memory on device .{0,80}is less than|No available memory for the cache blocks",
    r"larger than the available KV cache memory|leave no GPU memory",
    r"Not enough memory.{0,40}mem-fraction-static",
)
# These may quote the device's runtime, which also allocates the host's pinned memory. PyTorch and
# CuPy word a lack of that as they do a full device, so it passes for one.
_SURELY_OF_HOST = (
    r"(?:out of|enough) host memory|out_of_host_memory|running low on memory",
    r"alloc.{0,80}(?:on host|pinned|on device 'cpu')|pinned_host|cuda host alloc|host_bfc",
    r"DefaultCPUAllocator|OOM when allocating tensor.*device:CPU|VLLM_CPU_KVCACHE_SPACE",
    r"out of memory allocating \d+ bytes\.",  # XLA's, of the CPU
    r"killed by signal: Killed|(?:died with <Signals\.|terminated with signal )SIGKILL",
)
# Allocators of device memory raise these too, but then say more.
_OF_HOST = r"\b(?:_Array)?MemoryError\b|std::bad_alloc|Cannot allocate memory"
_OF_EITHER = (
    r"out[ _]of[ _](?:memory|resources)|\bOOM\b|(?:insufficient|not enough|no free) \w* ?memory"
    r"|alloc\w* (?:fail|error)|(?:failed to|unable to|could not|cannot|can't) alloc"
)
_HARMLESS = r"ran out of memory trying to allocate|expandable_segments: memory mapping|Plan failed"
_KINDS = (  # the first that matches
    ("", re.compile(_HARMLESS)),
    (HOST, re.compile("|".join(_SURELY_OF_HOST), re.IGNORECASE)),
    (DEVICE, re.compile("|".join(_OF_DEVICE))),
    (HOST, re.compile(_OF_HOST)),
    (UNCLEAR, re.compile(_OF_EITHER, re.IGNORECASE)),
)
_KEYWORDS = ("mem", "alloc", "oom", "kill", "resources")  # each message has one
_LONGEST_LINE = 2000
_DIGITS_TO_0 = str.maketrans(dict.fromkeys("123456789abcdef", "0"))


def shortages_in(text: str) -> dict[str, str]:
    """Give the first line that speaks of each kind of memory: DEVICE, HOST or UNCLEAR."""
    found: dict[str, str] = {}
    met = set()  # most lines of a long log differ only in their numbers
    for line in text.splitlines():
        if any(map(line.lower().__contains__, _KEYWORDS)):
            start = line[:_LONGEST_LINE]
            if (form := start.translate(_DIGITS_TO_0)) not in met:
                met.add(form)
                if kind := next((kind for kind, words in _KINDS if words.search(start)), ""):
                    found.setdefault(kind, start)
    return found
