"""The tag filters that XLA's CI (at 183fa00c) and JAX's (at cec06d11) pass to Bazel."""


def without(*levels):
    return ",".join(f"-requires-gpu-sm{n},-requires-gpu-sm{n}-only" for n in levels)


NVIDIA = "-no_oss,-rocm-only,-oneapi-only,-requires-gpu-amd,-requires-gpu-intel"
SINGLE = f"{NVIDIA},requires-gpu-nvidia,gpu,-multi_gpu,requires-gpu-sm60,requires-gpu-sm70"
ROCM = (
    "-no_gpu,-requires-gpu-intel,-requires-gpu-nvidia,-requires-gpu-cuda,-cuda-only,-oneapi-only,"
    f"{without(60, 70, 80, 86, 89, 90)},-skip_rocprofiler_sdk,-no_oss,-oss_excluded,-oss_serial"
)
CI_STRINGS = {
    "xla 1xt4 single_gpu": f"{SINGLE},requires-gpu-sm75-only,{without(80, 90, 100, 103, 120)}",
    "xla 1xl4 single_gpu --capability=7.5": (
        f"{SINGLE},requires-gpu-sm75-only,{without(80, 90, 100, 103, 120)}"
    ),
    "xla 1xb200 single_gpu": (
        f"{SINGLE},requires-gpu-sm100-only,requires-gpu-sm80,requires-gpu-sm90,requires-gpu-sm100,"
        f"{without(103, 120)}"
    ),
    "xla 8xh100 multi_gpu": (
        f"{NVIDIA},multi_gpu,-xla_nvgpu_any,{without(60, 70, 80, 100, 103, 120)}"
    ),
    "xla 2xmi210 single_gpu": f"{ROCM},requires-gpu-rocm,requires-gpu-amd,-multi_gpu",
    "xla 2xmi210 multi_gpu": f"{ROCM},multi_gpu",
    "xla 1xmax1100 single_gpu": (
        "gpu,oneapi-only,requires-gpu-intel,-requires-gpu-amd,-requires-gpu-nvidia,-no_oss,"
        "-cuda-only,-rocm-only,-no-oneapi"
    ),
    "xla 1xh100 cpu": "-no_oss,-gpu,-requires-gpu-nvidia,-requires-gpu-amd,-requires-gpu-intel",
    "jax 1xb200 single_gpu": "-multiaccelerator",
    "jax 4xv6e multi_gpu": "multiaccelerator",
    "jax 2xmi210 single_gpu": "jax_test_gpu,-config-cuda-only,-manual,gpu,-multiaccelerator",
    "jax 2xmax1100 multi_gpu": "multiaccelerator,multiaccelerator-only",
}
