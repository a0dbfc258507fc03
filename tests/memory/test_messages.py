import pytest

from accelshard.memory.messages import DEVICE, HOST, UNCLEAR, shortages_in

TENSORFLOW = (
    "OOM when allocating tensor with shape[9,9] and type float on /device:{} by allocator {}"
)
NVML_ASSERTION = 'NVML_SUCCESS == {} INTERNAL ASSERT FAILED at "../c10/cuda/{}.cpp":830'


@pytest.mark.parametrize(
    "line",
    [
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB",
        "torch.OutOfMemoryError: Allocation on device",
        "Allocation on device 0 would exceed allowed memory. (out of memory)",
        "HIP out of memory. Tried to allocate 20.00 MiB",
        "XPU out of memory. Tried to allocate 20.00 MiB",
        "torch.AcceleratorError: CUDA error: out of memory",
        "RuntimeError: HIP error: out of memory",
        "CUDA driver error: out of memory",
        NVML_ASSERTION.format("r", "CUDACachingAllocator"),
        "Triton Error [CUDA]: out of memory",
        "Triton Error [HIP]:  Code: 2, Messsage: out of memory",
        "cudaErrorMemoryAllocation: out of memory",
        "failed call to cuInit: CUDA_ERROR_OUT_OF_MEMORY",
        "hipErrorOutOfMemory",
        "UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY",
        "RESOURCE_EXHAUSTED: could not load a module: HIP_ERROR_OutOfMemory",
        "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 6442450944 bytes.",
        "RESOURCE_EXHAUSTED: Failed to allocate request for 6.00GiB",
        "Ran out of memory in memory space hbm",
        "cuSolver allocation failed",
        "cuBlas allocation failure",
        "hipBlas resource allocation failed.",
        "Out of memory allocating 1,024 bytes (allocated so far: 0 bytes).",
        "Out of memory allocating 512 bytes (allocated so far: 0 bytes).",
        TENSORFLOW.format("GPU:0", "GPU_0_bfc"),
        TENSORFLOW.format("GPU:0", "gpu_async_0"),
        "ResourceExhaustedError: failed to allocate memory [Op:Mul]",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate",
        "cuFFT error: CUFFT_ALLOC_FAILED",
        "CUSPARSE_STATUS_ALLOC_FAILED",
        "CURAND_STATUS_ALLOCATION_FAILED",
        "CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "NCCL WARN Cuda failure 2 'out of memory'",
        "NCCL WARN Failed to CUDA calloc 10485760 bytes",
        "Free memory on device (9/80 GiB) on startup is less than desired GPU memory utilization",
        "ValueError: No available memory for the cache blocks.",
        "Not enough memory. Please try to increase --mem-fraction-static.",
        "MemoryError: std::bad_alloc: out_of_memory: RMM failure: Maximum pool size exceeded",
        "MemoryError: cuMemAlloc failed: out of memory",
        "ggml_backend_cuda_buffer_type_alloc_buffer: cudaMalloc failed: out of memory",
        "Failed to allocate 1024 bytes on device 'cuda:0'",
    ],
)
def test_a_devices_messages_are_known(line):
    assert shortages_in(f"first\n{line}\nlast") == {DEVICE: line}


@pytest.mark.parametrize(
    "line",
    [
        "RESOURCE_EXHAUSTED: Out of memory allocating 4503599627370496 bytes.",
        "Out of host memory while trying to allocate 4.44GiB",
        "failed to alloc 1024 bytes on host: CUDA_ERROR_OUT_OF_MEMORY: out of memory",
        "Failed to allocate 1GiB (1073741824 bytes) of pinned host memory: hipErrorOutOfMemory",
        "NCCL WARN Failed to CUDA host alloc 1024 bytes",
        TENSORFLOW.format("CPU:0", "cpu"),
        "DefaultCPUAllocator: can't allocate memory",
        "MemoryError",
        "numpy._core._exceptions._ArrayMemoryError: Unable to allocate 2.00 EiB for an array",
        "terminate called after throwing an instance of 'std::bad_alloc'",
        "OSError: [Errno 12] Cannot allocate memory",
        "DataLoader worker (pid 7) is killed by signal: Killed.",
        "ray.exceptions.OutOfMemoryError: Task was killed due to the node running low on memory.",
    ],
)
def test_the_hosts_are_told_from_them(line):
    assert shortages_in(line) == {HOST: line}


@pytest.mark.parametrize(
    ("text", "kinds"),
    [
        ("Allocator (GPU_0_bfc) ran out of memory trying to allocate 2.00GiB", []),
        ("Free memory on device (70/80 GiB) on startup. Desired GPU memory utilization is", []),
        (NVML_ASSERTION.format("DriverAPI::get()->nvmlInit_v2_()", "PeerToPeerAccess"), []),
        ("RESOURCE_EXHAUSTED: Quota exceeded", []),
        ("out of resource: shared memory, Required: 9, Hardware limit: 1", []),
        ("Failed: DID NOT RAISE <class 'torch.OutOfMemoryError'>", []),
        ("HSA_STATUS_ERROR_OUT_OF_RESOURCES", [UNCLEAR]),
        ("Failed to allocate memory for requested buffer of size 1024", [UNCLEAR]),
        ("CUDA error: an illegal memory access\nout of memory", [UNCLEAR]),
        ("/usr/lib/cuda/x.py: the chip is out of memory", [UNCLEAR]),
    ],
)
def test_others_are_not_taken_for_them(text, kinds):
    assert list(shortages_in(text)) == kinds
