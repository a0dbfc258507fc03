"""What the tags of XLA, JAX and TensorFlow say of the hardware that a test needs."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from accelshard.devices.device import Device

MULTI_GPU_TAGS = ("multi_gpu", "multiaccelerator", "multiaccelerator-only")
CPU_TAGS = ("no_gpu", "jax_test_cpu")
_GPU_VENDORS = ("nvidia", "amd", "intel")
_CAPABILITIES = (60, 61, 70, 75, 80, 86, 87, 89, 90, 100, 103, 110, 120, 121)


@dataclass(frozen=True)
class Requirement:
    vendors: tuple[str, ...] = ()  # none: any
    gpus: int = 1  # 0: the tag only rules vendors out
    capability: int = 0
    exactly: bool = False

    def admits(self, device: Device) -> bool:
        if self.exactly:
            return device.capability == self.capability
        made = not self.vendors or device.vendor in self.vendors
        return made and device.capability >= self.capability


_DEVICE_TAGS = {
    "requires-gpu": Requirement(_GPU_VENDORS),
    "requires-gpu-nvidia": Requirement(("nvidia",)),
    "requires-gpu-cuda": Requirement(("nvidia",)),
    "requires-gpu-amd": Requirement(("amd",)),
    "requires-gpu-rocm": Requirement(("amd",)),
    "requires-gpu-intel": Requirement(("intel",)),
    "requires-tpu": Requirement(("google",)),
}
_OTHER_TAGS = {
    "gpu": Requirement(_GPU_VENDORS),
    "jax_test_gpu": Requirement(_GPU_VENDORS),
    "tpu": Requirement(("google",)),
    "jax_test_tpu": Requirement(("google",)),
    "cuda-only": Requirement(("nvidia",), gpus=0),
    "config-cuda-only": Requirement(("nvidia",), gpus=0),
    "rocm-only": Requirement(("amd",), gpus=0),
    "oneapi-only": Requirement(("intel",), gpus=0),
    "no_rocm": Requirement(("nvidia", "intel", "google"), gpus=0),
    "no-oneapi": Requirement(("nvidia", "amd", "google"), gpus=0),
} | dict.fromkeys(MULTI_GPU_TAGS, Requirement(gpus=2))


def requirement_of(tag: str) -> Requirement | None:
    """None for a tag that says nothing of hardware."""
    base, colon, count = tag.partition(":")
    if not colon:
        count = "1"
    if level := re.fullmatch(r"requires-gpu-sm([0-9]{2,3})(?:-full)?(-only)?", base):
        requirement = Requirement(("nvidia",), capability=int(level[1]), exactly=bool(level[2]))
    elif base in _DEVICE_TAGS:
        requirement = _DEVICE_TAGS[base]
    else:
        return _OTHER_TAGS.get(tag)
    return replace(requirement, gpus=int(count)) if re.fullmatch("[0-9]{1,4}", count) else None


def capability_tags(levels: tuple[int, ...]) -> list[str]:
    return [f"requires-gpu-sm{level}{suffix}" for level in levels for suffix in ("", "-only")]


def known_tags() -> list[str]:
    """Bazel matches whole tags, so a filter has to spell out every count that it judges."""
    capabilities = capability_tags(_CAPABILITIES)
    counted = [f"{tag}:{count}" for tag in _DEVICE_TAGS for count in (*range(2, 9), 16)]
    counted += [f"{tag}:{count}" for tag in capabilities for count in (2, 4, 8)]
    return [*_OTHER_TAGS, *_DEVICE_TAGS, *capabilities, *counted]
