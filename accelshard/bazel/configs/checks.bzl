"""What a generated config checks in each `bazel test`, whether or not the tests are cached.

The wrapper sees no tags, and inside a test it reads no accelshard.toml. So an aspect refuses a test
that would get too few devices, and an action refuses a stale config. See checks.py for the flags.
"""

load(":tags.bzl", "devices_asked")

_COUNT = "ACCELSHARD_GPUS"

_TOO_FEW = """

accelshard: {label} is tagged {tag}, but --config={config} would give it {gets}.
{fix}
If it is only being built, under --nobuild_tests_only, add -{tag} to --build_tag_filters.
"""
_FOR_MIXED = """\
State its need with accelerator_attrs, or run it with --config=multi_gpu or `accelshard bazel test`."""
_FOR_OTHERS = """\
A --test_tag_filters of yours replaces the config's: give those tags to `accelshard bazelrc --tags`.
If you gave none, leave it out with `accelshard bazelrc --tags=-{tag}`, or use `accelshard bazel test`."""
_MAY_WAIT = """\
accelshard: warning: {label} needs more than a slot but has no resource tag, so tests may wait on \
Bazel's clock; state its need with accelerator_attrs, or give accelerator_test resource_tag = True"""

def _matches(glob, text):
    pieces = glob.split("*")
    if len(pieces) == 1 or not text.startswith(pieces[0]):
        return glob == text
    rest = text.removeprefix(pieces[0])
    for piece in pieces[1:-1]:
        if piece not in rest:
            return False
        rest = rest[rest.index(piece) + len(piece):]
    return rest.endswith(pieces[-1])

def _stated_by_rules(ctx):
    """Gives the variables that stand for the [[need]]s that cover the test."""
    module = ctx.label.workspace_name.replace("~", "+").rstrip("+").rpartition("+")[2]
    name = "%s//%s:%s" % (module, ctx.label.package, ctx.label.name)
    entries = [word.split("=", 2) for word in ctx.var.get("accelshard_needs", "").split(" ") if word]
    return {variable: value for variable, value, glob in entries if _matches(glob, name)}

def _given(variables):
    tidied = {name: value.strip().lower() for name, value in variables.items() if name.startswith("ACCELSHARD_")}
    return {name: value for name, value in tidied.items() if value}

def _is_larger(stated):
    is_whole = stated.get("ACCELSHARD_EXCLUSIVE", "0") not in ("0", "false", "no", "off")
    count = stated.get(_COUNT, "1")
    return count != "0" and (count != "1" or is_whole or "ACCELSHARD_MEMORY" in stated)

def _check(target, ctx, config, runs):
    tags = ctx.rule.attr.tags
    label = str(ctx.label) if ctx.label.workspace_name else str(ctx.label).lstrip("@")
    own = _given(target[RunEnvironmentInfo].environment) if RunEnvironmentInfo in target else {}
    stated = _stated_by_rules(ctx) | own
    is_weighted = any([tag.startswith("resources:accelshard_") for tag in tags])
    if config == "mixed_gpu" and _is_larger(stated) and not is_weighted:
        print(_MAY_WAIT.format(label = label))  # buildifier: disable=print

    by_config = {"cpu": "0", "multi_gpu": "all"}.get(config, "1")
    is_runs = _COUNT in runs and _COUNT not in own
    count = runs[_COUNT] if is_runs else stated.get(_COUNT, by_config)

    # A number for this very test overrules its tags, and so does 0 for the whole run.
    is_meant = count == "0" if is_runs else _COUNT in stated
    if count != "all" and (is_meant or not count.isdigit()):
        return
    gets = int(ctx.var["accelshard_width"] if count == "all" else count)
    asked, tag = devices_asked(tags)
    if gets < (2 if asked == "all" else asked):
        fail(_TOO_FEW.format(
            label = label,
            tag = tag,
            config = config,
            gets = "1 device" if gets == 1 else "%d devices" % gets,
            fix = _FOR_MIXED if config == "mixed_gpu" and _COUNT not in stated else _FOR_OTHERS.format(tag = tag),
        ))

def _checks_impl(target, ctx):
    runs = _given(ctx.configuration.default_shell_env | ctx.configuration.test_env)
    config = runs.get("ACCELSHARD_CONFIG")
    if config and ctx.rule.kind.endswith("_test"):
        _check(target, ctx, config, runs)
    return [OutputGroupInfo(_accelshard = ctx.attr._freshness[DefaultInfo].files)]

def _checks():
    return aspect(_checks_impl, attrs = {"_freshness": attr.label(default = Label(":freshness"))})

# Bazel refuses an aspect that is named twice, and a later config may replace an earlier one.
cpu = _checks()
mixed_gpu = _checks()
multi_gpu = _checks()
single_gpu = _checks()

_MAIN = """\
import sys
sys.path[:0] = sys.argv.pop(1).split(":")
from accelshard.bazel.configs.freshness import main
main(*sys.argv[1:])"""

def _freshness_impl(ctx):
    if "accelshard_digest" not in ctx.var:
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
        "folder": attr.string(doc = "Where the search for a configuration file starts."),
        "path": attr.string(doc = "Where Python finds accelshard."),
        "program": attr.string(doc = "How the user calls accelshard."),
        "python": attr.string(),
        "srcs": attr.label_list(allow_files = True, doc = "A change to these reruns the check."),
    },
)
