"""Journal entries by which a shard's pytest tells its wrapper what to merge, and where it lies."""

from __future__ import annotations

from accelshard.base.record import Record


class OutputFile(Record):
    KIND = "output"

    format: str = ""
    part: str = ""  # what this shard writes
    destination: str = ""  # what the user asked for


class DurationsFile(Record):
    """The shard's part lies beside it."""

    KIND = "durations"

    path: str = ""


class CacheFolder(Record):
    """pytest's, in which the wrapper updates the record of failures."""

    KIND = "cache"

    path: str = ""


class CollectsAgain(Record):
    """Files and classes that were in that record, since they could not be collected."""

    KIND = "collects-again"

    collectors: tuple[str, ...] = ()


class FailureLimit(Record):
    """--maxfail, which holds for the shards together."""

    KIND = "maxfail"

    count: int = 0


class Coverage(Record):
    """What pytest-cov was asked to measure and report."""

    KIND = "coverage"

    part: str = ""
    destination: str = ""
    appends: bool = False
    only_if_passed: bool = False
    options: tuple[str, ...] = ()
    python: str = ""
    folder: str = ""
    variables: dict[str, str] = {}

    @property
    def is_shared(self) -> bool:
        """Otherwise the user gave this shard a data file of its own."""
        return self.part != self.destination
