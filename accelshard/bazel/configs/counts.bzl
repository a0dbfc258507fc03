"""An aspect that refuses a test to which a config would give fewer devices than its tags ask for.

The wrapper cannot see tags, and is not run for a cached test. The aspect depends on no target, so
that it fails before the test can start. checks.py has the flags that it reads.
"""

load(":tags.bzl", "devices_asked", "resource_tags")

_COUNT = "ACCELSHARD_GPUS"

_TOO_FEW = """

accelshard: {label} is tagged {tag}, but --config={config} would give it {gets}.
{fix}
If it is only being built, under --nobuild_tests_only, add -{tag} to --build_tag_filters.
"""
_LEAVE_OUT = """\
A --test_tag_filters of yours replaces the config's: give those tags to `accelshard bazelrc --tags`.
If you gave none, leave it out with `accelshard bazelrc --tags=-{tag}`, or use `accelshard bazel test`."""
_STATE_IT = "State its need with accelerator_attrs, or use --config=multi_gpu or `accelshard bazel test`."
_UNSET = "Take ACCELSHARD_GPUS out of --test_env, and do not set it for `accelshard bazelrc`."
_MAY_WAIT = """\
accelshard: warning: {label} needs more than its resource tag, if any, accounts for, so tests may wait \
on Bazel's clock; state its need with accelerator_attrs, or add the tag resources:accelshard_host:1"""

def _matches(glob, text):
    pieces = glob.split("*")
    if not text.startswith(pieces[0]):
        return False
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

    # There may be thousands of names, and to search their text is much faster than a loop.
    before_name = ctx.var["accelshard_named_needs"].split("=%s " % name)[:-1]
    entries = [text.rpartition(" ")[2].split("=") for text in before_name]
    globs = [word.split("=", 3) for word in ctx.var["accelshard_glob_needs"].split(" ")[:-1]]
    entries += [entry[:3] for entry in globs if _matches(entry[3], name)]
    return {variable: value for _, variable, value in sorted(entries, key = lambda entry: int(entry[0]))}

def _given(variables):
    tidied = {name: value.strip().lower() for name, value in variables.items() if name.startswith("ACCELSHARD_")}
    return {name: value for name, value in tidied.items() if value}

def _own_variables(target, ctx):
    if RunEnvironmentInfo in target:
        return _given(target[RunEnvironmentInfo].environment)
    return _given(getattr(ctx.rule.attr, "env", {}))  # as in Bazel 7's sh_test

def _may_wait(stated, tags):
    """Says whether a test takes more room than Bazel keeps for it."""
    count = stated.get(_COUNT, "1")
    if "resources:accelshard_host:1" in tags or not (count == "all" or count.isdigit()):
        return False
    is_whole = stated.get("ACCELSHARD_EXCLUSIVE", "0") not in ("0", "false", "no", "off")
    due = resource_tags(count if count == "all" else int(count), is_whole or "ACCELSHARD_MEMORY" in stated)
    return any([tag not in tags for tag in due])

def _check(target, ctx, config, count_for_run):
    tags, width = ctx.rule.attr.tags, int(ctx.var["accelshard_width"])
    label = str(ctx.label) if ctx.label.workspace_name else str(ctx.label).lstrip("@")
    own = _own_variables(target, ctx)
    stated = _stated_by_rules(ctx) | own
    if config == "mixed_gpu" and _may_wait(stated, tags):
        print(_MAY_WAIT.format(label = label))  # buildifier: disable=print

    # In the wrapper's order. A number for this very test overrules its tags, as does 0 for the run.
    asked, tag = devices_asked(tags)
    least = 2 if asked == "all" else asked
    if count_for_run and _COUNT not in own:
        count, overrules, fix = count_for_run, count_for_run == "0", _UNSET
    elif _COUNT in stated:
        count, overrules, fix = stated[_COUNT], stated[_COUNT] != "all", _LEAVE_OUT
    else:
        count, overrules = {"cpu": "0", "multi_gpu": "all"}.get(config, "1"), False
        fix = _STATE_IT if config == "mixed_gpu" and least <= width else _LEAVE_OUT
    if overrules or not (count == "all" or count.isdigit()):  # the wrapper refuses a bad value
        return
    gets = width if count == "all" else int(count)
    if gets < least:
        devices = "1 device" if gets == 1 else "%d devices" % gets
        fail(_TOO_FEW.format(label = label, tag = tag, config = config, gets = devices, fix = fix.format(tag = tag)))

def _aspect_impl(target, ctx):
    # These lack a variable that --test_env passes by name alone.
    for_run = _given(ctx.configuration.default_shell_env | ctx.configuration.test_env)
    config = for_run.get("ACCELSHARD_CONFIG")
    if config and ctx.rule.kind.endswith("_test"):
        _check(target, ctx, config, for_run.get(_COUNT))
    return []

# Bazel refuses an aspect that is named twice, and a command may have two configs.
cpu = aspect(_aspect_impl)
mixed_gpu = aspect(_aspect_impl)
multi_gpu = aspect(_aspect_impl)
single_gpu = aspect(_aspect_impl)
