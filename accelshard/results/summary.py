"""The lines that count and describe a run's tests. There is no I/O here."""

from __future__ import annotations

from accelshard.base.errors import counted, printable, some
from accelshard.memory import advice
from accelshard.pool.fit import HARDWARE
from accelshard.results import failures
from accelshard.results.job import Job
from accelshard.results.journal import BAZEL_DRIVER, PYTEST_DRIVER, SHARDS, Journal, Remark
from accelshard.results.outcome import PASSED, SKIPPED, TIMEOUT, Outcome

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

_NOT_RUN, _PASSED_ON_RETRY = "not run", "passed on retry"
LATER = "passed on a later attempt"


def counts(jobs: list[Job]) -> Iterator[str]:
    """Give the closing lines. pytest counts its own cases, so only what it cannot know is added."""
    journals = [journal for job in jobs for journal in (*job.pytests, job.command)]
    yield from (remark.text for journal in journals for remark in journal.entries(Remark))
    for job in jobs:
        for pytest in job.pytests if job.header.writer == PYTEST_DRIVER else ():
            yield from failures.by_device(pytest)
            yield from failures.gathering(pytest)
            finished = pytest.retried & pytest.finished
            if mended := [test for test in finished if pytest.results[test].result == PASSED]:
                yield f"{LATER}: {some(sorted(mended))}"
        if job.header.writer == BAZEL_DRIVER:
            yield from failures.gathering(job.command)
    pytests = [pytest for job in jobs for pytest in job.pytests if not pytest.header.require_all]
    entries = [entry for pytest in pytests for entry in pytest.left_out]
    if lacking := {test for entry in entries if entry.cause == HARDWARE for test in entry.tests}:
        cases = lacking.union(*(pytest.selected or () for pytest in pytests))
        yield (
            f"{counted(len(cases), 'case')}: {len(lacking)} skipped for lack of hardware; "
            "--require-all would fail the run"
        )
    if shards := [job for job in jobs if job.header.writer == SHARDS]:
        passed, stopped = sum(not s.problem for s in shards), sum(s.was_stopped for s in shards)
        text = f"{passed} passed, {len(shards) - passed - stopped} failed"
        yield f"{counted(len(shards), 'shard')}: {text}" + f", {stopped} stopped" * bool(stopped)
    yield from (_count_targets(job.command) for job in jobs if job.header.writer == BAZEL_DRIVER)


def _words(journal: Journal) -> dict[str, str]:
    """Give the result of each test that was not left out, in the order of the selection."""
    left_out = journal.tests_left_out
    words = {test: _NOT_RUN for test in journal.selected or () if test not in left_out}
    for test in words.keys() & journal.finished:
        outcome = journal.results[test]
        is_retried = outcome.result == PASSED and outcome.is_retry
        words[test] = _PASSED_ON_RETRY if is_retried else outcome.result
    return words


def _count_targets(journal: Journal) -> str:
    numbers: dict[str, int] = {}
    for word in _words(journal).values():
        word = "timed out" if word == TIMEOUT else word.replace("_", " ")
        numbers[word] = numbers.get(word, 0) + 1
    if left_out := sum(len(entry.tests) for entry in journal.left_out):
        numbers["left out"] = left_out
    total = counted(sum(numbers.values()), "test")
    parts = ", ".join(f"{number} {word}" for word, number in numbers.items())
    return f"{total}: {parts}" if parts else total


def describe_targets(journal: Journal, *, only_failures: bool) -> Iterator[str]:
    """Give each Bazel test's own time, without the wait that Bazel counts, and its memory."""
    attempts: dict[str, list[Outcome]] = {}
    for outcome in journal.attempts:
        attempts.setdefault(outcome.test, []).append(outcome)
    words = _words(journal)
    ran = [test for test, word in words.items() if word not in (SKIPPED, _NOT_RUN)]
    failed = journal.failures
    passed = [] if only_failures else [t for t in ran if t in attempts and t not in failed]
    for test in passed + [test for test in ran if test in failed]:
        its = attempts.get(test, [])
        line = f"{words[test].upper()} {test}{_times(its)}"
        if test in failed and its:
            line += f", on {failures.place_of([o for o in its if o.has_failed] or its, journal)}"
        yield line
    if skipped := [test for test, word in words.items() if word == SKIPPED]:
        yield f"Bazel skipped {some(skipped)}: incompatible with the platform"
    for test, word in words.items():
        # Of a test's attempts and runs, the one that took most speaks for its size.
        by_peak = sorted(attempts.get(test, []), key=lambda each: each.peak)
        sizes = [outcome.size_note for outcome in by_peak if outcome.size_note]
        blames = dict.fromkeys(outcome.blame for outcome in by_peak if outcome.blame)
        said = [advice.first_said(printable(each.shortage)) for each in by_peak if each.shortage]
        retried = [*said[:1], advice.RETRIED] if word == _PASSED_ON_RETRY else []
        yield from (f"{test} {note}" for note in [*sizes[-1:], *blames, *retried])


def _times(outcomes: list[Outcome]) -> str:
    if not outcomes:
        return ""
    longest = max(outcomes, key=lambda outcome: outcome.seconds)
    text = f" in {longest.seconds:.1f} s"
    if len(outcomes) > 1:
        text += f", the longest of {len(outcomes)} runs"
    if longest.waited >= 0.5:
        text += f" (and waited {longest.waited:.1f} s)"
    return text
