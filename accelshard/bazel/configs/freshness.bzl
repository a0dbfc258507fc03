"""An aspect that fails a run whose config is stale against accelshard.toml, even if all is cached.

Analysis cannot read a file, so each test asks for one action, which runs freshness.py.
"""

_MAIN = """\
import sys
sys.path[:0] = sys.argv.pop(1).split(":")
from accelshard.bazel.configs.freshness import main
main(*sys.argv[1:])"""

def _freshness_impl(ctx):
    if "accelshard_digest" not in ctx.var:  # it is being built by a wildcard, with no config
        return []
    passed = ctx.actions.declare_file(ctx.label.name)
    generated = [ctx.var["accelshard_digest"], ctx.var["accelshard_recipe"]]
    ctx.actions.run(
        executable = ctx.attr.python,
        arguments = ["-I", "-B", "-c", _MAIN, ctx.attr.path, ctx.attr.folder, ctx.attr.program, passed.path] + generated,
        inputs = ctx.files.srcs,
        outputs = [passed],
        mnemonic = "AccelshardCheck",
        progress_message = "Checking the generated config against accelshard.toml",
        execution_requirements = {"local": "", "no-cache": ""},
    )
    return [DefaultInfo(files = depset([passed]))]

freshness = rule(
    implementation = _freshness_impl,
    attrs = {
        "folder": attr.string(doc = "Where in the workspace the search for a configuration file starts."),
        "path": attr.string(doc = "Where Python finds accelshard."),
        "program": attr.string(doc = "How the user calls accelshard."),
        "python": attr.string(),
        "srcs": attr.label_list(allow_files = True, doc = "A change to these reruns the check."),
    },
)

def _aspect_impl(_, ctx):
    return [OutputGroupInfo(_accelshard = ctx.attr._freshness[DefaultInfo].files)]

def _aspect():
    return aspect(_aspect_impl, attrs = {"_freshness": attr.label(default = Label(":freshness"))})

# Bazel refuses an aspect that is named twice, and a command may have two configs.
cpu = _aspect()
mixed_gpu = _aspect()
multi_gpu = _aspect()
single_gpu = _aspect()
