"""What `accelshard exec --shards` shows."""

from __future__ import annotations

import os
import select
import sys
import time
from contextlib import suppress

from accelshard.base.errors import Error, counted, duration, say
from accelshard.cli.output import CLOSED, unwritable
from accelshard.merging.shard import Shard
from accelshard.shards.runner import ShardRunner

_TICK = 0.25
_PATIENCE_AFTER_CANCEL = 5  # seconds for a reader that has stalled
_MOST_NAMED = 5


class ShardOutput:
    def __init__(self, runner: ShardRunner) -> None:
        self.failure: Error | None = None
        self._runner = runner
        self._bytes_shown: dict[int, int] = {}
        self._failed: list[Shard] = []  # and not yet shown
        self._is_readable = True
        self._is_following = True
        self._bar = _Bar(runner.shards) if os.isatty(2) else None

    def follow(self) -> None:
        runner = self._runner
        say(f"running {counted(len(runner.shards), 'shard')}")
        has_seen_cancel = False
        while runner.is_running or runner.ended:
            if not runner.ended:
                if self._bar:
                    self._bar.draw()
                runner.handle_event(_TICK)
            if runner.ended:
                self._take(runner.ended.popleft())
            if runner.cancelled_by:  # SIGKILL may come next
                self._show_failed()
                if not has_seen_cancel:
                    self._show_running()
                has_seen_cancel = True
        self._show_failed()
        self._is_following = False

    def _take(self, shard: Shard) -> None:
        if self._bar:
            self._bar.hide()
        if shard.was_stopped:
            if shard.file("started").exists():
                self._show(shard, "was stopped")
        elif shard.job.problem:
            self._failed.append(shard)
            if self._runner.is_running and not self._runner.cancelled_by:
                say(f"{shard} failed after {duration(shard.seconds)}; its output comes last")
        else:
            self._show(shard, f"passed in {duration(shard.seconds)}")

    def _show_running(self) -> None:
        for shard in self._runner.shards:
            if shard.job.status is None and shard.file("started").exists():
                self._show(shard, "was running at the cancel")

    def _show_failed(self) -> None:
        while self._failed:
            shard = self._failed.pop(0)
            self._show(shard, f"failed ({shard.job.problem})")
            for session in shard.job.pytests:
                if session.running:
                    cases = ", ".join(sorted(session.running)[:_MOST_NAMED])
                    left = len(session.unfinished - session.running)
                    say(f"{shard} ended in {cases}; {counted(left, 'case')} did not start")

    def _show(self, shard: Shard, outcome: str) -> None:
        """Print as much of a shard's output as has not been shown."""
        if self._bar:
            self._bar.hide()
        if self._wait_for_room(2):
            say(f"{shard} {outcome}:")
        with suppress(FileNotFoundError), shard.file("log").open("rb") as log:
            log.seek(self._bytes_shown.get(shard.index, 0))
            end = shard.file("log").stat().st_size  # a running shard may never stop writing
            while self._is_readable and log.tell() < end and (chunk := log.read(1 << 16)):
                self.write(chunk)
            self._bytes_shown[shard.index] = log.tell()

    def write(self, output: bytes) -> None:
        try:
            while output and self._is_readable and self._wait_for_room(1):
                if sys.__stdout__ is None:
                    raise CLOSED
                with suppress(BlockingIOError):
                    written = os.write(1, output[: select.PIPE_BUF])
                    output = output[written:]
        except BrokenPipeError:
            self._is_readable = False  # the reader chose to leave, and the shards go on
        except OSError as error:
            self._is_readable, self.failure = False, unwritable(error)

    def _wait_for_room(self, stream: int) -> bool:
        """Wait until a stream is writable. Signals and exits are handled, so none is delayed."""
        began = time.monotonic()
        while not select.select([], [stream], [], _TICK)[1]:
            if self._is_following:
                self._runner.handle_event(0)
            if self._runner.cancelled_by and time.monotonic() > began + _PATIENCE_AFTER_CANCEL:
                self._is_readable = False
                return False
        return True


class _Bar:
    def __init__(self, shards: list[Shard]) -> None:
        from rich.console import Console  # here, since only a terminal needs it
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

        self._shards = shards
        self._progress = Progress(
            "{task.description}",
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            console=Console(stderr=True),
            auto_refresh=False,  # which would take a thread
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._task = self._progress.add_task("", total=len(shards))

    def draw(self) -> None:
        ended = [shard for shard in self._shards if shard.job.status is not None]
        description = f"accelshard: shards, {sum(bool(s.job.status) for s in ended)} failed"
        self._progress.update(self._task, completed=len(ended), description=description)
        self._progress.start()
        self._progress.refresh()

    def hide(self) -> None:
        if self._progress.live.is_started:
            self._progress.stop()
