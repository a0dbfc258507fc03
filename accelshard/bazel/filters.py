"""The value of --test_tag_filters for a config on a host.

The rule: leave out each known tag that the hardware does not meet. Bazel ORs positive tags and
obeys every negative one, so positive tags only say what a config is about.
"""

from __future__ import annotations

from collections.abc import Sequence

from accelshard.base.errors import Error
from accelshard.bazel.host import Host
from accelshard.bazel.presets import TagChoice
from accelshard.devices import GIB, Device
from accelshard.needs import divide_up
from accelshard.needs.tags import MULTI_GPU_TAGS, TagMeaning, known_tags, meaning_of

CONFIGS = ("single_gpu", "multi_gpu", "mixed_gpu", "cpu")
CONFIG_MARK = "-accelshard:config"  # no test has this tag; it tells a config's filter from a user's


def obstacle(host: Host, config: str) -> str:
    """Say why a config cannot run on this host, or give ""."""
    if config in ("multi_gpu", "mixed_gpu") and host.is_described:
        return "needs the number of devices, which --simulate gives"
    least = {"single_gpu": 1, "mixed_gpu": 1, "multi_gpu": 2}.get(config, 0)
    if host.width < least:
        return f"needs {least} or more devices, but this host has {host.width}"
    return ""


def tag_filter(host: Host, config: str | None) -> list[str]:
    """Give the tag filter for a config or, with none, for every test that the host can run."""
    if config and (reason := obstacle(host, config)):
        raise Error(f"{config} {reason}", "see `accelshard devices`")
    own = host.tags
    if config == "multi_gpu":  # OR-ed in, a positive tag would admit single-GPU tests
        own = [tag for tag in own if tag.startswith("-")]
    return list(dict.fromkeys(own + hardware_filter(host, config)))


def hardware_filter(host: Host, config: str | None) -> list[str]:
    devices = host.devices_for(config)
    if host.choices.preset:
        return _preset_filter(host, config, devices)
    width = 1 if config == "single_gpu" else host.width
    tags = ["-no_gpu"] if config in ("single_gpu", "multi_gpu") else []
    for tag in known_tags():
        if not _meets(host, tag, devices, width):
            tags.append(f"-{tag}")
        elif config == "multi_gpu" and _meaning(tag).gpus > 1:
            tags.append(tag)
    return tags


def config_filter(host: Host, config: str) -> list[str]:
    """Give a generated config's filter, which has more entries than a script's needs."""
    entries = tag_filter(host, config)
    if config == "single_gpu" and host.choices.preset:
        # A project's job with no wrapper lets these in, as there they see every device.
        wider = positives(hardware_filter(host, "multi_gpu"))
        entries += [f"-{tag}" for tag in wider if tag in MULTI_GPU_TAGS]
    # accelerator_attrs has a tag for each architecture and size that will not do.
    devices = [] if host.is_described else host.devices_for(config)
    sizes = [f"{8 * divide_up(d.memory_bytes, 8 * GIB)}gib" for d in devices if d.memory_bytes]
    unfit = [f"-accelshard:unfit={name}" for name in sizes + [d.arch for d in devices if d.arch]]
    return list(dict.fromkeys([*entries, *unfit, CONFIG_MARK]))


def warnings_for(host: Host, config: str | None) -> list[str]:
    lines = []
    if host.driver_fault:
        lines.append(f"with ACCELSHARD_GPUS=0, going on without devices: {host.driver_fault}")
    if config == "multi_gpu" and (dropped := [tag for tag in host.tags if tag[0] != "-"]):
        lines.append(f"multi_gpu drops {','.join(dropped)}, which would admit single-GPU tests")
    if config != "cpu" and len({device.arch for device in host.devices}) > 1:
        lines.append(
            f"with mixed devices, a filter keeps only what every {host.main_devices[0].vendor} "
            "device can run; `accelshard bazel test` uses them all"
        )
    return lines


def passes(tags: Sequence[str], entries: list[str]) -> bool:
    """Say whether a test's tags pass a filter, as Bazel reads it."""
    wanted = not (sought := positives(entries)) or any(tag in sought for tag in tags)
    return wanted and not any(f"-{tag}" in entries for tag in tags)


def positives(entries: list[str]) -> list[str]:
    return [entry for entry in entries if entry[:1] not in ("-", "") and entry != "manual"]


def _meaning(tag: str) -> TagMeaning:
    meaning = meaning_of(tag)
    assert meaning, tag
    return meaning


def _meets(host: Host, tag: str, devices: list[Device], width: int) -> bool:
    """Say whether the devices meet a tag. All must, since a test may land on any of them."""
    meaning = _meaning(tag)
    enough = meaning.gpus <= min(width, len(devices))
    return enough and all(host.admits(meaning, device) for device in devices)


def _preset_filter(host: Host, config: str | None, devices: list[Device]) -> list[str]:
    kind = devices[0].vendor if devices else "cpu"
    if kind not in host.preset.selections:
        raise Error(f"--preset {host.choices.preset} has no job for {kind} devices", "leave it out")
    selection = host.preset.selections[kind]
    judged = selection.judged.split()
    level = host.capability or min((device.capability for device in devices), default=0)
    unmet = [tag for tag in judged if not _meets(host, tag, devices, host.width)]
    if config == "multi_gpu" and host.preset.multi_gpu_own_level_only:
        unmet += [tag for tag in judged if _meaning(tag).capability not in (0, level)]
    if config == "mixed_gpu":  # no project has such a job, so none has ruled these out
        unmet += [tag for tag in known_tags() if _meaning(tag).gpus > host.width]
    met = [tag for tag in judged if tag not in unmet]
    levels = [tag for tag in met if _meaning(tag).capability and "-only" not in tag]
    levels.append(f"requires-gpu-sm{level}-only")
    added = _added_by(selection, config, host.width).format(met_levels=" ".join(levels)).split()
    return [f"-{tag}" for tag in selection.skipped.split() + unmet] + added


def _added_by(selection: TagChoice, config: str | None, width: int) -> str:
    if config == "multi_gpu":
        return selection.multi_gpu
    if config in ("single_gpu", "cpu") or width < 2:
        return selection.single_gpu
    single = [tag for tag in selection.single_gpu.split() if tag[1:] not in MULTI_GPU_TAGS]
    multi = [tag for tag in selection.multi_gpu.split() if tag[0] != "-"]
    admits_all = all(tag.startswith("-") for tag in single)  # which a positive tag would end
    return " ".join(single if admits_all else single + multi)
