"""One shard of a program, and the files in its folder."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from accelshard.results.job import Job
from accelshard.results.journal import Journal, read_journals

TOGETHER = "together"  # in a shard's folder: the others run beside it, under one top process


@dataclass
class Shard:
    index: int
    total: int
    folder: Path
    job: Job = field(default_factory=lambda: Job([]))
    seconds: float = 0
    was_stopped: bool = False  # by us, since another failed

    def __str__(self) -> str:
        return f"shard {self.index}/{self.total}"

    def file(self, kind: str) -> Path:
        return self.folder / kind

    @property
    def pytests(self) -> list[Journal]:
        """Those whose reports are to be merged. Another framework may have started others."""
        return [pytest for pytest in self.job.pytests if pytest.header.is_merged]

    def xml_of(self, pytest: Journal) -> Path:
        return pytests_file(str(self.folder), pytest.header.number, "xml")

    def read_journals(self) -> None:
        self.job = Job(read_journals(str(self.folder)))


def pytests_file(folder: str, number: int, kind: str) -> Path:
    """Give the path of a report that lies beside a pytest's journal."""
    return Path(folder, f"{number}.{kind}")
