"""Whether the devices that a generated config describes can serve a need.

A tag filter cannot compare sizes. This can, and Bazel then reports the test as skipped.
"""

def _fit_impl(ctx):
    described = ctx.var.get("accelshard_devices")
    archs = ctx.var.get("accelshard_archs", "").split(",")
    suited = 0
    for place, device in enumerate((described or "").split(",")):
        if "/" in device:
            vendor, capability, mebibytes = device.split("/")
            arch = "sm" + capability if int(capability) else "".join(archs[place:place + 1])
            large_enough = not int(mebibytes) or int(mebibytes) >= ctx.attr.mebibytes
            right_arch = not (arch and ctx.attr.archs) or arch in ctx.attr.archs
            if ctx.attr.vendor in ("", vendor) and int(capability) >= ctx.attr.capability and large_enough and right_arch:
                suited += 1

    # With no such config in use, the wrapper is the judge.
    fits = described == None or suited >= ctx.attr.gpus
    return [config_common.FeatureFlagInfo(value = "yes" if fits else "no")]

_fit = rule(
    implementation = _fit_impl,
    attrs = {
        "archs": attr.string_list(),
        "capability": attr.int(),
        "gpus": attr.int(),
        "mebibytes": attr.int(),
        "vendor": attr.string(),
    },
)

def compatibility(name, **need):
    """Declares the targets that judge a need.

    Args:
      name: the test's name.
      **need: `gpus`, `vendor`, `capability`, `archs` and `mebibytes`.

    Returns:
      A value to add to the test's `target_compatible_with`.
    """
    hidden = {"tags": ["manual"], "visibility": ["//visibility:private"]}
    _fit(name = name + ".fit", **(need | hidden))
    native.config_setting(name = name + ".fits", flag_values = {name + ".fit": "yes"}, **hidden)
    return select({
        ":" + name + ".fits": [],
        "//conditions:default": [Label(":other_accelerators")],
    })
