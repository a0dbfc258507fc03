"""Case exclusions, in each test framework's own channel.

The wrapper cannot tell which framework a test uses, so it offers them all. It never writes
TESTBRIDGE_TEST_ONLY: plain absltest reads a negative filter there as "run nothing", and passes.
"""

from accelshard.rules.globs import glob_regex
from accelshard.rules.rules import Exclusion

_OVERRIDING_FLAGS = ("--gtest_filter", "--exclude_test_targets")


def exclusion_variables(exclusions: list[Exclusion], environ: dict[str, str]) -> dict[str, str]:
    cases = list(dict.fromkeys(case for exclusion in exclusions for case in exclusion.cases))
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
    lines = [f"exclusion offered: {', '.join(rule.cases)} ({rule.reason})" for rule in exclusions]
    lines.append("googletest, JAX's loader and pytest honour exclusions; plain absltest cannot")
    flags = {argument.partition("=")[0] for argument in command[1:]}
    return lines + [
        f"warning: the test's {flag} argument overrides these exclusions; use --test_filter"
        for flag in _OVERRIDING_FLAGS
        if flag in flags
    ]
