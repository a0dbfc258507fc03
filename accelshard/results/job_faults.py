"""What is wrong with merged jobs, apart from their cases, and whether a later job made up for it.

There is no I/O here.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property

from accelshard.base.errors import TESTS_FAILED, counted, outcome, some
from accelshard.results.job import IGNORES_SHARDING, Job
from accelshard.results.journal import BAZEL_DRIVER, PYTEST, Problem, SessionFailure, Stop
from accelshard.results.merged import Key, Merged
from accelshard.results.sessions import STOPS

_STATUS_OF_FAILURES = {PYTEST: TESTS_FAILED, BAZEL_DRIVER: 3}  # by writer, the exit status


class JobFaults:
    def __init__(self, merged: Merged) -> None:
        self._merged, self._jobs = merged, merged.jobs
        self._cuts = {job: how for job in self._jobs if (how := self._how_cut_short(job))}
        self._uncut = [job for job in self._jobs if job not in self._cuts]
        self.outside = {job: what for job in self._jobs if (what := self._outside_cases(job))}

    def _how_cut_short(self, job: Job) -> str:
        sessions = self._merged.sessions_of[job]
        finished = {(each.turn, test) for each in sessions for test in each.results}
        unfinished = {(each.turn, test) for each in sessions for test in each.unfinished} - finished
        is_stopped = job.status in STOPS or any(pytest.last(Stop) for pytest in job.pytests)
        if job.status is None:
            how = "it was killed, or is still running"
        elif unfinished or is_stopped or job.cut_short or job.end.is_early:
            how = f"it ended with {outcome(job.status) if job.status else 'exit 0'}"
        else:
            return ""
        return f"{how}, with {counted(len(unfinished), 'case')} to go" if unfinished else how

    def _outside_cases(self, job: Job) -> str:
        journals = job.command, *job.pytests
        found = [problem.text for journal in journals for problem in journal.entries(Problem)]
        sessions = self._merged.sessions_of[job]
        for session in sessions:
            if not any(later.retries(session) for later in sessions):
                found += [each.text for each in session.journal.entries(SessionFailure)]
                for each in session.journal.results.values():
                    if each.has_failed and not (each.is_case or each.test in session.results):
                        found.append(f"{each.test}: {each.message}")
        if job.ignored_sharding:
            found.append(IGNORES_SHARDING)
        if found or job in self._cuts or not job.status or job.found_no_tests:
            return "; ".join(dict.fromkeys(found))
        # Failed cases explain only the status that their own program gives for them.
        last = sessions[-1]
        has_failures = any(result.outcome.has_failed for result in last.results.values())
        usual = _STATUS_OF_FAILURES.get(last.journal.header.writer, max(job.status, 1))
        return (
            "" if has_failures and job.status == usual else f"it ended with {outcome(job.status)}"
        )

    @cached_property
    def owed(self) -> dict[Job, list[Key]]:
        """For each job that failed outside its cases, the cases that have not been run again.

        Any of them may be the cause, as of a crash when Python exits.
        """
        owed = defaultdict(list)
        for key, case in self._merged.cases.items() if self.outside else ():
            ran = [each.session for each in case.results if not each.left_out]
            for earlier in ran:
                if earlier.job in self.outside and not any(each.retries(earlier) for each in ran):
                    owed[earlier.job].append(key)
        return owed

    def gaps(self) -> Iterator[Problem]:
        """Name the shards that are missing, and the jobs that were cut short."""
        if not self._complete_totals:
            present = {job.position for job in self._jobs}
            for total in sorted({total for _, total in present}):
                if missing := [f"{n}/{total}" for n in range(total) if (n, total) not in present]:
                    noun, verb = ("shards", "are") if missing[1:] else ("shard", "is")
                    yield Problem(text=f"{noun} {some(missing)} {verb} missing from the results")
        for job, how in self._cuts.items():
            # In any order: a finished attempt has all that a killed one lacks.
            if not any(self._replaces(other, job, in_any_order=True) for other in self._uncut):
                yield Problem(text=f"{job} was cut short: {how}")

    @cached_property
    def _complete_totals(self) -> set[int]:
        positions = {job.position for job in self._uncut}
        totals = {total for _, total in positions}
        return {total for total in totals if all((n, total) in positions for n in range(total))}

    def failures(self) -> Iterator[Problem]:
        for job, what in self.outside.items():
            is_replaced = any(self._replaces(other, job) for other in self._uncut)
            if job in self.owed or not is_replaced:
                yield Problem(text=f"{job} failed outside any case: {what}")
        if all(job.found_no_tests for job in self._jobs):
            yield Problem(text="Bazel ran no test in any job")

    def _replaces(self, later: Job, earlier: Job, in_any_order: bool = False) -> bool:
        new, old = (self._merged.sessions_of[job][0] for job in (later, earlier))
        if later.position[1] != earlier.position[1]:
            return later.position[1] in self._complete_totals and new.retries(old)
        has_resumed = later.beginning.resumes and earlier.beginning.id in later.beginning.seen
        is_repeat = in_any_order and (later.position[1] > 1 or has_resumed or new.is_like(old))
        return later.position == earlier.position and (is_repeat or new.retries(old))
