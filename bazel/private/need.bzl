"""A test's need, as the variables and tags that state it."""

load("//:accelshard/bazel/configs/tags.bzl", "VENDOR_TAGS", "devices_asked", "resource_tags")

_MIB = 1024 * 1024
_HEX = "0123456789abcdef"
_LETTERS = "abcdefghijklmnopqrstuvwxyz"
_KNOWN_ARCHS = {
    "amd": "gfx906 gfx908 gfx90a gfx942 gfx950 gfx1030 gfx1100 gfx1101 gfx1200 gfx1201",
    "google": "v2 v3 v4 v5e v5p v6e 7x",
    "intel": "bmg dg2 pvc",
    "nvidia": "sm60 sm61 sm70 sm75 sm80 sm86 sm87 sm89 sm90 sm100 sm103 sm110 sm120 sm121",
}

def _unit_bytes(unit):
    if unit == "b":
        return 1
    if not unit or unit[0] not in "kmgt" or unit[1:] not in ("", "i", "ib", "b"):
        return 0
    size = 1
    for _ in range("kmgt".index(unit[0]) + 1):
        size *= 1000 if unit[1:] == "b" else 1024
    return size

def _mebibytes(memory):
    unit = memory.lstrip("0123456789.")
    number = memory.removesuffix(unit)
    amount = float(number) if number.replace(".", "", 1).isdigit() else 0
    if unit == "%" and 0 < amount and amount <= 100:
        return 0
    if amount * _unit_bytes(unit) < _MIB:
        fail("memory = %r is not valid; write it as \"10GiB\", \"512M\" or \"25%%\"" % memory)
    return int(-(-amount * _unit_bytes(unit) // _MIB))

def _capability(text):
    major, _, minor = text.partition(".")
    digits = text[2:].removeprefix("_") if text.startswith("sm") else major + (minor or "0")
    if not digits.isdigit() or len(digits) not in (2, 3) or len(minor) > 1 or int(digits) > 199:
        fail("min_capability = %r is not valid; write it as \"8.0\" or \"sm80\"" % text)
    return int(digits)

def _tidy(value):
    return "" if value == None else str(value).lower().replace(" ", "")

def _archs(arch):
    """Gives each architecture's vendor, by its name as `accelshard devices` prints it."""
    text = ",".join([str(each) for each in arch]) if type(arch) in ("list", "tuple") else str(arch)
    vendors = {}
    for name in [name for name in text.lower().replace(" ", ",").split(",") if name] or [""]:
        level = name.removeprefix("sm").removeprefix("_").removesuffix("a")
        if name.startswith("sm") and level.isdigit() and len(level) in (2, 3):
            vendors["sm" + level] = "nvidia"
        elif name.startswith("gfx") and len(name) in (6, 7) and not name[3:].strip(_HEX):
            vendors[name] = "amd"
        elif len(name.removeprefix("v").rstrip(_LETTERS)) == 1 and name.removeprefix("v")[0].isdigit() and len(name) in (2, 3):
            vendors[name] = "google"
        elif name in ("pvc", "dg2", "bmg") or (len(name) == 4 and not name.strip(_HEX) and not name[1:].isdigit()):
            vendors[name] = "intel"
        else:
            fail("arch = %r is not valid; write each as `accelshard devices` does, as in \"sm90\" or \"gfx942\"" % (arch,))
    if "google" in vendors.values() and any([maker != "google" for maker in vendors.values()]):
        fail("arch = %r has both TPUs and GPUs, whose tags rule each other out; declare a test for each" % (arch,))
    return vendors

def parse_need(gpus, memory, exclusive, vendor, min_capability, arch, tags):
    """Checks the arguments of accelerator_attrs, and fills in what the tags imply.

    Args:
      gpus: as there.
      memory: as there.
      exclusive: as there.
      vendor: as there.
      min_capability: as there.
      arch: as there.
      tags: the test's own.

    Returns:
      A struct of the values, with `settings` for the wrapper.
    """
    if gpus == None:
        gpus = devices_asked(tags)[0] or 1
        if gpus != 1 and exclusive == None and not memory:
            exclusive = True
    if gpus != "all" and (type(gpus) != "int" or gpus < 0):
        fail("gpus = %r is not valid; give a number from 0, or \"all\"" % gpus)
    if exclusive not in (None, True, False):
        fail("exclusive = %r is not valid; give True or False" % exclusive)
    vendor, memory, min_capability = _tidy(vendor), _tidy(memory), _tidy(min_capability)
    if vendor and vendor not in VENDOR_TAGS:
        fail("vendor = %r is not valid; give one of %s" % (vendor, ", ".join(VENDOR_TAGS)))
    archs = {} if arch == None else _archs(arch)
    if exclusive == None and gpus and ("exclusive" in tags or "exclusive-if-local" in tags):
        exclusive = True  # Bazel keeps only its own run's tests away
    settings = {
        "arch": ",".join(sorted(archs)),
        "exclusive": "" if exclusive == None else str(int(exclusive)),
        "gpus": str(gpus),
        "memory": memory,
        "min-capability": min_capability,
        "vendor": vendor,
    }
    return struct(
        archs = archs,
        capability = _capability(min_capability) if min_capability else 0,
        gpus = gpus,
        is_sized = bool(memory or exclusive),
        mebibytes = _mebibytes(memory) if memory else 0,
        settings = {key: value for key, value in settings.items() if value},
        vendor = vendor,
    )

def _makers(need):
    return {maker: None for maker in need.archs.values()}.keys()

def _hardware_tags(need):
    makers = _makers(need)
    maker = need.vendor or ("nvidia" if need.capability else makers[0] if len(makers) == 1 else "")
    hardware = [VENDOR_TAGS.get(maker, "requires-gpu")]
    hardware += ["requires-gpu-sm%d" % need.capability] if need.capability else []
    tags = hardware + ([] if maker == "google" else ["gpu"])
    if need.gpus not in (1, "all"):
        tags += ["%s:%d" % (tag, need.gpus) for tag in hardware]
    return tags + (["multi_gpu", "multiaccelerator"] if need.gpus != 1 else [])

def _unfit_tags(need):
    """Names the devices that will not do, as a tag filter cannot compare. filters.py reads these."""
    archs = [arch for maker in _makers(need) for arch in _KNOWN_ARCHS[maker].split(" ") if arch not in need.archs]
    sizes = ["%dgib" % gib for gib in range(8, 1024, 8) if gib * 1024 < need.mebibytes]
    return ["accelshard:unfit=" + name for name in archs + sizes] if need.gpus else []

def attrs_for(need, env, tags, resource_tag):
    """Adds a need to a test's attributes.

    Args:
      need: what parse_need gave.
      env: the test's own variables.
      tags: its own tags.
      resource_tag: whether a larger test gets one.

    Returns:
      A dict of `env` and `tags`.
    """
    variables = {"ACCELSHARD_" + key.upper().replace("-", "_"): v for key, v in need.settings.items()}

    # `accelshard bazel test` cannot see a variable in an `env` that has a select().
    added = ["accelshard:%s=%s" % setting for setting in need.settings.items()]
    if need.gpus:
        added += _hardware_tags(need) + (resource_tags(need.gpus, need.is_sized) if resource_tag else [])
    return {"env": (env or {}) | variables, "tags": tags + [tag for tag in added if tag not in tags]}

def accelerator_attrs(
        gpus = None,
        memory = None,
        exclusive = None,
        vendor = None,
        min_capability = None,
        arch = None,
        env = None,
        tags = None):
    """States the accelerators that a test needs, for any rule or macro.

    Args:
      gpus: how many devices: a number, or "all". With 0 the test takes no lease. By default, as
        many as its tags ask for, or else 1.
      memory: memory on each device: "10GiB", "512M" or "25%".
      exclusive: whether it needs whole devices. By default, if it has the tag `exclusive` or
        `exclusive-if-local`, or only its tags say that it needs several and it states no memory.
      vendor: "nvidia", "amd", "intel" or "google".
      min_capability: the least NVIDIA compute capability, such as "8.0".
      arch: the architecture that it needs, such as "sm90", or a list of those that will do.
      env: the test's own variables, which are kept.
      tags: the test's own tags, which are kept.

    Returns:
      A dict of the test's `env` and `tags`. A test that needs more than a slot has a resource tag.
    """
    tags = list(tags or [])
    need = parse_need(gpus, memory, exclusive, vendor, min_capability, arch, tags)
    return attrs_for(need, env, tags + _unfit_tags(need), resource_tag = True)
