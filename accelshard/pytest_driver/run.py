"""`accelshard pytest`: start pytest with the plugin in charge, learn, and give the verdict."""

from __future__ import annotations

import os
import signal
from pathlib import Path

from accelshard.base import processes
from accelshard.base.errors import FAILED, NOT_FOUND, Error, say
from accelshard.base.run_folder import fill_closed_streams, run_folder
from accelshard.base.statedir import host_time
from accelshard.base.values import for_shard
from accelshard.needs import Need
from accelshard.pool.held import HeldLease
from accelshard.pytest_driver import worker_defaults
from accelshard.pytest_driver.first_lease import hold_until_started, take_first_lease
from accelshard.pytest_driver.suite_settings import SUITE_VARIABLE, SuiteSettings
from accelshard.results import history
from accelshard.results.changes import Overhead
from accelshard.results.estimates import learn, path_for
from accelshard.results.folder import folder_from, shard_words, with_results_file
from accelshard.results.forecast import Forecast
from accelshard.results.job import Job, end_job
from accelshard.results.journal import PYTEST_DRIVER, End, Header, Journal, read_journals
from accelshard.results.periods import CLOSING, OTHER_RUNS, STARTING, Capacity, Period
from accelshard.results.review import Review, review
from accelshard.results.run_entry import RunEntry
from accelshard.results.verdict import verdict
from accelshard.wrapper import launch
from accelshard.wrapper.environment import PYTEST_VARIABLE, lease_variables
from accelshard.wrapper.job_folder import header_for
from accelshard.wrapper.plugin_offer import LOAD_PLUGIN, plugin_variables
from accelshard.wrapper.settings import Settings
from accelshard.wrapper.supervise import Supervisor

_INTERRUPTED, _NO_TESTS = 2, 5
_VERSION_FLAGS = {"--version", "-V"}  # pytest answers before it loads any plugin
_INFORMING_FLAGS = {*_VERSION_FLAGS, "--help", "-h"}


def run_suite(
    arguments: list[str],
    suite: SuiteSettings,
    position: tuple[int, int] | None,
    environ: dict[str, str],
) -> int:
    suite = suite.replace(run=history.new_run_name())
    results = folder_from(suite.options.get("results"), environ)
    if (resumes := "resume" in suite.options) and not results:
        raise Error("--resume has no journals to resume from", "add --results DIR")
    settings = suite.settings(environ)
    fill_closed_streams()
    entry = RunEntry("accelshard pytest", settings.pool)
    header = _header(settings, position)

    def run(results_file: str) -> int:
        kept = settings.replace(results_file=results_file or settings.results_file)
        return _run(
            arguments, suite.replace(results_file=results_file), kept, position, environ, entry
        )

    results = results if _INFORMING_FLAGS.isdisjoint(arguments) else ""
    return entry.around(lambda: with_results_file(results, header, run, resumes))


def forecast(
    arguments: list[str],
    suite: SuiteSettings,
    position: tuple[int, int] | None,
    environ: dict[str, str],
) -> list[Forecast]:
    """Collect the suite, and give what each case would get."""
    suite = suite.replace(run=history.new_run_name(), only_plans=True)
    fill_closed_streams()
    job, _, _ = _run_pytest(
        ["--collect-only", *arguments], suite, suite.settings(environ), position, environ
    )
    if job.status not in (0, _NO_TESTS) or job.end.is_early or job.cut_short:
        status = job.status if job.status and job.status > 0 else FAILED
        raise Error("pytest did not collect the suite, so there is no plan", "see above", status)
    return [each for journal in job.pytests for each in journal.entries(Forecast)]


def _run(
    arguments: list[str],
    suite: SuiteSettings,
    settings: Settings,
    position: tuple[int, int] | None,
    environ: dict[str, str],
    entry: RunEntry,
) -> int:
    job, estimates, waited = _run_pytest(arguments, suite, settings, position, environ)
    ended = host_time()
    entry.note_omissions(job)
    for journal in job.pytests:
        if (capacity := journal.last(Capacity)) and (attempts := journal.attempts):
            learn(estimates, attempts)
            found = _review(journal, capacity, entry.began, waited, ended)
            entry.close_with(found, suite.results_file)
        for hint in worker_defaults.hints(journal, environ):
            say(hint)
    return verdict([job]).announce()


def _review(
    journal: Journal, capacity: Capacity, began: float, waited: float, ended: float
) -> Review:
    """Review the whole command. pytest's journal has only the periods of its main loop."""
    of_loop = journal.entries(Period)
    periods = [
        Period(cause=OTHER_RUNS, began=began, ended=began + waited),
        Period(cause=STARTING, began=began + waited, ended=of_loop[0].began),
        *of_loop,
        Period(cause=CLOSING, began=of_loop[-1].ended, ended=ended),
    ]
    overhead = Overhead(capacity.start_seconds)
    return review(journal.attempts, periods, capacity, PYTEST_DRIVER, lambda _: overhead)


def _run_pytest(
    arguments: list[str],
    suite: SuiteSettings,
    settings: Settings,
    position: tuple[int, int] | None,
    environ: dict[str, str],
) -> tuple[Job, Path, float]:
    """Run pytest to its end. Give its journals, the estimates file, and its wait to start."""
    program = _find_pytest(environ)
    environ = {name: value for name, value in environ.items() if name != PYTEST_VARIABLE}
    if position:
        index, total = position
        environ |= {"TEST_SHARD_INDEX": str(index), "TEST_TOTAL_SHARDS": str(total)}
        settings = settings.replace(shard_words=shard_words(arguments))
        arguments = [for_shard(word, index) for word in arguments]
    command = ["pytest", *LOAD_PLUGIN, *arguments]
    project = Path(settings.rules.path).parent if settings.rules.path else Path.cwd()
    estimates = path_for(settings.estimates, project).absolute()

    with run_folder() as folder:
        suite = suite.replace(folder=str(folder), estimates=str(estimates))
        settings = settings.replace(journals=settings.journals or str(folder))
        only_informs = not _INFORMING_FLAGS.isdisjoint(arguments)
        lease = None if only_informs else take_first_lease(settings)
        holder = lease and hold_until_started(lease, str(folder))
        supervisor = Supervisor()
        if not supervisor.fork():
            if suite.only_plans:  # standard output is for the plan
                os.dup2(2, 1)
            # If we are killed, the suite must not run on with nobody to give its verdict.
            processes.prctl(processes.PR_SET_PDEATHSIG, signal.SIGTERM)
            launch.become(
                program, command, _main_environment(environ, suite, settings, lease), None
            )
        if holder:
            holder.start()
        import filelock  # noqa: F401 (learning needs it, and the time is free while pytest starts)

        status, _ = supervisor.wait(None)
        if status == _INTERRUPTED and supervisor.stopped_by in (signal.SIGTERM, signal.SIGHUP):
            status = -supervisor.stopped_by  # as plain pytest would have ended
        journals = read_journals(settings.journals)
        pytests = [journal for journal in journals if journal.header.run == suite.run]
        is_early = not pytests and _VERSION_FLAGS.isdisjoint(arguments)
        end = End(status=status, is_early=is_early)
        own = end_job(str(folder / "driver"), _header(settings, position), end, suite.results_file)
        return Job([*pytests, own.command]), estimates, lease.waited if lease else 0


def _header(settings: Settings, position: tuple[int, int] | None) -> Header:
    shard = "{}/{}".format(*position) if position else settings.shard
    return header_for(PYTEST_DRIVER, settings).replace(shard=shard)


def _find_pytest(environ: dict[str, str]) -> str:
    try:
        return os.path.abspath(launch.find_program("pytest", environ))
    except Error as error:
        if error.status != NOT_FOUND:
            raise
        fix = "activate its environment, or `pip install pytest pytest-xdist`"
        raise Error(error.cause, fix, NOT_FOUND) from None


def _main_environment(
    environ: dict[str, str], suite: SuiteSettings, settings: Settings, lease: HeldLease | None
) -> dict[str, str]:
    suite = suite.replace(first_lease=lease.own.name if lease else "", began=host_time())
    # Never as if it had whole devices, or a framework would take their memory for the whole run.
    need = Need(slots_per_device=2) if lease else Need(gpus=0)
    return {
        **environ,
        **lease_variables(need, lease, settings, environ),
        **plugin_variables(["pytest"], environ, excluding=False),
        # Parameters that come from a set must be in one order in all workers.
        "PYTHONHASHSEED": environ.get("PYTHONHASHSEED") or "0",
        SUITE_VARIABLE: suite.encode(),
    }
