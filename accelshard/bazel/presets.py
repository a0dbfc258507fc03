"""How XLA's and JAX's own CI select tests, as data for the rule in `filters`."""

from __future__ import annotations

from dataclasses import dataclass, field

from accelshard.needs.tags import capability_tags


@dataclass(frozen=True)
class TagChoice:
    """A project's tag filter on one kind of hardware. Each field is tags, separated by spaces."""

    judged: str = ""  # left out where the hardware does not meet them
    skipped: str = ""  # always left out
    single_gpu: str = ""  # what that config adds; a minus leaves a tag out
    multi_gpu: str = ""


@dataclass(frozen=True)
class Preset:
    selections: dict[str, TagChoice] = field(default_factory=dict)  # by vendor, or "cpu"
    only_means_at_least: bool = False  # so an sm80-only test also runs on an H100
    multi_gpu_own_level_only: bool = False
    multi_gpu_shares_devices: bool = False
    multi_gpu_jobs: int = 0  # how many such tests run at once; 0: as many as the host bears


def _levels(*levels: int) -> str:
    return " ".join(capability_tags(levels))


_XLA = Preset(
    only_means_at_least=True,
    multi_gpu_own_level_only=True,
    selections={
        "nvidia": TagChoice(
            judged="rocm-only oneapi-only requires-gpu-amd requires-gpu-intel "
            + _levels(60, 70, 80, 90, 100, 103, 120),
            skipped="no_oss",
            single_gpu="gpu requires-gpu-nvidia {met_levels} -multi_gpu",
            multi_gpu="multi_gpu -xla_nvgpu_any",
        ),
        "amd": TagChoice(
            judged="requires-gpu-intel requires-gpu-nvidia requires-gpu-cuda cuda-only oneapi-only "
            + _levels(60, 70, 80, 86, 89, 90),
            skipped="no_gpu skip_rocprofiler_sdk no_oss oss_excluded oss_serial",
            single_gpu="requires-gpu-rocm requires-gpu-amd -multi_gpu",
            multi_gpu="multi_gpu",
        ),
        "intel": TagChoice(
            judged="requires-gpu-amd requires-gpu-nvidia cuda-only rocm-only no-oneapi",
            skipped="no_oss",
            single_gpu="gpu oneapi-only requires-gpu-intel",
            multi_gpu="multi_gpu",
        ),
        "cpu": TagChoice(
            judged="gpu requires-gpu-nvidia requires-gpu-amd requires-gpu-intel", skipped="no_oss"
        ),
    },
)

_JAX_PLAIN = TagChoice(single_gpu="-multiaccelerator", multi_gpu="multiaccelerator")
_JAX = Preset(
    multi_gpu_shares_devices=True,
    multi_gpu_jobs=8,
    selections={
        "nvidia": _JAX_PLAIN,
        "google": _JAX_PLAIN,
        "amd": TagChoice(
            judged="config-cuda-only",
            skipped="manual",
            single_gpu="jax_test_gpu gpu -multiaccelerator",
            # JAX's own string has jax_test_gpu too, which lets every single-GPU test in.
            multi_gpu="multiaccelerator",
        ),
        "intel": TagChoice(
            single_gpu="-multiaccelerator -multiaccelerator-only",
            multi_gpu="multiaccelerator multiaccelerator-only",
        ),
        "cpu": TagChoice(judged="jax_test_gpu jax_test_tpu"),
    },
)

PRESETS = {"xla": _XLA, "jax": _JAX}
