"""One shard of a program, what it left, and the check that all of them ran every case."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from accelshard.base.errors import Error, outcome
from accelshard.base.record import Record
from accelshard.results.journal import Session, sessions_in, shared_split


class Receipt(Record):
    """What our pytest plugin writes in the status file. Other programs leave it empty.

    Release 701dc07's plugin writes no journal, and its wrapper reads none.
    """

    split: str = ""
    durations_file: str = ""


@dataclass
class Shard:
    index: int
    total: int
    folder: Path
    status: int | None = None
    seconds: float = 0
    was_stopped: bool = False  # by us, since a sibling failed
    sessions: list[Session] = field(default_factory=list)

    def __str__(self) -> str:
        return f"shard {self.index}/{self.total}"

    def file(self, kind: str) -> Path:
        return self.folder / kind

    def read_journals(self) -> None:
        self.sessions = sessions_in(self.folder)

    @property
    def ignored_protocol(self) -> bool:
        return self.status == 0 and not self.file("status").exists()

    @property
    def exited_early(self) -> bool:
        return self.status == 0 and (self.file("unfinished").exists() or self.lost_cases)

    @property
    def lost_cases(self) -> bool:
        """Whether a pytest was cut short, and no later one ran what it left."""
        made_up: set[str] = set()
        for session in reversed(self.sessions):
            if session.is_cut_short and (session.dealt is None or session.unfinished - made_up):
                return True
            made_up |= session.finished
        return False

    @property
    def problem(self) -> str:
        if self.status is None:
            return "cancelled"
        if self.ignored_protocol:
            return "ignored the sharding protocol"
        if self.exited_early:
            return "exited before its cases had run"
        return outcome(self.status) if self.status else ""

    @property
    def never_collected(self) -> list[str]:
        """Its cases by its siblings' split, if it failed before it could name them."""
        has_collected = self.sessions and self.sessions[0].dealt is not None
        if has_collected or self.was_stopped or not self.problem:
            return []
        return [case for case, index in shared_split(self.folder).items() if index == self.index]

    @property
    def splits(self) -> frozenset[str]:
        digests = [session.split for session in self.sessions] or [self._receipt().split]
        return frozenset(filter(None, digests))

    @property
    def durations_files(self) -> set[str]:
        named = [each.durations_file for each in self.sessions] or [self._receipt().durations_file]
        return set(filter(None, named))

    def _receipt(self) -> Receipt:
        try:
            return Receipt.decode(self.file("status").read_text())
        except (OSError, ValueError):
            return Receipt()


def verify(shards: list[Shard]) -> None:
    """Raise Error unless the shards between them ran each case."""
    if any(shard.ignored_protocol for shard in shards):
        raise Error(
            "the program ignores Bazel's sharding protocol (it never touched "
            "TEST_SHARD_STATUS_FILE), so each shard would run every case",
            "run it without shards",
        )
    if early := [str(shard) for shard in shards if shard.exited_early and not shard.was_stopped]:
        raise Error(f"{', '.join(early)} exited with 0 too early", "find the case that calls exit")
    # A script that failed may have stopped before its last pytest.
    passed = [shard for shard in shards if shard.status == 0]
    if len({shard.splits for shard in passed}) > 1:
        raise Error(
            "the shards collected different cases, so some may not have run",
            "give parametrized cases ids that do not depend on chance, time or the device",
        )
    _verify_parameters(passed)


def _verify_parameters(shards: list[Shard]) -> None:
    pairings: dict[tuple[int, str, str], str] = {}
    for shard in shards:
        for turn, session in enumerate(s for s in shard.sessions if s.split):
            for function, (values, pairing) in session.parameters.items():
                if pairings.setdefault((turn, function, values), pairing) != pairing:
                    raise Error(
                        f"the shards gave the same parameters to different cases of {function}, "
                        "so some did not run",
                        "put them in a fixed order, not that of a set or a shuffle",
                    )
