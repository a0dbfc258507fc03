"""An executable that runs accelshard from runfiles, on the system's python3."""

def _launcher_impl(ctx):
    def runfiles_path(file):
        return ctx.workspace_name + "/" + file.short_path

    main = [file for file in ctx.files.package if file.basename == "__main__.py"][0]
    wheels = [runfiles_path(file) for file in ctx.files.wheels if file.extension == "whl"]
    unpacked = wheels[0].rsplit("/", 1)[0] + "/{machine}"
    paths = [runfiles_path(main).rsplit("/", 2)[0], unpacked] + wheels
    executable = ctx.actions.declare_file(ctx.label.name)
    ctx.actions.expand_template(
        template = ctx.file._template,
        output = executable,
        substitutions = {"{paths}": ":".join(paths)},
        is_executable = True,
    )
    runfiles = ctx.runfiles(files = ctx.files.package + ctx.files.wheels)
    return [DefaultInfo(executable = executable, runfiles = runfiles)]

launcher = rule(
    implementation = _launcher_impl,
    executable = True,
    attrs = {
        "package": attr.label(mandatory = True),
        "wheels": attr.label(mandatory = True),
        "_template": attr.label(default = ":launcher.py", allow_single_file = True),
    },
)
