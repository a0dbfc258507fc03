import pytest

from accelshard.memory.exhaustion import log_says_out_of_memory, says_out_of_memory

TENSORFLOW = (
    "OOM when allocating tensor with shape[9,9] and type float on /device:{} by allocator {}"
)


@pytest.mark.parametrize(
    "line",
    [
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB",
        "Allocation on device 0 would exceed allowed memory. (out of memory)",
        "HIP out of memory. Tried to allocate 20.00 MiB",
        "torch.AcceleratorError: CUDA error: out of memory",
        "RuntimeError: HIP error: out of memory",
        "cudaErrorMemoryAllocation: out of memory",
        "failed call to cuInit: CUDA_ERROR_OUT_OF_MEMORY",
        "hipErrorOutOfMemory",
        "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 6442450944 bytes.",
        "RESOURCE_EXHAUSTED: Failed to allocate request for 6.00GiB",
        "Out of memory allocating 1,024 bytes (allocated so far: 0 bytes).",
        TENSORFLOW.format("GPU:0", "GPU_0_bfc"),
        "ResourceExhaustedError: failed to allocate memory [Op:Mul]",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate",
        "CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "NCCL WARN Cuda failure 2 'out of memory'",
        "NCCL WARN Failed to CUDA calloc 10485760 bytes",
    ],
)
def test_a_devices_messages_are_known(line):
    assert says_out_of_memory(f"first\n{line}\nlast")


@pytest.mark.parametrize(
    "line",
    [
        "Allocator (GPU_0_bfc) ran out of memory trying to allocate 2.00GiB",
        TENSORFLOW.format("CPU:0", "cpu"),
        "HSA_STATUS_ERROR_OUT_OF_RESOURCES",
        "RESOURCE_EXHAUSTED: Quota exceeded",
        "DefaultCPUAllocator: can't allocate memory",
        "MemoryError",
        "Out of memory: Killed process 7",
        "CUDA error: an illegal memory access\nout of memory",
    ],
)
def test_others_are_not_taken_for_them(line):
    assert not says_out_of_memory(line)


@pytest.mark.parametrize(
    ("start", "counts"),
    [
        ("", True),
        ("E       ", True),
        ("    Which is: ", True),
        ("        ", False),
        (">   ", False),
    ],
)
def test_in_a_log_code_that_a_traceback_quotes_does_not_count(tmp_path, start, counts):
    (log := tmp_path / "log").write_bytes(b"\xff\n" + f"{start}CUDA out of memory\n".encode())
    assert log_says_out_of_memory(str(log), 0) == counts
    assert not log_says_out_of_memory(str(log), log.stat().st_size)
