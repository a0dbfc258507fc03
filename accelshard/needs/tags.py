"""What the tags of XLA, JAX and TensorFlow say of the hardware that a test needs."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from accelshard.devices import Device
from accelshard.needs import UNSTATED, Need
from accelshard.needs.spelling import TEST_SETTINGS, parse_need

MULTI_GPU_TAGS = ("multi_gpu", "multiaccelerator", "multiaccelerator-only")
_CPU_TAGS = ("no_gpu", "jax_test_cpu")
_MACRO_PREFIX = "accelshard:"
_GPU_VENDORS = ("nvidia", "amd", "intel")
_CAPABILITIES = (60, 61, 70, 75, 80, 86, 87, 89, 90, 100, 103, 110, 120, 121)


@dataclass(frozen=True)
class TagMeaning:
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
    "requires-gpu": TagMeaning(_GPU_VENDORS),
    "requires-gpu-nvidia": TagMeaning(("nvidia",)),
    "requires-gpu-cuda": TagMeaning(("nvidia",)),
    "requires-gpu-amd": TagMeaning(("amd",)),
    "requires-gpu-rocm": TagMeaning(("amd",)),
    "requires-gpu-intel": TagMeaning(("intel",)),
    "requires-tpu": TagMeaning(("google",)),
}
_OTHER_TAGS = {
    "gpu": TagMeaning(_GPU_VENDORS),
    "jax_test_gpu": TagMeaning(_GPU_VENDORS),
    "tpu": TagMeaning(("google",)),
    "jax_test_tpu": TagMeaning(("google",)),
    "cuda-only": TagMeaning(("nvidia",), gpus=0),
    "config-cuda-only": TagMeaning(("nvidia",), gpus=0),
    "rocm-only": TagMeaning(("amd",), gpus=0),
    "oneapi-only": TagMeaning(("intel",), gpus=0),
    "no_rocm": TagMeaning(("nvidia", "intel", "google"), gpus=0),
    "no-oneapi": TagMeaning(("nvidia", "amd", "google"), gpus=0),
} | dict.fromkeys(MULTI_GPU_TAGS, TagMeaning(gpus=2))


def meaning_of(tag: str) -> TagMeaning | None:
    """Give what a tag says of hardware, or None if it says nothing."""
    base, colon, count = tag.partition(":")
    if not colon:
        count = "1"
    if level := re.fullmatch(r"requires-gpu-sm([0-9]{2,3})(?:-full)?(-only)?", base):
        meaning = TagMeaning(("nvidia",), capability=int(level[1]), exactly=bool(level[2]))
    elif base in _DEVICE_TAGS:
        meaning = _DEVICE_TAGS[base]
    else:
        return _OTHER_TAGS.get(tag)
    return replace(meaning, gpus=int(count)) if re.fullmatch("[0-9]{1,4}", count) else None


def implied_need(tags: Sequence[str], several: Need) -> Need:
    """Give the need that hardware tags imply. `several` is for a multi-GPU test with no count."""
    meanings = [meaning_of(tag) for tag in tags if tag not in MULTI_GPU_TAGS]
    count = max((meaning.gpus for meaning in meanings if meaning), default=0)
    if count > 1:
        return several.replace(gpus=count)
    if not count and any(tag in _CPU_TAGS for tag in tags):
        return Need(gpus=0)
    if any(tag in MULTI_GPU_TAGS for tag in tags):
        return several
    return Need(gpus=1) if count else UNSTATED


def macro_need(tags: Sequence[str]) -> Need:
    """Give the need that accelerator_test states in tags such as accelshard:gpus=2."""
    ours = [tag.removeprefix(_MACRO_PREFIX) for tag in tags if tag.startswith(_MACRO_PREFIX)]
    pairs = [tag.partition("=") for tag in ours]
    settings = {setting: text for setting, _, text in pairs if setting in TEST_SETTINGS}
    return parse_need(settings, lambda setting: f"the tag {_MACRO_PREFIX}{setting}")


def capability_tags(levels: tuple[int, ...]) -> list[str]:
    return [f"requires-gpu-sm{level}{suffix}" for level in levels for suffix in ("", "-only")]


def known_tags() -> list[str]:
    """List the hardware tags, with each count spelled out, since Bazel matches whole tags."""
    capabilities = capability_tags(_CAPABILITIES)
    capabilities += [f"requires-gpu-sm{level}-full" for level in _CAPABILITIES]
    counted = [f"{tag}:{n}" for tag in (*_DEVICE_TAGS, *capabilities) for n in (*range(1, 9), 16)]
    return [*_OTHER_TAGS, *_DEVICE_TAGS, *capabilities, *counted]
