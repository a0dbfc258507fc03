"""The verdict of `accelshard merge`. There is no I/O here."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator

from accelshard.base.errors import TESTS_FAILED, counted, some
from accelshard.results.job_faults import JobFaults
from accelshard.results.journal import BAZEL_DRIVER, Problem
from accelshard.results.merged import MOST_NAMED, Merged, MergedCase
from accelshard.results.outcome import EXPECTED_FAILURE, FLAKY, PASSED, TIMEOUT
from accelshard.results.sessions import Session
from accelshard.results.summary import LATER
from accelshard.results.verdict import Verdict

_LACKING = "left out for lack of hardware"


def problems_of(merged: Merged, require_all: bool) -> list[Problem]:
    """List the reasons to fail, but for the failures of cases."""
    if mismatches := list(_mismatches(merged.sessions)):
        return mismatches  # which would be the cause of most others
    faults = JobFaults(merged)
    gaps = list(faults.gaps())
    problems = [*gaps, *faults.failures(), *merged.problems(has_every_shard=not gaps)]
    for reason, names in _lacking(merged).items() if require_all else ():
        text = f"--require-all is set, and no host could serve {some(names, MOST_NAMED)}: {reason}"
        problems.append(Problem(text=text))
    return list(dict.fromkeys(problems))


def _mismatches(sessions: list[Session]) -> Iterator[Problem]:
    firsts: dict[int, Session] = {}
    differences: dict[str, tuple[Session, Session]] = {}
    for session in sessions:
        if session.origin and not session.is_retry:
            first = firsts.setdefault(session.turn, session)
            if first.origin and (difference := first.origin.difference(session.origin)):
                differences.setdefault(difference, (first, session))
    for difference, (one, other) in differences.items():
        yield Problem(
            text=f"{one.job} and {other.job} ran {difference}; keep only one run's journals in the "
            f"folder, by removing {one.job.path} or {other.job.path} and their like"
        )


def _lacking(merged: Merged) -> dict[str, list[str]]:
    by_reason = defaultdict(list)
    for key, case in merged.cases.items():
        if case.standing.lack and not case.standing.outcome.has_failed:
            by_reason[case.standing.lack].append(key.test)
    return {reason: sorted(names) for reason, names in by_reason.items()}


def word_for(case: MergedCase) -> str:
    standing, outcome = case.standing, case.standing.outcome
    if standing.left_out and standing.lack and not outcome.has_failed:
        return _LACKING
    if (
        outcome.result == FLAKY
        or case.earlier_failures
        or (outcome.is_retry and standing.has_passed)
    ):
        return LATER
    if outcome.message == EXPECTED_FAILURE:
        return "xfailed"
    return "timed out" if outcome.result == TIMEOUT else outcome.result.replace("_", " ")


def merged_verdict(merged: Merged, problems: list[Problem], require_all: bool) -> Verdict:
    names: dict[str, list[str]] = defaultdict(list)
    for key, case in merged.cases.items():
        names[word_for(case)].append(key.test)
    lines = [f"error: {problem.text}" for problem in problems]
    if later := sorted(names.get(LATER, ())):
        lines.append(f"{LATER}: {some(later)}")
    for reason, lacking in () if require_all else _lacking(merged).items():
        lines.append(
            f"no host could serve {some(lacking, MOST_NAMED)}: {reason}; "
            "--require-all would fail the merge"
        )
    numbers = Counter({word: len(its) for word, its in names.items()})
    numbers.update(["not run"] * len(merged.unrun))
    words = sorted(numbers, key=lambda word: (word != PASSED, word))
    noun = "test" if merged.jobs[0].header.writer == BAZEL_DRIVER else "case"
    hosts = counted(len({job.header.host for job in merged.jobs}), "host")
    total = f"{counted(numbers.total(), noun)} from {counted(len(merged.jobs), 'job')} on {hosts}"
    lines.append(total + ": " * bool(words) + ", ".join(f"{numbers[w]} {w}" for w in words))
    has_failed = any(case.standing.outcome.has_failed for case in merged.cases.values())
    statuses = [TESTS_FAILED] * has_failed + sorted(problem.status for problem in problems)
    return Verdict(status=next(iter(statuses), 0), lines=tuple(lines))
