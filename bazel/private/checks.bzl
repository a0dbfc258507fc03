"""The repository that holds the generated configs' checks. Without the module, checks.py writes it."""

def _source(name):
    return Label("//:accelshard/bazel/configs/" + name)

def _checks_impl(ctx):
    python = ctx.which("python3")
    if not python:
        fail("accelshard needs python3 on PATH")
    path = [ctx.path(Label("//:MODULE.bazel")).dirname]
    if ctx.execute([python, "-I", "-c", "import tomllib"]).return_code:  # before Python 3.11
        wheels = ctx.path(Label("@accelshard_wheels//:BUILD.bazel")).dirname.readdir()
        path += [wheel for wheel in wheels if wheel.basename.startswith("tomli-")]

    for name in ("counts.bzl", "freshness.bzl", "tags.bzl"):
        ctx.symlink(_source(name), name)
    folder = ctx.getenv("ACCELSHARD_FOLDER", ".")
    parts = str(ctx.workspace_root.get_child(folder)).split("/")
    for depth in range(len(parts)):
        for name in ("accelshard.toml", "pyproject.toml"):
            ctx.symlink("/".join(parts[:depth + 1] + [name]), "%d-%s" % (depth, name))
    values = {
        "{folder}": folder,
        "{path}": ":".join([str(each) for each in path]),
        "{program}": "bazel run @accelshard --",
        "{python}": str(python),
    }
    escaped = {key: text.replace("\\", "\\\\").replace('"', '\\"') for key, text in values.items()}
    ctx.template("BUILD.bazel", _source("checks.BUILD"), escaped, executable = False)

checks = repository_rule(implementation = _checks_impl, local = True)
