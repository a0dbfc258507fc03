"""`exec --shards` and `--shard`: run the shards, merge what they wrote, and judge the whole."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Protocol

from accelshard.base.errors import FAILED, Error, say
from accelshard.base.run_folder import fill_closed_streams, run_folder
from accelshard.base.values import for_shard
from accelshard.merging import coverage
from accelshard.merging.merge import merge, merge_durations
from accelshard.merging.shard import TOGETHER, Shard
from accelshard.pool import Pool
from accelshard.pool.capacity import job_count, most_at_once
from accelshard.pool.placement import ticket_for
from accelshard.results.folder import folder_from, shard_words, with_results_file
from accelshard.results.journal import EXEC
from accelshard.results.verdict import verdict
from accelshard.shards import slurm
from accelshard.shards.other_programs import OtherProgram
from accelshard.shards.output_copy import copying_output
from accelshard.shards.runner import ShardRunner, end_shard, environment_of, settings_of
from accelshard.wrapper import launch, run_test
from accelshard.wrapper.job_folder import header_for
from accelshard.wrapper.leasing import NoAcceleratorError
from accelshard.wrapper.measuring import measuring
from accelshard.wrapper.settings import Settings

MAX_SHARDS = 1024
_REPORT_FLAGS = ("--gtest_output", "--xml_output_file")
_XML_FLAG = re.compile(r"(--gtest_output=xml:|--xml_output_file=)(?!.*\{shard\})(.*[^/])")


class Display(Protocol):
    failure: Error | None  # to write the output

    def follow(self) -> None:
        """Wait for the shards, and show each, until all have ended."""

    def write(self, output: bytes) -> None: ...


def read_position(text: str) -> tuple[int, int]:
    numbers = re.fullmatch(r"(\d{1,9})/(\d{1,9})", "".join(text.split()))
    if not numbers or not int(numbers[1]) < int(numbers[2]) <= MAX_SHARDS:
        raise ValueError(f"write I/N with I from 0 to N-1, as in 0/4, and N up to {MAX_SHARDS}")
    return int(numbers[1]), int(numbers[2])


def read_total(text: str) -> int | None:
    """Read --shards. None stands for as many as can run at once."""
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
    results: str | None,
) -> int:
    fill_closed_streams()
    junit_xml, results = _report_file(junit_xml, environ), folder_from(results, environ)
    header = header_for(EXEC, settings).replace(shard="{}/{}".format(*position))

    def run(results_file: str) -> int:
        kept = settings.replace(results_file=results_file, shard_words=shard_words(command))
        with run_folder() as folder:
            return _run_one(command, kept, environ, Shard(*position, folder), junit_xml)

    return with_results_file(results, header, run)


def _run_one(
    command: list[str],
    settings: Settings,
    environ: dict[str, str],
    shard: Shard,
    junit_xml: Path | None,
) -> int:
    with_xml = bool(junit_xml or settings.results_file)
    environ = environment_of(shard, environ, with_xml)
    status: int | None = None
    other = OtherProgram(settings.results_file, command, environ) if settings.results_file else None
    follow = other.follow if other else None
    try:
        with copying_output(shard.file("log"), follow) if with_xml else nullcontext():
            status = run_test(command, settings_of(shard, settings), environ)
    except Error as error:
        status = status or error.status
        raise
    finally:
        # A script may have been stopped before it came to its pytest.
        if other and shard.file("status").exists():
            shard.read_journals()
            if not shard.job.pytests:
                other.finish(shard, status)
        end_shard(shard, EXEC, settings, status)
        is_written = merge([shard], junit_xml)
    return verdict([shard.job]).announce() or (0 if is_written else FAILED)


def run_all(
    command: list[str],
    settings: Settings,
    environ: dict[str, str],
    total: int | None,
    junit_xml: Path | None,
    display_of: Callable[[ShardRunner], Display],
) -> int:
    fill_closed_streams()
    # Whatever would stop every shard is found here, since one error is enough.
    launch.find_program(for_shard(command[0], 0), environ)
    total = _count(total, settings)
    if not (junit_xml or environ.get("GTEST_OUTPUT")):
        command, junit_xml = _take_over_report(command)
    _warn_of_shared_reports(command, environ)
    slurm.warn_of_unsharded_tasks(environ)
    junit_xml = _report_file(junit_xml, environ)
    with run_folder() as folder, _one_sampler(settings) as samples:
        settings = settings.replace(samples=samples)
        shards = [Shard(index, total, folder / str(index)) for index in range(total)]
        for shard in shards:
            shard.folder.mkdir()
            if total > 1:
                shard.file(TOGETHER).touch()
        runner = ShardRunner(shards, command, settings, environ)
        runner.on_cancel = lambda: _merge_so_far(shards, junit_xml)
        runner.start(with_xml=bool(junit_xml))
        display = display_of(runner)
        display.follow()
        # A cancel is held back until the reports are safe.
        is_written = merge(shards, junit_xml) & merge_durations(shards)
        runner.close()
        status = verdict([shard.job for shard in shards]).announce()
        if runner.cancelled_by:
            return -runner.cancelled_by
        if runner.failure_to_start:
            raise runner.failure_to_start
        sessions = [shard.pytests for shard in shards]
        if not coverage.merge(sessions, environ, not status, display.write):
            say("the shards' coverage, taken together, is too low")
            status = status or 1
        if display.failure:
            say(str(display.failure))
        return status or (0 if is_written and not display.failure else FAILED)


def _one_sampler(settings: Settings) -> AbstractContextManager[str]:
    need = settings.need()
    if not (need.count and settings.measures(need)):
        return nullcontext("")
    return measuring([d for d in Pool(settings.pool).devices() if d.usable], settings)


def _report_file(junit_xml: Path | None, environ: dict[str, str]) -> Path | None:
    callers = environ.get("XML_OUTPUT_FILE")
    return junit_xml or (Path(callers) if callers else None)


def _merge_so_far(shards: list[Shard], junit_xml: Path | None) -> None:
    """Write the reports at a cancel, which CI may follow with SIGKILL before the shards end."""
    for shard in shards:
        shard.read_journals()
    merge(shards, junit_xml, is_final=False)


def _take_over_report(command: list[str]) -> tuple[list[str], Path | None]:
    """Make googletest's or absltest's XML file the merged report, or each shard would replace it.

    Without the flag, each shard writes to its own XML_OUTPUT_FILE.
    """
    named = {word: found[2] for word in command if (found := _XML_FLAG.fullmatch(word))}
    if len(named) != 1:
        return command, None
    [(flag, path)] = named.items()
    return [word for word in command if word != flag], Path(path)


def _warn_of_shared_reports(command: list[str], environ: dict[str, str]) -> None:
    """Warn of a googletest or absltest report that all shards write. pytest's are merged."""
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
    if settings.require_all and need.count and need.runs_on_cpu(devices):
        raise NoAcceleratorError(devices)
    most = None if need.runs_on_cpu(devices) else most_at_once(ticket_for(need, devices), devices)
    return total or min(job_count(most, settings.rules.jobs, settings.pool.sysroot), MAX_SHARDS)
