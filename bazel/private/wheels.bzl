"""The pure-Python packages that accelshard imports, fetched with the user's own pip settings."""

_BUILD = """\
filegroup(
    name = "accelshard_wheels",
    srcs = glob(["*.whl"]),
    visibility = ["//visibility:public"],
)
"""

def _wheels_impl(ctx):
    python = ctx.which("python3")
    if not python:
        fail("accelshard needs python3, with pip, on PATH")

    # For the oldest Python and any platform: a remote worker's may not be this machine's.
    command = [python, "-m", "pip", "download", "--no-deps", "--only-binary=:all:"]
    command += ["--implementation=py", "--platform=any", "--python-version=3.10"]
    result = ctx.execute(command + ["--requirement", ctx.path(ctx.attr._requirements)])
    if result.return_code:
        fail("pip could not fetch accelshard's packages:\n" + result.stderr)
    ctx.file("BUILD.bazel", _BUILD)

wheels = repository_rule(
    implementation = _wheels_impl,
    attrs = {"_requirements": attr.label(default = Label(":requirements.txt"))},
)
