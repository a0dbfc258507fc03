"""A results folder. Each job adds a file with a name of its own, so hosts need no lock."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import Path

from accelshard.base.errors import Error
from accelshard.base.statedir import host_time
from accelshard.results import results_file
from accelshard.results.job import Job
from accelshard.results.journal import (
    PYTEST,
    Beginning,
    End,
    Header,
    Journal,
    Problem,
    add_to_results,
    line_of,
    stamped,
)
from accelshard.results.origin import digest_of_variables
from accelshard.results.results_file import COMMAND, FIRST_LINE, SUFFIX

RESULTS_VARIABLE = "ACCELSHARD_RESULTS"
MAX_FILE_BYTES = 1 << 30
_ID = re.compile(r"id=(\w+)")
_START = 200  # bytes, in which a file gives its job's id


def folder_from(option: str | None, environ: dict[str, str]) -> str:
    """Give the folder, or "". The variable is removed: a run that a test starts is not this one."""
    variable = environ.pop(RESULTS_VARIABLE, "").strip()
    if option is not None and not option.strip():
        raise Error("--results is empty", "give a folder")
    typed = option.strip() if option else variable
    return typed and os.path.abspath(os.path.expanduser(typed))


def shard_words(arguments: list[str]) -> tuple[str, ...]:
    """Give the values that have {shard}. They differ between jobs that run the same selection."""
    return tuple(re.findall(r"[^\s='\"]*\{shard\}[^\s'\"]*", " ".join(arguments)))


def with_results_file(
    folder: str, header: Header, run: Callable[[str], int], resumes: bool = False
) -> int:
    """Call `run` with the path of a new results file, or with "" if there is no folder."""
    path = folder and start_job(folder, header, resumes)
    try:
        status = run(path)
    except Error as error:
        with suppress(Error):
            add_to_results(
                path, Problem(text=error.cause, status=error.status), End(status=error.status)
            )
        raise
    add_to_results(path)  # fails if the run has lost its file, as to a `git clean`
    return status


def start_job(folder: str, header: Header, resumes: bool) -> str:
    name, header = os.urandom(8).hex(), stamped(header)
    shard = header.shard and f"shard-{header.shard.replace('/', '-of-')}."
    path = Path(folder, f"{shard}{re.sub(r'[^A-Za-z0-9.-]', '_', header.host)}.{name}{SUFFIX}")
    draft = path.with_name(f".{name}")
    try:
        os.makedirs(folder, exist_ok=True)
        beginning = Beginning(
            id=name,
            resumes=resumes,
            uid=os.geteuid(),
            environment=digest_of_variables(os.environ, os.getcwd()),
            wall_clocks_lead=round(time.time() - host_time(), 3),
            seen=_sizes_in(folder),
        )
        with draft.open("x") as file:  # so that no other host ever finds it empty
            file.write(FIRST_LINE)
            file.write(results_file.checked(COMMAND, line_of(beginning) + line_of(header)))
            file.flush()
            os.fsync(file.fileno())
        draft.rename(path)
    except OSError as error:
        with suppress(OSError):
            draft.unlink()
        raise results_file.unwritable(folder, error) from None
    return str(path)


def _sizes_in(folder: str) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for path in journal_files(folder):
        # Opened, since a network file system may otherwise give an old size.
        with suppress(OSError), open(path, encoding="ascii", errors="replace") as file:
            if found := _ID.search(file.read(_START)):
                sizes[found[1]] = max(os.fstat(file.fileno()).st_size, sizes.get(found[1], 0))
    return sizes


def _files_under(folder: str) -> Iterator[str]:
    """Leave out hidden files, which file systems and desktops make."""
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        raise _unreadable(folder, error) from None
    for entry in entries:
        if not entry.name.startswith("."):
            yield from _files_under(entry.path) if os.path.isdir(entry.path) else [entry.path]


def journal_files(folder: str) -> list[str]:
    return [p for p in _files_under(folder) if p.endswith(SUFFIX) and os.path.isfile(p)]


def read_results(sources: Collection[str], outputs: Collection[Path | None] = ()) -> list[Job]:
    """Read folders and files that hold only journals, apart from the caller's own `outputs`."""
    ours = {os.path.realpath(path) for path in outputs if path}
    found = [path for s in sources for path in (_files_under(s) if os.path.isdir(s) else [s])]
    paths = [path for path in found if os.path.realpath(path) not in ours]
    for path in paths:
        if not os.path.lexists(path):
            raise Error(f"{path} does not exist", "name a folder that --results was given")
        if not (path.endswith(SUFFIX) and os.path.isfile(path)):
            fix = f"move it out of the folder, or name only the *{SUFFIX} files"
            raise Error(f"{path} is not a journal of accelshard's", fix)
    if not (jobs := read_jobs(paths)):
        raise Error(
            f"no run has kept its results in {', '.join(sources)}",
            "give each job --results with that folder, or fetch their artifacts into it",
        )
    return jobs


def read_jobs(paths: list[str]) -> list[Job]:
    """Give each job once, by its longest copy, with earlier attempts before later ones."""
    jobs: dict[str, Job] = {}
    for job in map(_read, paths):
        copies = job, jobs.get(job.beginning.id, job)
        jobs[job.beginning.id] = max(copies, key=lambda copy: copy.size)
    running = [job for job in jobs.values() if not job.only_informed]
    return sorted(running, key=lambda job: (len(job.beginning.seen), job.beginning.id))


def _read(path: str) -> Job:
    try:
        with open(path, encoding="ascii", errors="replace") as file:
            results_file.check_first_line(path, first := file.readline(_START))
            if os.fstat(file.fileno()).st_size > MAX_FILE_BYTES:
                raise Error(f"{path} is over the limit of 1 GiB", "use more shards")
            text = file.read()
    except OSError as error:
        raise _unreadable(path, error) from None
    journals = list(map(Journal, results_file.journals_in(path, text)))
    pytests = [journal for journal in journals if journal.header.writer == PYTEST]
    commands = [each for each in journals if each.last(Beginning) and each.header.format]
    if not commands or len(pytests) + 1 != len(journals):
        raise results_file.damaged(path, "the beginning of a journal is missing")
    return Job([*pytests, *commands], path, len(first) + len(text))


def _unreadable(path: str, error: OSError) -> Error:
    return Error(f"cannot read {path}: {error.strerror}", "mend that, or leave it out")
