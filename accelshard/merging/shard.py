"""One shard of a program, and the files in its folder."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass, field
from pathlib import Path

from accelshard.results.job import Job
from accelshard.results.journal import Journal, read_journals

TOGETHER = "together"  # in a shard's folder: the others run beside it, under one top process
_SPLIT = "split"  # beside the shards' folders
_encode = json.JSONEncoder().encode  # a suite may mock json.dumps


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

    @property
    def never_collected(self) -> list[str]:
        """Its cases, by the other shards' split, if it failed before it could name them."""
        pytests, split = self.pytests, self.folder.with_name(_SPLIT)
        has_collected = pytests and pytests[0].selected is not None
        if has_collected or self.was_stopped or not self.job.problem:
            return []
        if not (self.file(TOGETHER).exists() and split.exists()):
            return []
        shards: dict[str, int] = json.loads(split.read_bytes())
        return [case for case, index in shards.items() if index == self.index]


def pytests_file(folder: str, number: int, kind: str) -> Path:
    """Give the path of a report that lies beside a pytest's journal."""
    return Path(folder, f"{number}.{kind}")


def share_split(folder: Path, shards: dict[str, int]) -> None:
    """Store the split, for the sake of a shard that dies before it has collected."""
    split = folder.with_name(_SPLIT)
    if split.exists():
        return
    draft = folder / f"{_SPLIT}.{os.getpid()}"  # an xdist worker's own
    draft.write_text(_encode(shards))
    draft.replace(split)
