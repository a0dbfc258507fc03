"""A job is one command, such as a shard, together with the pytests that it started."""

from __future__ import annotations

from accelshard.base.errors import outcome
from accelshard.results.journal import PYTEST, End, Header, Journal, JournalWriter, read_journals


class Job:
    def __init__(self, journals: list[Journal]) -> None:
        """`journals` are in the order in which they began."""
        self.pytests = [each for each in journals if each.header.writer == PYTEST]
        commands = [each for each in journals if each.header.writer != PYTEST]
        self.command = commands[-1] if commands else Journal("")
        self.header = self.command.header
        self.end = self.command.end or End()
        self.status = self.end.status if self.command.end else None  # None: it has not ended
        self.cut_short = self._find_cut_short()

    def _find_cut_short(self) -> Journal | None:
        """Find a pytest that ended too soon, unless a later one made up for it, as a retry does."""
        finished_later: set[str] = set()
        completed_later: set[str] = set()  # by their arguments
        for pytest in reversed(self.pytests):
            if not pytest.is_cut_short:
                completed_later.add(pytest.header.arguments)
            elif pytest.selected is None:
                if pytest.header.arguments not in completed_later:
                    return pytest
            # With no end, it never had the chance to turn its failures into an exit status.
            elif (pytest.unfinished | (set() if pytest.end else pytest.failures)) - finished_later:
                return pytest
            finished_later |= pytest.finished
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


def end_job(folder: str, header: Header, end: End | None) -> Job:
    """Record how a command ended, beside the journals of its pytests, and read them all."""
    JournalWriter(folder, header).close(end)
    return Job(read_journals(folder))
