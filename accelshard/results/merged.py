"""The results of several jobs as those of one suite, for `--shards`, `merge` and `--resume`.

No clock orders the jobs. One is later than another only if it found that one's journal finished.
There is no I/O here.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from accelshard.base.errors import counted, some
from accelshard.pool.fit import CHOICE
from accelshard.results.durations import figure_for
from accelshard.results.generated_ids import without_generated
from accelshard.results.job import Job
from accelshard.results.journal import PYTEST, Parameters, Problem, WarningLimit
from accelshard.results.sessions import Result, sessions_of

MOST_NAMED = 5
_TOO_MANY_WARNINGS = 6  # pytest's exit status
_DIFFERENT_CASES = "the shards collected different cases"


class Key(NamedTuple):
    """Names a case. `turn` tells apart the pytests of one script, whose cases may share names."""

    turn: int
    test: str


class MergedCase(NamedTuple):
    standing: Result  # the one that counts
    results: list[Result]

    @property
    def earlier_failures(self) -> list[Result]:
        """List its failures, if it passed only on a later attempt."""
        failures = [result for result in self.results if result.is_failure]
        return failures if self.standing.has_passed else []


class Merged:
    def __init__(self, jobs: list[Job]) -> None:
        self.jobs = jobs
        self.sessions_of = {job: sessions_of(job) for job in jobs}
        self.sessions = [session for job in jobs for session in self.sessions_of[job]]
        self._collections: dict[int, list[frozenset[str]]] = defaultdict(list)  # by turn
        results: dict[Key, list[Result]] = defaultdict(list)
        for session in self.sessions:
            for test, result in session.results.items():
                results[Key(session.turn, test)].append(result)
            if session.collected is not None and not session.is_retry:
                known = self._collections[session.turn]
                if session.collected not in known:
                    known.append(session.collected)
        collected = {
            Key(turn, test)
            for turn, collections in self._collections.items()
            for test in frozenset().union(*collections)
        }
        files = {Key(turn, test.partition("::")[0]) for turn, test in collected if "::" in test}
        for old, new in list(self._renamings(results)):
            collected.discard(old)
            results[new][:0] = results.pop(old, [])
        # A file that skipped itself on one host has had its cases collected on another.
        self.cases = {
            k: MergedCase(_standing(its), its) for k, its in results.items() if k not in files
        }
        self.unrun = sorted(collected - results.keys())

    def _renamings(self, results: dict[Key, list[Result]]) -> Iterator[tuple[Key, Key]]:
        """Pair each case whose id looks generated with its like in a process that ran them all."""
        for turn, collections in self._collections.items():
            common = frozenset.intersection(*collections)
            by_shape: dict[str, dict[frozenset[str], set[Key]]] = defaultdict(dict)
            for collection in collections:
                for test in collection - common:
                    if (shape := without_generated(test)) != test:
                        by_shape[shape].setdefault(collection, set()).add(Key(turn, test))
            for versions in by_shape.values():
                complete = [keys for keys in versions.values() if keys <= results.keys()]
                kept = max(reversed(complete), key=len, default=set())
                for keys in versions.values():
                    yield from zip(sorted(keys - kept), sorted(kept - keys), strict=False)

    def durations(self) -> dict[str, float]:
        """Give the seconds of each pytest case, for the durations file."""
        standing = (case.standing for case in self.cases.values())
        outcomes = (
            each.outcome for each in standing if each.session.journal.header.writer == PYTEST
        )
        return {each.test: figure_for(each) for each in outcomes if each.is_case}

    def problems(self, has_every_shard: bool = True) -> Iterator[Problem]:
        """Give what only the whole can show."""
        if self.unrun:
            names = some([key.test for key in self.unrun], MOST_NAMED)
            text = f"nobody ran {counted(len(self.unrun), 'case')}: {names}"
            yield Problem(text=f"{text}; {self._why_unrun()}" if has_every_shard else text)
        passed = [its for job, its in self.sessions_of.items() if job.status == 0]
        if len({max(session.turn for session in its) for its in passed}) > 1:
            yield Problem(text=f"{_DIFFERENT_CASES}: their script ran more pytests in some of them")
        yield from self._mispaired()
        yield from self._too_many_warnings()

    def _why_unrun(self) -> str:
        known = {job.beginning.id for job in self.jobs}
        if any(job.beginning.resumes and job.beginning.seen.keys() - known for job in self.jobs):
            return "a job resumed from journals that are not here; merge those too"
        if any(len(collections) > 1 for collections in self._collections.values()):
            return (
                f"{_DIFFERENT_CASES}; give parametrized cases ids that do not depend on chance, "
                "time or the device"
            )
        return "the shards split the suite differently; give all the same command and durations"

    def _mispaired(self) -> Iterator[Problem]:
        pairings: dict[tuple[int, str, str], str] = {}
        for session in self.sessions:
            for each in () if session.is_retry else session.journal.entries(Parameters):
                key = session.turn, each.function, each.values
                if pairings.setdefault(key, each.pairing) != each.pairing:
                    yield Problem(
                        text="the shards gave the same parameters to different cases of "
                        f"{each.function}, so some did not run; put them in a fixed order, "
                        "not that of a set or a shuffle"
                    )

    def _too_many_warnings(self) -> Iterator[Problem]:
        """Count each case's warnings once, and those of collecting, which every shard has, once."""
        limits = {
            s.turn: limit.count for s in self.sessions if (limit := s.journal.last(WarningLimit))
        }
        of_cases: Counter[int] = Counter()
        others: Counter[int] = Counter()
        for session in self.sessions if limits else ():
            counts = session.warnings.copy()
            others[session.turn] = max(others[session.turn], counts.pop("", 0))
            for test, count in counts.items():
                case = self.cases.get(Key(session.turn, test))
                of_cases[session.turn] += count if case and case.standing.session is session else 0
        for turn, most in limits.items():
            if (count := of_cases[turn] + others[turn]) > most:
                text = f"the suite has {counted(count, 'warning')}, and --max-warnings is {most}"
                yield Problem(text=text, status=_TOO_MANY_WARNINGS)


def _standing(results: list[Result]) -> Result:
    """Pick the result that counts: a failure that no later attempt mended, or the fullest run."""
    if len(results) == 1:
        return results[0]
    for failure in reversed([result for result in results if result.is_failure]):
        if not any(result.mends(failure) for result in results):
            return failure
    return max(reversed([result for result in results if not result.is_failure]), key=_fullness)


def _fullness(result: Result) -> tuple[bool, ...]:
    is_wanted = result.left_out != CHOICE
    return is_wanted, not result.lack, result.has_passed, result.outcome.has_failed
