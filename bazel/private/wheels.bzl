"""The packages that accelshard imports, fetched with the user's own pip settings."""

_BUILD = """\
filegroup(
    name = "accelshard_wheels",
    srcs = glob(["*.whl", "*/psutil/*"]),
    visibility = ["//visibility:public"],
)
"""

def _download(ctx, requirements, platform, folder):
    python = ctx.which("python3")
    if not python:
        fail("accelshard needs python3, with pip, on PATH")

    # For the oldest Python and a stated platform: a remote worker's may not be this machine's.
    command = [python, "-m", "pip", "download", "--no-deps", "--only-binary=:all:"]
    command += ["--platform=" + platform, "--python-version=3.10", "--dest=" + folder]
    command.append("--implementation=" + ("py" if platform == "any" else "cp"))
    result = ctx.execute(command + ["--requirement", requirements])
    if result.return_code:
        fail("pip could not fetch accelshard's packages:\n" + result.stderr)

def _wheels_impl(ctx):
    pure, psutil = ctx.path(ctx.attr._requirements), ctx.path(ctx.attr._psutil)
    markupsafe = ctx.path(ctx.attr._markupsafe)
    _download(ctx, pure, "any", ".")
    _download(ctx, markupsafe, "manylinux2014_x86_64", ".")
    for machine in ("aarch64", "x86_64"):
        _download(ctx, psutil, "manylinux2014_" + machine, machine)

        # Python cannot load compiled code from a zip file.
        ctx.symlink(ctx.path(machine).readdir()[0], machine + ".zip")
        ctx.extract(machine + ".zip", machine)
    ctx.file("BUILD.bazel", _BUILD)

wheels = repository_rule(
    implementation = _wheels_impl,
    attrs = {
        "_markupsafe": attr.label(default = Label(":markupsafe.txt")),
        "_psutil": attr.label(default = Label(":psutil.txt")),
        "_requirements": attr.label(default = Label(":requirements.txt")),
    },
)
