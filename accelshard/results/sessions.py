"""A job's results, case by case. A session is one of its pytests, or its command if it has none."""

from __future__ import annotations

import base64
import signal
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property, lru_cache
from sys import intern
from typing import NamedTuple

from accelshard.base.errors import outcome
from accelshard.base.record import Record
from accelshard.pool.fit import HARDWARE, fails_the_run
from accelshard.results.job import Job, is_retry
from accelshard.results.journal import EXEC, Journal, Underserved, Warned
from accelshard.results.origin import Hardware, Origin
from accelshard.results.outcome import ERROR, EXPECTED_FAILURE, SKIPPED, Outcome

STOPS = (-signal.SIGHUP, -signal.SIGINT, -signal.SIGKILL, -signal.SIGTERM)  # as statuses


class Collected(Record):
    """The cases of the whole suite, before the split. Every shard lists them, so it is packed."""

    KIND = "collected"

    packed: str = ""

    @staticmethod
    def of(node_ids: Iterable[str]) -> Collected:
        text = "\0".join(sorted(node_ids)).encode(errors="surrogatepass")
        return Collected(packed=base64.b64encode(zlib.compress(text)).decode())


@lru_cache(maxsize=8)
def _unpacked(packed: str) -> frozenset[str]:
    text = zlib.decompress(base64.b64decode(packed)).decode(errors="surrogatepass")
    return frozenset(map(intern, filter(None, text.split("\0"))))


def collected_by(journal: Journal) -> frozenset[str] | None:
    """Give the whole suite as a pytest saw it, unless it ended before it could say."""
    if entry := journal.last(Collected):
        return _unpacked(entry.packed)
    return None if journal.is_cut_short or journal.selected is None else frozenset(journal.selected)


class Result(NamedTuple):
    """What became of one case in one session."""

    outcome: Outcome
    session: Session
    lack: str = ""  # why it did not have the hardware that it wanted
    left_out: str = ""  # the cause, as in a Misfit

    @property
    def has_passed(self) -> bool:
        return not (self.outcome.has_failed or self.outcome.result == SKIPPED)

    @property
    def is_failure(self) -> bool:
        """Whether it failed, other than for lack of hardware that another host may have."""
        return self.outcome.has_failed and self.left_out != HARDWARE

    @property
    def is_unexpected_pass(self) -> bool:
        return self.outcome.has_failed and self.outcome.message.startswith("[XPASS(strict)]")

    def mends(self, failure: Result) -> bool:
        is_expected = failure.is_unexpected_pass and self.outcome.message == EXPECTED_FAILURE
        is_as_good = (self.has_passed or is_expected) and bool(failure.lack or not self.lack)
        return is_as_good and self.session.retries(failure.session)

    @property
    def place(self) -> str:
        devices = ", ".join(self.outcome.devices) or "the CPU"
        host = self.session.job.header.host
        return f"{devices} of {host}" if self.outcome.ended and not self.left_out else host


class Session:
    def __init__(self, job: Job, journal: Journal, turn: int, is_retry: bool) -> None:
        """Read a session. `turn` is its place among a script's pytests, not counting retries."""
        self.job, self.journal, self.turn, self.is_retry = job, journal, turn, is_retry
        self.origin = journal.last(Origin)
        self.hardware = journal.last(Hardware)
        self.collected = collected_by(journal)

    @cached_property
    def unfinished(self) -> set[str]:
        # A case may have been withdrawn, when the suite was collected again with more devices.
        stopped = {test for test, each in self.journal.results.items() if each.was_stopped}
        unfinished, collected = self.journal.unfinished | stopped, self.collected
        return unfinished if collected is None else unfinished & collected

    @cached_property
    def warnings(self) -> Counter[str]:
        """The number of warnings of each case, under --max-warnings."""
        return Counter(each.test for each in self.journal.entries(Warned))

    @cached_property
    def results(self) -> dict[str, Result]:
        journal, found = self.journal, {}
        lack = self.hardware.lack if self.hardware else ""
        lacks = {test: each.reason for each in journal.entries(Underserved) for test in each.tests}
        for test, last in self._outcomes():
            found[test] = Result(last, self, lacks.get(test, lack))
        for entry in journal.left_out:
            is_lack = entry.cause == HARDWARE
            is_error = fails_the_run(entry.cause, journal.header.require_all)
            for test in entry.tests:
                own = Outcome(
                    test=test, result=ERROR if is_error else SKIPPED, message=entry.reason
                )
                own = journal.results.get(test, own)
                found[test] = Result(own, self, entry.reason if is_lack else "", entry.cause)
        return found

    def _outcomes(self) -> Iterator[tuple[str, Outcome]]:
        journal, status = self.journal, self.job.status
        listed = self.collected if journal.header.writer == EXEC else None
        attempts: dict[str, list[Outcome]] = defaultdict(list)
        for attempt in journal.attempts if journal is self.job.command else ():
            attempts[attempt.test].append(attempt)
        for test, last in journal.results.items():
            # A program's XML may name a case otherwise than its output did.
            is_unlisted = listed is not None and last.is_case and test not in listed
            if not test or last.was_stopped or is_unlisted:
                continue
            if not last.ended and (its := attempts.get(test) or attempts.get("")):
                # Bazel, or a program's XML, gives the result, and only a wrapper knows the place.
                devices = tuple(dict.fromkeys(title for each in its for title in each.devices))
                seconds = max(each.seconds for each in its) if its[0].test else last.seconds
                last = last.replace(devices=devices, seconds=seconds, ended=its[-1].ended)
            has_ended = last.is_final and test not in journal.running
            # A file that skips itself has a result. One that fails has failed outside any case.
            if last.is_case if last.has_failed else has_ended:
                yield test, last
        if self.job.header.writer == EXEC and status is not None and status not in STOPS:
            message = f"pytest ended in it, with {outcome(status) if status else 'exit 0'}"
            for test in journal.running - journal.failures:
                yield test, Outcome(test=test, result=ERROR, message=message)

    def is_like(self, other: Session) -> bool:
        """Say whether they ran alike, as far as both came to tell."""
        own, its = self.origin, other.origin
        return (
            self.job.position == other.job.position
            and self.job.beginning.environment == other.job.beginning.environment
            and not (own and its and own.difference_in_environment(its))
            and (self.hardware == other.hardware or None in (self.hardware, other.hardware))
        )

    def retries(self, earlier: Session) -> bool:
        """Say whether this is a later attempt. One that differs may be another test."""
        if self.job is earlier.job:
            return self.is_retry and self.journal.header.number > earlier.journal.header.number
        is_meant = self.job.beginning.resumes or self.is_like(earlier)
        return self.job.follows(earlier.job) and is_meant


def sessions_of(job: Job) -> list[Session]:
    sessions: list[Session] = []
    for pytest in job.pytests:
        if pytest.header.only_informs:
            continue
        retried = [each for each in sessions if _retries_in_script(pytest, each.journal)]
        turn = retried[-1].turn if retried else len({each.turn for each in sessions})
        sessions.append(Session(job, pytest, turn, bool(retried)))
    return sessions or [Session(job, job.command, 0, False)]


def _retries_in_script(later: Journal, earlier: Journal) -> bool:
    has_failed = earlier.failures or earlier.is_cut_short
    return is_retry(later, earlier) and bool(has_failed or later.header.is_last_failed)
