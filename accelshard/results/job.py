"""A job is one command, such as a shard, together with the pytests that it started."""

from __future__ import annotations

from accelshard.base.errors import outcome
from accelshard.results.journal import (
    BAZEL_DRIVER,
    PYTEST,
    PYTEST_DRIVER,
    Beginning,
    End,
    Header,
    Journal,
    JournalWriter,
    read_journals,
)

IGNORES_SHARDING = (
    "the program ignores Bazel's sharding protocol (it never touched TEST_SHARD_STATUS_FILE), so "
    "each shard would run every case; run it without shards"
)
_BAZEL_FOUND_NO_TESTS = 4


class Job:
    def __init__(self, journals: list[Journal], path: str = "", size: int = 0) -> None:
        """Combine journals, oldest first. `path` and `size` are those of its results file."""
        self.path, self.size = path, size
        self.pytests = [each for each in journals if each.header.writer == PYTEST]
        commands = [each for each in journals if each.header.writer != PYTEST]
        self.command = commands[-1] if commands else Journal("")
        self.header = self.command.header
        self.beginning = self.command.last(Beginning) or Beginning()
        if self.header.writer == PYTEST_DRIVER:
            # One that a conftest has put in its place is not under our control.
            del self.pytests[1:]
        self.end = self.command.end or End()
        self.status = self.end.status if self.command.end else None  # None: it has not ended
        self.cut_short = self._find_cut_short()

    def __str__(self) -> str:
        name = f"shard {self.header.shard}" if self.header.shard else f"run {self.header.run}"
        return f"{name} on {self.header.host}"

    @property
    def position(self) -> tuple[int, int]:
        index, _, total = self.header.shard.partition("/")
        return int(index or 0), int(total or 1)

    def overlaps(self, position: tuple[int, int]) -> bool:
        """Say whether it may have cases in common with that shard."""
        return self.position == position or self.position[1] != position[1]

    def follows(self, other: Job) -> bool:
        """Say whether the other had written all that it ever did before this one began."""
        return self.beginning.seen.get(other.beginning.id, -1) >= other.size

    @property
    def only_informed(self) -> bool:
        return bool(self.pytests) and all(each.header.only_informs for each in self.pytests)

    @property
    def found_no_tests(self) -> bool:
        """Whether Bazel found none, as when all were left out. The reasons say more than that."""
        return self.header.writer == BAZEL_DRIVER and self.status == _BAZEL_FOUND_NO_TESTS

    def _find_cut_short(self) -> Journal | None:
        """Find a pytest that ended too soon, unless later ones made up for it."""
        for number, pytest in enumerate(self.pytests, 1):
            retries = [later for later in self.pytests[number:] if is_retry(later, pytest)]
            if pytest.selected is None:
                if pytest.is_cut_short and all(retry.is_cut_short for retry in retries):
                    return pytest
            elif _owed_by(pytest).difference(*(retry.finished for retry in retries)):
                return pytest
        return None

    @property
    def ignored_sharding(self) -> bool:
        return self.status == 0 and self.end.ignored_sharding and not self.cut_short

    @property
    def exited_early(self) -> bool:
        return self.status == 0 and (self.end.is_early or bool(self.cut_short))

    @property
    def problem(self) -> str:
        """Why it did not pass, in a few words, or ""."""
        if self.status is None:
            return "cancelled"
        if self.ignored_sharding:
            return "ignored the sharding protocol"
        if self.exited_early:
            return "exited before its cases had run"
        return outcome(self.status) if self.status else ""

    @property
    def was_stopped(self) -> bool:
        """Whether we ended it, since another had failed, before it could pass."""
        return self.end.was_stopped and bool(self.problem)


def _owed_by(pytest: Journal) -> set[str]:
    """Give the cases that it left unfinished, and the failures that it never told its caller of."""
    end = pytest.end
    is_silent = not end or (end.is_early and not end.status)
    unfinished = pytest.unfinished if pytest.is_cut_short else set()
    return unfinished | pytest.failures if is_silent else unfinished


def is_retry(later: Journal, earlier: Journal) -> bool:
    """Tell a retry from a run of the same cases for another backend or in another project."""
    new, old = later.header, earlier.header
    has_replaced_it = new.process == old.process and not earlier.end
    is_narrower = later.selected is not None and set(later.selected) < set(earlier.selected or ())
    is_alike = new.command == old.command or new.is_last_failed or is_narrower
    return has_replaced_it or (new.directory == old.directory and is_alike)


def end_job(folder: str, header: Header, end: End | None, results_file: str = "") -> Job:
    """Record how a command ended, beside the journals of its pytests, and read them all."""
    JournalWriter(folder, header, results_file).close(end)
    return Job(read_journals(folder))
