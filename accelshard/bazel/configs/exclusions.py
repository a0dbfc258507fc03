"""The negative patterns by which plain Bazel leaves excluded targets out."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from accelshard.base.errors import Error
from accelshard.bazel.configs.querier import Querier
from accelshard.bazel.driver.targets import set_of
from accelshard.bazel.rcfiles import workspace_root
from accelshard.rules import labels


def negative_patterns(patterns: Sequence[str], querier: Querier) -> list[str]:
    """Negate the patterns. A wildcard is spelled out if it would drop other packages' tests.

    Bazel takes it to cover the test suites in its packages, and with them all that they list.
    """
    wildcards = list(filter(labels.is_wildcard, patterns))
    if wildcards and workspace_root():

        def reach_outside(some: list[str]) -> bool:
            return bool(querier.kinds(f"tests({set_of(some)}) - {set_of([*patterns])}"))

        try:
            doubtful = wildcards if reach_outside(wildcards) else []  # most need one query
            leaking = [each for each in doubtful if reach_outside([each])]
            patterns = [
                piece
                for each in patterns
                for piece in (_without_suites(each, querier) if each in leaking else [each])
            ]
        except Error as error:
            raise Error(
                f"a test_suite in {wildcards[0]} might drop tests of other packages, and Bazel "
                f"could not be asked: {error.cause}",
                f"{error.fix}; or exclude those targets by name",
            ) from None
    return list(dict.fromkeys(f"-{pattern}" for pattern in patterns))


def _without_suites(wildcard: str, querier: Querier) -> Iterator[str]:
    repository = wildcard.partition("//")[0]  # as typed, since canonical names differ by version
    found = querier.kinds(f'kind(" rule$", {set_of([wildcard])})')
    kinds = {f"{repository}//{label.partition('//')[2]}": kind for label, kind in found.items()}
    with_suites = {label.partition(":")[0] for label, kind in kinds.items() if kind == "test_suite"}
    for label, kind in sorted(kinds.items()):
        if (package := label.partition(":")[0]) not in with_suites:
            yield f"{package}:all"
        elif kind != "test_suite":
            yield label
