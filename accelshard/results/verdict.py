"""Turns a run's journals into its exit status and closing lines, for every front end."""

from __future__ import annotations

from accelshard.base.errors import FAILED, TESTS_FAILED, say, some
from accelshard.base.record import Record
from accelshard.pool.fit import HARDWARE, fails_the_run
from accelshard.results import summary
from accelshard.results.job import IGNORES_SHARDING, Job
from accelshard.results.journal import PYTEST_DRIVER, Journal, Problem
from accelshard.results.outcome import SKIPPED

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator


class Verdict(Record):
    status: int = 0  # negative: the signal that killed the command
    lines: tuple[str, ...] = ()

    def announce(self) -> int:
        """Print the closing lines, and give the status."""
        for line in self.lines:
            say(line)
        return self.status


def verdict(jobs: list[Job]) -> Verdict:
    """Judge a run, with no I/O. A command's failure stands, and a pass must account for all."""
    problems = [problem for job in jobs for problem in _problems_of(job)]
    problems += _left_out(jobs)
    if len(jobs) > 1 and not any(job.problem for job in jobs):
        from accelshard.results.merged import Merged

        problems += Merged(jobs).problems()
    statuses = [
        *(FAILED if job.status is None else job.status for job in jobs if _has_failed(job)),
        *sorted(problem.status for problem in problems),
        *(job.status or 0 for job in jobs if not job.was_stopped),
    ]
    errors = dict.fromkeys(f"error: {problem.text}" for problem in problems)
    return Verdict(status=next(filter(None, statuses), 0), lines=(*errors, *summary.counts(jobs)))


def _has_failed(job: Job) -> bool:
    return job.status != 0 and not (job.was_stopped or job.found_no_tests)


def _problems_of(job: Job) -> Iterator[Problem]:
    command = job.command
    if job.ignored_sharding:
        yield Problem(text=IGNORES_SHARDING)
    elif job.exited_early and not job.was_stopped:
        yield _early_exit(job)
    if not _has_failed(job) and (unproven := command.unfinished | command.failures):
        yield Problem(text=f"Bazel reported no pass for {some(sorted(unproven))}")
    yield from (each for journal in (command, *job.pytests) for each in journal.entries(Problem))
    for pytest in (each for each in job.pytests if job.status == 0 and each.retried):
        ran = {test for test, outcome in pytest.results.items() if outcome.result != SKIPPED}
        if unproven := pytest.retried - ran:
            text = f"{some(sorted(unproven))} failed earlier, and has not passed here"
            yield Problem(text=text, status=TESTS_FAILED)


def _early_exit(job: Job) -> Problem:
    """Describe an early exit: an ordinary failure if a case can be blamed, or else a broken run."""
    is_driver = job.header.writer == PYTEST_DRIVER  # whose pytest runs no case itself
    name = "pytest" if is_driver else "the test"
    name = f"shard {job.header.shard}" if job.header.shard else name
    event = f"{name} exited with 0 too early"
    pytest = job.cut_short or Journal("")
    if (pytest.running or job.end.is_early) and not is_driver:
        suspects = some(sorted(pytest.running)) or "the last case"
        text = f"{event}, before its cases had run; look for an exit or a crash in {suspects}"
        return Problem(text=text, status=TESTS_FAILED)
    if pytest.failures:
        text = f"{event}, though {some(sorted(pytest.failures))} failed; look for a hook that exits"
        return Problem(text=text, status=TESTS_FAILED)
    text = f"{event}, before its cases were accounted for; look for a hook or a conftest that exits"
    return Problem(text=text)


def _left_out(jobs: list[Job]) -> Iterator[Problem]:
    """Give a problem for tests left out for a fault, or for hardware under --require-all."""
    tests: dict[tuple[str, str], dict[str, None]] = {}
    for journal in (journal for job in jobs for journal in (job.command, *job.pytests)):
        for entry in journal.left_out:
            if fails_the_run(entry.cause, journal.header.require_all):
                tests.setdefault((entry.cause, entry.reason), {}).update(dict.fromkeys(entry.tests))
    for (cause, reason), names in tests.items():
        why = "--require-all is set, and " if cause == HARDWARE else ""
        yield Problem(text=f"{why}{some(list(names))} could not run: {reason}")
