"""The Outcome record."""

from __future__ import annotations

from accelshard.record import Record

CPU = "cpu"  # the architecture of a test that takes no lease


class Outcome(Record):
    """One attempt at one shard of a test."""

    test: str = ""
    shard: str = ""  # as 0/4; "" for a test that is not sharded
    arch: str = CPU
    seconds: float = 0.0  # from its lease to its end
    waited: float = 0.0
    status: int = 0
    timed_out: bool = False
