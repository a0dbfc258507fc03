"""The accelerator_test macro."""

load(":fit.bzl", "compatibility")

_VENDOR_TAGS = {
    "amd": "requires-gpu-amd",
    "google": "requires-tpu",
    "intel": "requires-gpu-intel",
    "nvidia": "requires-gpu-nvidia",
}
_COUNTED_TAGS = _VENDOR_TAGS.values() + ["requires-gpu", "requires-gpu-cuda", "requires-gpu-rocm"]
_MULTI_GPU_TAGS = ["multi_gpu", "multiaccelerator", "multiaccelerator-only"]
_MIB = 1024 * 1024
_HEX = "0123456789abcdef"
_LETTERS = "abcdefghijklmnopqrstuvwxyz"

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

def _count_in(tags):
    """Gives the number of devices that hardware tags ask for, as needs/tags.py reads them."""
    most = 1
    for tag in tags:
        base, _, count = tag.partition(":")
        level = base.removeprefix("requires-gpu-sm").removesuffix("-only").removesuffix("-full")
        is_for_level = base.startswith("requires-gpu-sm") and level.isdigit()
        if (base in _COUNTED_TAGS or is_for_level) and count.isdigit():
            most = max(most, int(count))
    return "all" if most == 1 and any([tag in _MULTI_GPU_TAGS for tag in tags]) else most

def accelerator_test(
        test_rule,
        name,
        gpus = None,
        memory = None,
        exclusive = None,
        vendor = None,
        min_capability = None,
        single_gpu_pool = None,
        multi_gpu_pool = None,
        pool_property = "test.Pool",
        arch = None,
        **kwargs):
    """Declares a test of any rule, with the accelerators that it needs.

    Args:
      test_rule: the rule or macro to call, such as `py_test`. It must have an `env` attribute.
      name: the test's name.
      gpus: how many devices: a number, or "all". With 0 the test takes no lease. By default, as
        many as its tags ask for, or else 1.
      memory: memory on each device: "10GiB", "512M" or "25%".
      exclusive: whether it needs whole devices. By default, if it has the tag `exclusive` or
        `exclusive-if-local`, or only its tags say that it needs several and it states no memory.
      vendor: "nvidia", "amd", "intel" or "google".
      min_capability: the least NVIDIA compute capability, such as "8.0".
      single_gpu_pool: the remote pool, if the test needs one device.
      multi_gpu_pool: the remote pool, if it needs several.
      pool_property: the key of `exec_properties` by which the remote service routes.
      arch: the architecture that it needs, such as "sm90", or a list of those that will do.
      **kwargs: passed to `test_rule`.
    """
    own_tags = kwargs.pop("tags", None) or []
    if gpus == None:
        gpus = _count_in(own_tags)
        if gpus != 1 and exclusive == None and not memory:
            exclusive = True
    if gpus != "all" and (type(gpus) != "int" or gpus < 0):
        fail("gpus = %r is not valid; give a number from 0, or \"all\"" % gpus)
    if exclusive not in (None, True, False):
        fail("exclusive = %r is not valid; give True or False" % exclusive)
    vendor, memory, min_capability = _tidy(vendor), _tidy(memory), _tidy(min_capability)
    if vendor and vendor not in _VENDOR_TAGS:
        fail("vendor = %r is not valid; give one of %s" % (vendor, ", ".join(_VENDOR_TAGS)))
    capability = _capability(min_capability) if min_capability else 0
    archs = {} if arch == None else _archs(arch)
    makers = {maker: None for maker in archs.values()}.keys()
    maker = vendor or ("nvidia" if capability else makers[0] if len(makers) == 1 else "")
    several = gpus == "all" or gpus > 1
    if exclusive == None and gpus and ("exclusive" in own_tags or "exclusive-if-local" in own_tags):
        exclusive = True  # Bazel keeps only its own run's tests away

    settings = {
        "arch": ",".join(sorted(archs)),
        "exclusive": "" if exclusive == None else str(int(exclusive)),
        "gpus": str(gpus),
        "memory": memory,
        "min-capability": min_capability,
        "vendor": vendor,
    }
    settings = {key: value for key, value in settings.items() if value}
    variables = {"ACCELSHARD_" + key.upper().replace("-", "_"): v for key, v in settings.items()}
    kwargs["env"] = (kwargs.get("env") or {}) | variables

    # `accelshard bazel test` is told a test's tags, but not its variables.
    tags = ["accelshard:%s=%s" % setting for setting in settings.items()]
    if gpus:
        hardware = [_VENDOR_TAGS.get(maker, "requires-gpu")]
        hardware += ["requires-gpu-sm%d" % capability] if capability else []
        tags += hardware + ([] if maker == "google" else ["gpu"])
        tags += ["%s:%d" % (tag, gpus) for tag in hardware] if several and gpus != "all" else []
        tags += ["multi_gpu", "multiaccelerator"] if several else []
        kwargs["target_compatible_with"] = (kwargs.get("target_compatible_with") or []) + compatibility(
            name,
            gpus = 2 if gpus == "all" else gpus,
            vendor = vendor,
            capability = capability,
            archs = archs.keys(),
            mebibytes = _mebibytes(memory) if memory else 0,
        )
        pool = multi_gpu_pool if several else single_gpu_pool
        if pool:
            kwargs["exec_properties"] = {pool_property: pool} | (kwargs.get("exec_properties") or {})
    test_rule(name = name, tags = own_tags + [tag for tag in tags if tag not in own_tags], **kwargs)
