"""The tags for a test's size: those that ask for devices, and those that weigh it for Bazel."""

VENDOR_TAGS = {
    "amd": "requires-gpu-amd",
    "google": "requires-tpu",
    "intel": "requires-gpu-intel",
    "nvidia": "requires-gpu-nvidia",
}
_COUNTED_TAGS = VENDOR_TAGS.values() + ["requires-gpu", "requires-gpu-cuda", "requires-gpu-rocm"]
_ONE_DEVICE_TAGS = ["gpu", "jax_test_gpu", "jax_test_tpu", "tpu"]
_MULTI_GPU_TAGS = ["multi_gpu", "multiaccelerator", "multiaccelerator-only"]
_CPU_TAGS = ["jax_test_cpu", "no_gpu"]

def _count_in(tag):
    base, colon, count = tag.partition(":")
    level = base.removeprefix("requires-gpu-sm").removesuffix("-only").removesuffix("-full")
    if base in _COUNTED_TAGS or (base.startswith("requires-gpu-sm") and level.isdigit()):
        return int(count) if count.isdigit() else int(not colon)
    return int(tag in _ONE_DEVICE_TAGS)

def devices_asked(tags):
    """Reads a test's tags, as needs/tags.py does.

    Args:
      tags: all of them.

    Returns:
      The number of devices, or "all" for several with no count, and the tag that says so.
    """
    count, deciding = max([(0, "")] + [(_count_in(tag), tag) for tag in tags])
    if count > 1 or (not count and any([tag in _CPU_TAGS for tag in tags])):
        return count, deciding
    several = [tag for tag in tags if tag in _MULTI_GPU_TAGS]
    return ("all", several[0]) if several else (count, deciding)

def resource_tags(gpus, is_sized):
    """Gives a test's weights in the resources that accelshard/bazel/resources.py explains.

    Args:
      gpus: a number, or "all".
      is_sized: whether it needs whole devices or states its memory.

    Returns:
      The tags, which an ordinary test does not need.
    """
    if gpus == "all" and is_sized:
        return ["resources:accelshard_host:1"]
    if gpus == "all":  # the second keeps it apart from a test for a number of devices
        return ["resources:accelshard_slot_on_each:1", "resources:accelshard_devices:1000"]
    is_larger = gpus > 1 or (gpus and is_sized)
    return ["resources:accelshard_devices:%d" % (1000000 + gpus)] if is_larger else []
