load(":freshness.bzl", "freshness")

# Each *.toml is a link to a place where a configuration file is looked for.
freshness(
    name = "freshness",
    srcs = glob(
        ["*.toml"],
        allow_empty = True,
    ),
    folder = "{folder}",
    path = "{path}",
    program = "{program}",
    python = "{python}",
    tags = ["manual"],
    visibility = ["//visibility:public"],
)
