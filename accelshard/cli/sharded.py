"""What `accelshard exec --shards` and `--shard` show and check."""

from __future__ import annotations

import re
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from accelshard.cli.display import duration
from accelshard.errors import Error, counted, say
from accelshard.pool.jobs import job_count
from accelshard.pool.placement import seats, ticket_for
from accelshard.pool.pool import Pool
from accelshard.run import junit, launch, wrapper
from accelshard.run.settings import Settings
from accelshard.run.shards import MAX_SHARDS, Shard, ShardedRun, merge_durations, verify

_REPORT_FLAGS = {"--junitxml", "--junit-xml", "--gtest_output", "--xml_output_file"}


def run_shards(
    command: list[str],
    settings: Settings,
    environ: dict[str, str],
    count: str | None,
    position: str | None,
    junit_xml: Path | None,
) -> int:
    if count is not None and position is not None:
        raise Error("give --shards to run them all, or --shard to run one", "not both")
    with tempfile.TemporaryDirectory(prefix="accelshard-") as folder:
        stopped_by = 0
        if position is not None:
            shards = [shard := Shard(*_position(position), Path(folder))]
            shard.status = shard.run(command, settings, shard.environment(environ, bool(junit_xml)))
        else:
            total = _count(str(count), command, settings, environ)
            shards = [Shard(index, total, Path(folder)) for index in range(total)]
            for flag in _REPORT_FLAGS & {word.partition("=")[0] for word in command}:
                say(f"warning: the shards overwrite each other's {flag}; use our --junit-xml")
            # Given the caller's own XML_OUTPUT_FILE, the shards would overwrite each other.
            if not junit_xml and environ.get("XML_OUTPUT_FILE"):
                junit_xml = Path(environ["XML_OUTPUT_FILE"])
            run = ShardedRun(shards, command, settings, environ, bool(junit_xml))
            _follow(run)
            stopped_by = run.stopped_by
            merge_durations(shards)
        if junit_xml:
            suites = [
                s for one in shards for s in junit.suites_of(one.file("xml"), str(one), one.problem)
            ]
            junit.write(junit_xml, suites)
        if stopped_by:
            return -stopped_by
        verify(shards)
        return next((shard.status for shard in shards if shard.status), 0)


def _position(text: str) -> tuple[int, int]:
    numbers = re.fullmatch(r"(\d{1,9})/(\d{1,9})", "".join(text.split()))
    if not numbers or not int(numbers[1]) < int(numbers[2]) <= MAX_SHARDS:
        raise Error(
            f"--shard: {text!r} is not valid",
            f"write I/N with I from 0 to N-1, as in 0/4, and N up to {MAX_SHARDS}",
        )
    return int(numbers[1]), int(numbers[2])


def _count(text: str, command: list[str], settings: Settings, environ: dict[str, str]) -> int:
    """The number of shards, once it is known that they can start: one error is enough."""
    text = text.strip().lower()
    if text != "auto" and not (re.fullmatch(r"\d{1,9}", text) and 1 <= int(text) <= MAX_SHARDS):
        raise Error(
            f"--shards: {text!r} is not valid", f"give a number from 1 to {MAX_SHARDS}, or auto"
        )
    need = settings.need()
    launch.find_program(command[0], environ)
    devices = Pool(settings.pool).devices() if need.count else []
    most = None if wrapper.runs_on_cpu(need, devices) else seats(ticket_for(need, devices), devices)
    automatic = min(job_count(most, settings.rules.jobs, settings.pool.sysroot), MAX_SHARDS)
    return automatic if text == "auto" else int(text)


def _follow(run: ShardedRun) -> None:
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
