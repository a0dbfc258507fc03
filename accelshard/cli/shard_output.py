"""What `accelshard exec --shards` shows."""

from __future__ import annotations

import shutil
import sys
from contextlib import suppress

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from accelshard.cli.display import duration
from accelshard.errors import counted, say
from accelshard.run.shards import Shard, ShardedRun


def follow(run: ShardedRun) -> None:
    terminal = Console(stderr=True)
    progress = Progress(
        "{task.description}",
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        console=terminal,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
        disable=not terminal.is_terminal,
    )
    task = progress.add_task("accelshard: shards", total=len(run.shards))
    say(f"running {counted(len(run.shards), 'shard')}")
    failed = []
    progress.start()
    for shard in run.finished():
        if not progress.disable:
            progress.stop()  # the bar would be drawn into the shard's output
        if shard.problem:
            failed.append(shard)
            say(f"{shard} failed after {duration(shard.seconds)}; its output comes last")
        else:
            _show(shard, f"passed in {duration(shard.seconds)}")
        progress.update(task, advance=1, description=f"accelshard: shards, {len(failed)} failed")
        progress.start()
    if not progress.disable:
        progress.stop()
    for shard in failed:
        _show(shard, f"failed ({shard.problem})")
    passed = len(run.shards) - len(failed)
    say(f"{counted(len(run.shards), 'shard')}: {passed} passed, {len(failed)} failed")


def _show(shard: Shard, outcome: str) -> None:
    say(f"{shard} {outcome}:")
    # It may have been stopped before it began; and with no reader, the other shards still run.
    with suppress(FileNotFoundError, BrokenPipeError), shard.file("log").open("rb") as log:
        if sys.stdout:
            shutil.copyfileobj(log, sys.stdout.buffer)
            sys.stdout.flush()
