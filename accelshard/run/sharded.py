"""`exec --shards` and `--shard`: run the shards, merge what they wrote, and judge the whole."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Callable
from pathlib import Path

from accelshard.errors import say
from accelshard.pool.jobs import job_count
from accelshard.pool.placement import seats, ticket_for
from accelshard.pool.pool import Pool
from accelshard.run import junit, launch, wrapper
from accelshard.run.settings import Settings
from accelshard.run.shards import Shard, ShardedRun, merge_durations, verify

MAX_SHARDS = 1024
_REPORT_FLAGS = {"--junitxml", "--junit-xml", "--gtest_output", "--xml_output_file"}


def read_position(text: str) -> tuple[int, int]:
    numbers = re.fullmatch(r"(\d{1,9})/(\d{1,9})", "".join(text.split()))
    if not numbers or not int(numbers[1]) < int(numbers[2]) <= MAX_SHARDS:
        raise ValueError(f"write I/N with I from 0 to N-1, as in 0/4, and N up to {MAX_SHARDS}")
    return int(numbers[1]), int(numbers[2])


def read_total(text: str) -> int | None:
    """None for as many as can run at once."""
    if text == "auto":
        return None
    if not (re.fullmatch(r"\d{1,9}", text) and 1 <= int(text) <= MAX_SHARDS):
        raise ValueError(f"give a number from 1 to {MAX_SHARDS}, or auto")
    return int(text)


def run_one(
    command: list[str],
    settings: Settings,
    environ: dict[str, str],
    position: tuple[int, int],
    junit_xml: Path | None,
) -> int:
    with tempfile.TemporaryDirectory(prefix="accelshard-") as folder:
        shard = Shard(*position, Path(folder))
        shard.status = shard.run(command, settings, shard.environment(environ, bool(junit_xml)))
        _report([shard], junit_xml)
        return _judge([shard])


def run_all(
    command: list[str],
    settings: Settings,
    environ: dict[str, str],
    total: int | None,
    junit_xml: Path | None,
    follow: Callable[[ShardedRun], None],
) -> int:
    """`follow` shows the shards as they finish."""
    # Whatever would stop every shard is found here, since one error is enough.
    launch.find_program(command[0], environ)
    total = _count(total, settings)
    for flag in _REPORT_FLAGS & {word.partition("=")[0] for word in command}:
        say(f"warning: the shards overwrite each other's {flag}; use our --junit-xml")
    # Given the caller's own XML_OUTPUT_FILE, the shards would overwrite each other.
    if not junit_xml and environ.get("XML_OUTPUT_FILE"):
        junit_xml = Path(environ["XML_OUTPUT_FILE"])
    with tempfile.TemporaryDirectory(prefix="accelshard-") as folder:
        shards = [Shard(index, total, Path(folder)) for index in range(total)]
        run = ShardedRun(shards, command, settings, environ, bool(junit_xml))
        follow(run)
        _report(shards, junit_xml)
        merge_durations(shards)
        return -run.stopped_by or _judge(shards)


def _count(total: int | None, settings: Settings) -> int:
    need = settings.need()
    looks = need.count or settings.pool.min_devices
    devices = Pool(settings.pool).devices_for_test() if looks else []
    most = None if wrapper.runs_on_cpu(need, devices) else seats(ticket_for(need, devices), devices)
    return total or min(job_count(most, settings.rules.jobs, settings.pool.sysroot), MAX_SHARDS)


def _report(shards: list[Shard], junit_xml: Path | None) -> None:
    if junit_xml:
        suites = []
        for shard in shards:
            suites += junit.suites_of(shard.file("xml"), str(shard), shard.problem)
        junit.write(junit_xml, suites)


def _judge(shards: list[Shard]) -> int:
    verify(shards)
    return next((shard.status for shard in shards if shard.status), 0)
