"""The accelerator_test macro."""

load(":fit.bzl", "compatibility")
load(":need.bzl", "attrs_for", "parse_need")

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
        resource_tag = False,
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
      resource_tag: whether a test that needs more than a slot gets a resource tag, for mixed_gpu.
      **kwargs: passed to `test_rule`.
    """
    tags = list(kwargs.pop("tags", None) or [])
    need = parse_need(gpus, memory, exclusive, vendor, min_capability, arch, tags)
    kwargs |= attrs_for(need, kwargs.get("env"), tags, resource_tag)
    if need.gpus:
        kwargs["target_compatible_with"] = (kwargs.get("target_compatible_with") or []) + compatibility(
            name,
            gpus = 2 if need.gpus == "all" else need.gpus,
            vendor = need.vendor,
            capability = need.capability,
            archs = need.archs.keys(),
            mebibytes = need.mebibytes,
        )
        pool = single_gpu_pool if need.gpus == 1 else multi_gpu_pool
        if pool:
            kwargs["exec_properties"] = {pool_property: pool} | (kwargs.get("exec_properties") or {})
    test_rule(name = name, **kwargs)
