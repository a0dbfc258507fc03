"""A test rule for scripts, so that this workspace needs no rule set. Yours would be py_test."""

def _script_test_impl(ctx):
    executable = ctx.actions.declare_file(ctx.label.name)
    ctx.actions.symlink(output = executable, target_file = ctx.file.src, is_executable = True)
    return [
        DefaultInfo(executable = executable, runfiles = ctx.runfiles(ctx.files.data)),
        coverage_common.instrumented_files_info(ctx),
        RunEnvironmentInfo(environment = ctx.attr.env),
    ]

script_test = rule(
    implementation = _script_test_impl,
    test = True,
    attrs = {
        "data": attr.label_list(allow_files = True),
        "env": attr.string_dict(),
        "src": attr.label(allow_single_file = True),
    },
)
