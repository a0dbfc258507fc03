"""Passes case exclusions to each test framework, in the variable that it reads.

The wrapper cannot tell which framework a test uses, so it offers them all. It never writes
TESTBRIDGE_TEST_ONLY: plain absltest reads a negative filter there as "run nothing", and passes.
"""

from accelshard.base.errors import counted
from accelshard.rules import Exclusion, is_node_id
from accelshard.rules.globs import glob_regex

_OVERRIDING_FLAGS = ("--gtest_filter", "--exclude_test_targets")
_MOST_SHOWN = 3


def exclusion_variables(exclusions: list[Exclusion], environ: dict[str, str]) -> dict[str, str]:
    every = dict.fromkeys(case for exclusion in exclusions for case in exclusion.cases)
    if not (cases := [case for case in every if not is_node_id(case)]):
        return {}
    # GTEST_FILTER hides --test_filter from googletest, so it has to carry both.
    users_filter = environ.get("GTEST_FILTER") or environ.get("TESTBRIDGE_TEST_ONLY", "")
    selected, _, dropped = users_filter.partition("-")
    ours = [case.replace(":", "?") for case in cases]
    # The user's expression comes first and stays bare, for it may begin with flags.
    expressions = [environ.get("JAX_EXCLUDE_TEST_TARGETS"), *map(glob_regex, cases)]
    return {
        "GTEST_FILTER": f"{selected or '*'}-{':'.join(filter(None, [dropped, *ours]))}",
        "JAX_EXCLUDE_TEST_TARGETS": "|".join(filter(None, expressions)),
    }


def describe_offer(exclusions: list[Exclusion], command: list[str]) -> list[str]:
    shown = exclusions[:_MOST_SHOWN]
    lines = [f"exclusion offered: {', '.join(r.cases[:_MOST_SHOWN])} ({r.reason})" for r in shown]
    cases = [case for rule in exclusions for case in rule.cases]
    if unshown := len(cases) - sum(len(rule.cases[:_MOST_SHOWN]) for rule in shown):
        lines.append(f"{counted(unshown, 'more exclusion')} offered; see `accelshard exclusions`")
    if any(map(is_node_id, cases)):
        lines.append("only pytest, with accelshard's plugin, can apply those that are node ids")
    if not all(map(is_node_id, cases)):
        lines.append(
            "googletest, JAX's loader and pytest with accelshard's plugin can apply them; "
            "plain absltest cannot"
        )
    flags = {argument.partition("=")[0] for argument in command[1:]}
    return lines + [
        f"warning: the test's {flag} argument overrides these exclusions; use --test_filter"
        for flag in _OVERRIDING_FLAGS
        if flag in flags
    ]
