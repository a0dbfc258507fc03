"""`exec --shards` and `--shard`: run the shards, merge what they wrote, and judge the whole."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Protocol

from accelshard.errors import FAILED, Error, say
from accelshard.pool.jobs import job_count
from accelshard.pool.placement import seats, ticket_for
from accelshard.pool.pool import Pool
from accelshard.run import launch, merging, scratch, wrapper
from accelshard.run.environment import for_shard
from accelshard.run.measuring import measuring
from accelshard.run.reports import coverage
from accelshard.run.reports.journal import TOGETHER
from accelshard.run.settings import Settings
from accelshard.run.shards import Shard, verify
from accelshard.run.siblings import Siblings

MAX_SHARDS = 1024
_REPORT_FLAGS = ("--gtest_output", "--xml_output_file")


class View(Protocol):
    failure: Error | None  # to write the output

    def follow(self) -> None:
        """Attend to the shards, and show each, until all have ended."""

    def write(self, output: bytes) -> None: ...

    def conclude(self) -> None: ...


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
    scratch.fill_closed_streams()
    junit_xml = _report_file(junit_xml, environ)
    with scratch.folder() as folder:
        shard = Shard(*position, folder)
        environ = shard.environment(environ, bool(junit_xml))
        try:
            with scratch.copying_output(shard.file("log")) if junit_xml else nullcontext():
                shard.status = wrapper.run_test(command, shard.settings(settings), environ)
        except Error as error:
            shard.status = shard.status or error.status
            raise
        finally:
            shard.read_journals()
            is_written = merging.merge([shard], junit_xml)
        verify([shard])
        return shard.status or (0 if is_written else FAILED)


def run_all(
    command: list[str],
    settings: Settings,
    environ: dict[str, str],
    total: int | None,
    junit_xml: Path | None,
    view_of: Callable[[Siblings], View],
) -> int:
    scratch.fill_closed_streams()
    # Whatever would stop every shard is found here, since one error is enough.
    launch.find_program(for_shard(command[0], 0), environ)
    total = _count(total, settings)
    _warn_of_shared_reports(command, environ)
    junit_xml = _report_file(junit_xml, environ)
    with scratch.folder() as folder, _one_sampler(settings) as samples:
        settings = settings.replace(samples=samples)
        shards = [Shard(index, total, folder / str(index)) for index in range(total)]
        for shard in shards:
            shard.folder.mkdir()
            if total > 1:
                shard.file(TOGETHER).touch()
        siblings = Siblings(shards, command, settings, environ)
        siblings.on_cancel = lambda: _merge_so_far(shards, junit_xml)
        siblings.start(with_xml=bool(junit_xml))
        view = view_of(siblings)
        view.follow()
        # A cancel is held back until the reports are safe.
        is_written = merging.merge(shards, junit_xml) & merging.merge_durations(shards)
        siblings.close()
        view.conclude()
        if siblings.cancelled_by:
            return -siblings.cancelled_by
        if siblings.failure_to_start:
            raise siblings.failure_to_start
        status = next((s.status for s in shards if s.status and not s.was_stopped), 0)
        verify(shards)
        sessions = [shard.sessions for shard in shards]
        if not coverage.merge(sessions, environ, not status, view.write):
            say("the shards' coverage, taken together, is too low")
            status = status or 1
        if view.failure:
            say(str(view.failure))
        return status or (0 if is_written and not view.failure else FAILED)


def _one_sampler(settings: Settings) -> AbstractContextManager[str]:
    need = settings.need()
    if not (need.count and settings.measures(need)):
        return nullcontext("")
    return measuring([d for d in Pool(settings.pool).devices() if d.usable], settings)


def _report_file(junit_xml: Path | None, environ: dict[str, str]) -> Path | None:
    callers = environ.get("XML_OUTPUT_FILE")
    return junit_xml or (Path(callers) if callers else None)


def _merge_so_far(shards: list[Shard], junit_xml: Path | None) -> None:
    """A CI system follows its cancel with SIGKILL, whether or not the shards have ended."""
    for shard in shards:
        shard.read_journals()
    merging.merge(shards, junit_xml, is_final=False)


def _warn_of_shared_reports(command: list[str], environ: dict[str, str]) -> None:
    """pytest's are kept apart by the plugin."""
    paths = {"GTEST_OUTPUT": environ.get("GTEST_OUTPUT", "")}
    for word, following in zip(command, [*command[1:], ""], strict=True):
        flag, _, path = word.partition("=")
        if flag in _REPORT_FLAGS:
            paths[flag] = path or following
    for name, path in paths.items():
        if path and (name not in _REPORT_FLAGS or for_shard(path, 0) == path):
            say(
                f"warning: the shards overwrite each other's {name}; use our --junit-xml, "
                "or put {shard} in an argument's path"
            )


def _count(total: int | None, settings: Settings) -> int:
    need = settings.need()
    looks = need.count or settings.pool.min_devices
    devices = Pool(settings.pool).devices_for_test() if looks else []
    most = None if wrapper.runs_on_cpu(need, devices) else seats(ticket_for(need, devices), devices)
    return total or min(job_count(most, settings.rules.jobs, settings.pool.sysroot), MAX_SHARDS)
