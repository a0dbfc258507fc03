"""A journal says what one process selected, started, finished and left out.

It is appended a line at a time, so a crash loses nothing. A line is the entry's kind, a space and
a record. Readers skip the kinds and fields that they do not know, so a later release can add some.
"""

from __future__ import annotations

import os
import time

import accelshard
from accelshard.base.errors import FAILED, Error
from accelshard.base.record import Record
from accelshard.results.outcome import Outcome
from accelshard.results.results_file import SUFFIX, ResultsFile

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import TypeVar

    Kind = TypeVar("Kind", bound=Record)

FORMAT = 1

# Who writes a journal. The first four run a command, which may start any number of pytests.
EXEC = "exec"  # a wrapper, or `exec --shard`
SHARDS = "shards"  # `exec --shards`, which keeps one for each shard
BAZEL_DRIVER = "bazel-driver"
PYTEST_DRIVER = "pytest-driver"
PYTEST = "pytest"


class Header(Record):
    """The first line, which says all that is needed to judge the journal on another host."""

    KIND = "journal"

    format: int = 0
    release: str = ""
    host: str = ""
    started: float = 0.0  # by the host's wall clock, so only for people to read
    number: int = 0  # among its job's journals, in the order in which they began
    writer: str = EXEC
    run: str = ""  # its name in history
    shard: str = ""  # as 0/4
    require_all: bool = False
    # Of a pytest. These tell a retry from another run of cases that have the same names.
    process: str = ""  # its id and its start, which survive an exec
    directory: str = ""
    command: str = ""  # a digest of its arguments and environment, which may hold secrets
    is_last_failed: bool = False  # --lf
    only_informs: bool = False  # it runs no case, as under --collect-only
    is_merged: bool = False  # it leaves its report files for a shard's wrapper to merge


class Selection(Record):
    """Tests that should run. Later entries add to earlier ones."""

    KIND = "selected"

    tests: tuple[str, ...] = ()


class Beginning(Record):
    """What only a job in a results folder needs to say."""

    KIND = "job"

    id: str = ""
    resumes: bool = False
    uid: int = 0
    environment: str = ""  # a digest of the variables that are the same in a job's every attempt
    wall_clocks_lead: float = 0.0  # over the host's clock, by which outcomes are timed
    seen: dict[str, int] = {}  # by id, the size of each job's file that was there already


class Parameters(Record):
    """Digests of the parameters of a function whose cases are in several shards."""

    KIND = "parameters"

    function: str = ""
    values: str = ""
    pairing: str = ""  # which case has which value


class Start(Record):
    KIND = "start"

    test: str = ""
    shard: str = ""


class LeftOut(Record):
    KIND = "left-out"

    tests: tuple[str, ...] = ()
    cause: str = ""  # as in a Misfit
    reason: str = ""


class Underserved(Record):
    """Tests that ran with less hardware than they wanted, as on the CPU for want of a GPU."""

    KIND = "underserved"

    tests: tuple[str, ...] = ()
    reason: str = ""


class Retried(Record):
    """Tests that had failed, and so must pass in this resumed run."""

    KIND = "retried"

    tests: tuple[str, ...] = ()


class WarningLimit(Record):
    """The value of --max-warnings, which holds for the shards together."""

    KIND = "max-warnings"

    count: int = 0


class Warned(Record):
    """One warning, under a WarningLimit."""

    KIND = "warned"

    test: str = ""  # "" outside any case


class SessionFailure(Record):
    """A failure that pytest reports, but of which any of its cases may be the cause."""

    KIND = "session-failure"

    text: str = ""


class Stop(Record):
    """A signal has stopped the run."""

    KIND = "stop"


class Problem(Record):
    """A reason for the run to fail that belongs to no one test."""

    KIND = "problem"

    text: str = ""
    status: int = FAILED


class Remark(Record):
    """A closing line that does not fail the run."""

    KIND = "remark"

    text: str = ""


class End(Record):
    """The last line. A process that crashed or was killed has none."""

    KIND = "end"

    status: int = 0
    is_early: bool = False  # it was interrupted, or left Bazel's premature-exit file
    was_stopped: bool = False  # by us, since another shard had failed
    ignored_sharding: bool = False  # it never touched the shard's status file


def line_of(entry: Record) -> str:
    return f"{entry.KIND} {entry.encode()}\n"


def stamped(header: Header) -> Header:
    release, host = accelshard.__version__, os.uname().nodename
    return header.replace(format=FORMAT, release=release, host=host, started=round(time.time(), 3))


def add_to_results(results_file: str, *entries: Record) -> None:
    """Add to the command's journal in a results folder, if the job has a file there."""
    if results_file:
        file = ResultsFile(results_file)
        file.add("".join(map(line_of, entries)))
        file.close()


class JournalWriter:
    """Starts a new journal in `folder`, which holds those of one job, and in its results file."""

    def __init__(self, folder: str, header: Header, results_file: str = "") -> None:
        self._folder, self.number, self.keeps_results = folder, 0, bool(results_file)
        try:
            os.makedirs(folder, 0o700, exist_ok=True)
            while not self._create():
                self.number += 1
        except OSError as error:
            raise self._unwritable(error) from None
        is_pytest = header.writer == PYTEST  # the command's header is in the results file already
        self._copy = ResultsFile(results_file, self.number) if results_file and is_pytest else None
        self.add(stamped(header).replace(number=self.number))
        if results_file and not is_pytest:
            self._copy = ResultsFile(results_file)

    def _create(self) -> bool:
        self.path = f"{self._folder}/{self.number}{SUFFIX}"
        try:
            # An open file is safe from a case that mocks `open` or the whole file system.
            self._file = open(self.path, "xb", buffering=0)  # noqa: SIM115
        except FileExistsError:
            return False
        return True

    def _unwritable(self, error: OSError) -> Error:
        cause = f"cannot keep a journal in {self._folder}: {error.strerror}"
        return Error(cause, "mend that, or set TMPDIR")

    def add(self, *entries: Record) -> None:
        lines = "".join(map(line_of, entries))
        if self._copy:
            self._copy.add(lines)
        unwritten = lines.encode()
        try:
            while unwritten:
                unwritten = unwritten[self._file.write(unwritten) :]
        except OSError as error:
            raise self._unwritable(error) from None

    def close(self, end: End | None) -> None:
        with self._file:
            if end:
                self.add(end)
        if self._copy:
            self._copy.close()


class Journal:
    """What a journal's text says. There is no I/O here."""

    def __init__(self, text: str) -> None:
        self.running: set[str] = set()
        self.results: dict[str, Outcome] = {}  # by test, the outcome that counts so far
        self.starts: list[Start] = []
        self.outcomes: list[Outcome] = []
        self._lines: dict[str, list[str]] = {}  # of the other kinds
        *lines, _unfinished = text.split("\n")
        for line in lines:
            kind, _, record = line.partition(" ")
            try:
                if kind == Start.KIND:
                    self.starts.append(start := Start.decode(record))
                    self.running.add(start.test)
                elif kind == Outcome.KIND:
                    self._note(Outcome.decode(record))
                else:
                    self._lines.setdefault(kind, []).append(record)
            except ValueError:
                continue  # the test then counts as unfinished
        self.header = self.last(Header) or Header()
        self.end = self.last(End)
        selections = self.entries(Selection)
        # None until it has said, since a selection may well be empty.
        self.selected = [test for s in selections for test in s.tests] if selections else None
        self.left_out = self.entries(LeftOut)

    def _note(self, outcome: Outcome) -> None:
        self.outcomes.append(outcome)
        earlier = self.results.get(outcome.test)
        # Where one name stands for several cases, as under --dist each, a failure is kept.
        if not (earlier and earlier.is_final and earlier.has_failed):
            self.results[outcome.test] = outcome
        if outcome.is_final:
            self.running.discard(outcome.test)

    def entries(self, kind: type[Kind]) -> list[Kind]:
        found = []
        for line in self._lines.get(kind.KIND, ()):
            try:
                found.append(kind.decode(line))
            except ValueError:
                continue
        return found

    def last(self, kind: type[Kind]) -> Kind | None:
        return next(reversed(self.entries(kind)), None)

    @property
    def attempts(self) -> list[Outcome]:
        """The outcomes that have times, from which estimates are learned."""
        return [outcome for outcome in self.outcomes if outcome.ended]

    @property
    def finished(self) -> set[str]:
        return {test for test, outcome in self.results.items() if outcome.is_final} - self.running

    @property
    def tests_left_out(self) -> set[str]:
        return {test for entry in self.left_out for test in entry.tests}

    @property
    def unfinished(self) -> set[str]:
        return {*(self.selected or ()), *self.running} - self.finished - self.tests_left_out

    @property
    def retried(self) -> set[str]:
        return {test for entry in self.entries(Retried) for test in entry.tests}

    @property
    def failures(self) -> set[str]:
        return {test for test, outcome in self.results.items() if outcome.has_failed}

    @property
    def is_cut_short(self) -> bool:
        """Whether its process ended before it could account for its tests."""
        if not self.end:
            return True
        return self.end.is_early and (self.selected is None or bool(self.unfinished))


def read_journals(folder: str) -> list[Journal]:
    """Give a job's journals, in the order in which they began."""
    try:
        names = [name for name in os.listdir(folder) if name.endswith(SUFFIX)]
        journals = [_read(f"{folder}/{name}") for name in names]
    except (FileNotFoundError, PermissionError):
        return []
    begun = [journal for journal in journals if journal.header.format]  # others are still empty
    return sorted(begun, key=lambda journal: journal.header.number)


def _read(path: str) -> Journal:
    with open(path, encoding="ascii", errors="replace") as file:
        journal = Journal(file.read())
    if journal.header.format > FORMAT:
        raise Error(
            f"{path} is a journal of a later release, {journal.header.release}",
            "install the same accelshard beside pytest as the one that runs it",
        )
    return journal
