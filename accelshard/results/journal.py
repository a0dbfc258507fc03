"""What each pytest of a shard tells its wrapper, a line at a time, so that a crash loses nothing.

The writer may be of another release than the reader, which skips what it does not know.
"""

from __future__ import annotations

import itertools
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

TOGETHER = "together"  # in a shard's folder: its siblings run beside it, under one top process
_SUFFIX = ".journal"
_SPLIT = "split"  # beside the siblings' folders
_encode = json.JSONEncoder().encode  # a case may mock json.dumps


class Result(NamedTuple):
    outcome: str  # passed, skipped, failed or error
    seconds: float = 0
    message: str = ""
    details: str = ""

    @property
    def is_failure(self) -> bool:
        return self.outcome in ("failed", "error")


@dataclass
class Session:
    """One run of pytest."""

    xml_file: Path
    results: dict[str, Result] = field(default_factory=dict)
    running: set[str] = field(default_factory=set)
    # Notes.
    dealt: list[str] | None = None  # this shard's cases, once they are collected
    split: str = ""  # a digest of which case goes to which shard
    # By function, two digests: of its parameters, and of which case has which.
    parameters: dict[str, list[str]] = field(default_factory=dict)
    mended: list[str] = field(default_factory=list)  # files and classes that collect again
    maxfail: int = 0
    cache_folder: str = ""
    durations_file: str = ""
    outputs: list[list[str]] = field(default_factory=list)  # kind, part and destination
    coverage: dict[str, Any] = field(default_factory=dict)
    was_disrupted: bool = False  # by pytest.exit, or the crash of an xdist worker
    has_ended: bool = False

    @property
    def is_cut_short(self) -> bool:
        if self.running or not self.has_ended:
            return True
        return self.was_disrupted and bool(self.unfinished)

    @property
    def finished(self) -> set[str]:
        return self.results.keys() - self.running

    @property
    def unfinished(self) -> set[str]:
        return {*(self.dealt or ()), *self.running} - self.finished


class Journal:
    def __init__(self, folder: Path) -> None:
        for number in itertools.count():
            self.path = folder / f"{number}{_SUFFIX}"
            try:
                self._file = self.path.open("xb", buffering=0)
                break
            except FileExistsError:
                continue
        self.is_first = number == 0
        self.running: dict[str, Result | None] = {}
        self.xml_file = _xml_file(self.path)

    def note(self, **notes: object) -> None:
        self._add("note", notes)

    def start(self, case: str) -> None:
        self.running[case] = None
        self._add("start", case)

    def judge(self, case: str, result: Result) -> None:
        """A failure stands, and is written at once, since the teardown may hang."""
        earlier = self.running.get(case)
        if not (earlier and earlier.is_failure):
            self.running[case] = result
            if result.is_failure:
                self._add("result", case, result, False)

    def finish(self, case: str) -> None:
        if case in self.running:
            self._add("result", case, self.running.pop(case), True)

    def close(self) -> None:
        with self._file:
            self.note(has_ended=True)

    def _add(self, *entry: object) -> None:
        self._file.write(f"{_encode(entry)}\n".encode())


def _xml_file(journal: Path) -> Path:
    return journal.with_suffix(".xml")


def share_split(folder: Path, shards: dict[str, int]) -> None:
    """For the sake of a sibling that dies before it has collected. The first to get here writes."""
    split = folder.with_name(_SPLIT)
    if split.exists():
        return
    draft = folder / f"{_SPLIT}.{os.getpid()}"  # an xdist worker's own
    draft.write_text(_encode(shards))
    draft.replace(split)


def shared_split(folder: Path) -> dict[str, int]:
    split = folder.with_name(_SPLIT)
    return json.loads(split.read_bytes()) if (folder / TOGETHER).exists() and split.exists() else {}


def sessions_in(folder: Path) -> list[Session]:
    paths = sorted(folder.glob(f"*{_SUFFIX}"), key=lambda path: int(path.stem))
    return list(map(_read, paths))


def _read(path: Path) -> Session:
    session = Session(_xml_file(path))
    with path.open("rb") as file:
        for line in file:
            try:
                entry = json.loads(line)
            except ValueError:
                break  # it was being written, or the disk is full
            match entry:
                case ["note", notes]:
                    vars(session).update(notes)
                case ["start", case]:
                    session.running.add(case)
                case ["result", case, result, is_final]:
                    if result:
                        session.results[case] = Result(*result)
                    if is_final:
                        session.running.discard(case)
    return session
