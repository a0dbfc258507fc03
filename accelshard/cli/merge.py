"""`accelshard merge`."""

from __future__ import annotations

import gc
import os
from pathlib import Path
from typing import Any

import click

from accelshard.base import files
from accelshard.base.errors import Error, counted, printable, say
from accelshard.cli import options
from accelshard.merging import merged_junit
from accelshard.report import display
from accelshard.results import durations
from accelshard.results.folder import folder_from, read_results
from accelshard.results.job import Job
from accelshard.results.merged import Merged
from accelshard.results.merged_verdict import merged_verdict, problems_of
from accelshard.wrapper.settings import is_on

_MOST_SHOWN = 20  # failures, with their details
_FILE = click.Path(dir_okay=False, readable=False, path_type=Path)


@click.command("merge")
@options.settings("require-all")
@click.option("--junit-xml", "--junitxml", type=_FILE, help="Write every case to one JUnit file.")
@click.option("--durations", "durations_file", type=_FILE, help="Update this durations file.")
@click.argument("folders", metavar="DIR...", nargs=-1)
def command(
    folders: tuple[str, ...], junit_xml: Path | None, durations_file: Path | None, **values: Any
) -> int:
    """Give one verdict on the runs that kept their results in these folders.

    It fails unless every shard has ended and every collected case is accounted for. It needs no
    GPU and none of the tests. DIR is ACCELSHARD_RESULTS by default.

    \b
    Examples:
      accelshard merge results
      accelshard merge --require-all --junit-xml report.xml results-*
    """
    for name, path in (("--junit-xml", junit_xml), ("--durations", durations_file)):
        if path and not path.name:
            raise Error(f"{name} is empty", "give a file's name")
    sources = [folder for folder in folders or [folder_from(None, dict(os.environ))] if folder]
    if not sources:
        raise Error("there is nothing to merge", "name the folder that the jobs gave --results")
    require_all = is_on("require-all", options.given(values), dict(os.environ))
    gc.disable()  # nothing here is garbage, and collecting would make the time grow faster
    merged = Merged(read_results(sources, [junit_xml, durations_file]))
    problems = problems_of(merged, require_all)
    if junit_xml:
        merged_junit.write(junit_xml, merged, problems)
    if not (junit_xml and files.is_stream(junit_xml)):
        _show_failures(merged)
        rows = (
            _row(job, merged)
            for job in sorted(merged.jobs, key=lambda job: (-job.position[1], job.position))
        )
        display.console().print(display.table(("Shard", "Host", "Devices", "Cases", "Ended"), rows))
    status = merged_verdict(merged, problems, require_all).announce()
    if durations_file:
        durations.update(durations_file, recorded := merged.durations())
        say(f"wrote the durations of {counted(len(recorded), 'case')} to {durations_file}")
    return status


def _show_failures(merged: Merged) -> None:
    failed = [case for _, case in sorted(merged.cases.items()) if case.standing.outcome.has_failed]
    for case in failed[:_MOST_SHOWN]:
        if details := case.standing.outcome.details:
            lines = [f"___ {case.standing.outcome.test} ___", *details.splitlines(), ""]
            click.echo("\n".join(map(printable, lines)))
    for case in failed:
        last, passes = case.standing.outcome, [each for each in case.results if each.has_passed]
        line = f"{last.result.upper()} {last.test}, on {case.standing.place}"
        if passes:
            line += f" (it passed on {passes[-1].place}, but not in a retry of this)"
        click.echo(printable(" - ".join([line, *last.message.splitlines()[:1]])))


def _row(job: Job, merged: Merged) -> tuple[object, ...]:
    sessions = merged.sessions_of[job]
    kinds = sessions[0].hardware.devices if sessions[0].hardware else ()
    devices = ", ".join(f"{kinds.count(kind)} x {kind}" for kind in dict.fromkeys(kinds))
    ending = "not at all" if job.status is None else job.problem or "passed"
    cases = sum(len(session.results) for session in sessions)
    return job.header.shard or "all", job.header.host, devices or "-", cases, ending
