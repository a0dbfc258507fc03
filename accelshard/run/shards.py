"""Running a program's shards by Bazel's protocol, each under a lease of its own."""

from __future__ import annotations

import os
import signal
import time
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from accelshard.errors import FAILED, Error, outcome, say
from accelshard.record import Record
from accelshard.run import durations, launch, processes
from accelshard.run.environment import PYTEST_VARIABLE
from accelshard.run.relay import Relay
from accelshard.run.settings import Settings
from accelshard.run.wrapper import run_test


class Receipt(Record):
    """What our pytest plugin writes in the status file. Other programs leave it empty."""

    split: str = ""  # a digest of which case goes to which shard
    durations_file: str = ""


@dataclass
class Shard:
    index: int
    total: int
    folder: Path
    status: int | None = None
    seconds: float = 0

    def __str__(self) -> str:
        return f"shard {self.index}/{self.total}"

    def file(self, kind: str) -> Path:
        return self.folder / f"{self.index}.{kind}"

    def environment(self, environ: dict[str, str], with_xml: bool) -> dict[str, str]:
        protocol = {
            "SHARD_INDEX": str(self.index),
            "TOTAL_SHARDS": str(self.total),
            "SHARD_STATUS_FILE": str(self.file("status")),
        }
        variables = {f"{p}_{k}": value for p in ("TEST", "GTEST") for k, value in protocol.items()}
        variables["TEST_PREMATURE_EXIT_FILE"] = str(self.file("unfinished"))
        if with_xml:
            variables["XML_OUTPUT_FILE"] = str(self.file("xml"))
        return {k: v for k, v in environ.items() if k != PYTEST_VARIABLE} | variables

    def run(self, command: list[str], settings: Settings, environ: dict[str, str]) -> int:
        settings = settings.replace(shard_index=str(self.index), total_shards=str(self.total))
        return run_test(command, settings, environ)

    @property
    def ignored_protocol(self) -> bool:
        return self.status == 0 and not self.file("status").exists()

    @property
    def exited_early(self) -> bool:
        return self.status == 0 and self.file("unfinished").exists()

    @property
    def problem(self) -> str:
        if self.ignored_protocol:
            return "ignored the sharding protocol"
        if self.exited_early:
            return "exited before its cases had run"
        return outcome(self.status) if self.status else ""

    def receipt(self) -> Receipt:
        try:
            return Receipt.decode(self.file("status").read_text())
        except (OSError, ValueError):
            return Receipt()


class ShardedRun:
    def __init__(
        self,
        shards: list[Shard],
        command: list[str],
        settings: Settings,
        environ: dict[str, str],
        with_xml: bool,
    ) -> None:
        """Starts every shard. Those that find no room wait in the pool's queue."""
        self.shards = shards
        self._started = time.monotonic()
        self._relay = Relay()
        self._by_pid = {}
        for shard in shards:
            if not (pid := self._relay.fork()):
                _become_shard(shard, command, settings, shard.environment(environ, with_xml))
            self._by_pid[pid] = shard

    def finished(self) -> Iterator[Shard]:
        """Each shard as it ends."""
        while self._relay.running:
            for pid, status in self._relay.wait(1).items():
                shard = self._by_pid[pid]
                shard.status, shard.seconds = status, time.monotonic() - self._started
                for sibling in self._relay.running if shard.ignored_protocol else ():
                    processes.send(sibling, signal.SIGTERM)
                yield shard
        self._relay.close()

    @property
    def stopped_by(self) -> int:
        return self._relay.stopped_by


def _become_shard(
    shard: Shard, command: list[str], settings: Settings, environ: dict[str, str]
) -> NoReturn:
    status = FAILED
    try:
        log = os.open(shard.file("log"), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(log, 1)
        os.dup2(log, 2)
        status = shard.run(command, settings, environ)
    except Error as error:
        say(str(error))
        status = error.status
    except Exception:
        traceback.print_exc()
    finally:
        launch.exit_like(status)


def verify(shards: list[Shard]) -> None:
    """Raise Error unless the shards between them ran each case once."""
    if any(shard.ignored_protocol for shard in shards):
        raise Error(
            "the program ignores Bazel's sharding protocol (it never touched "
            "TEST_SHARD_STATUS_FILE), so each shard would run every case",
            "run it without shards",
        )
    if early := [str(shard) for shard in shards if shard.exited_early]:
        raise Error(f"{', '.join(early)} exited with 0 too early", "find the case that calls exit")
    if len({shard.receipt().split for shard in shards} - {""}) > 1:
        raise Error(
            "the shards collected different cases, so some may not have run",
            "give parametrized cases ids that do not depend on chance, time or the device",
        )


def merge_durations(shards: list[Shard]) -> None:
    for shard in shards:
        if name := shard.receipt().durations_file:
            part = durations.part_of(Path(name), shard.index, shard.total)
            durations.update(Path(name), durations.read(part))
            part.unlink()
