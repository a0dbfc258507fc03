"""`accelshard pytest`: start pytest with the plugin in charge, check its tally, and learn."""

from __future__ import annotations

import os
from pathlib import Path

from accelshard.base import scratch
from accelshard.base.errors import NOT_FOUND, Error, counted, say
from accelshard.base.values import for_shard
from accelshard.needs.need import Need
from accelshard.pytest_driver.suite_settings import SUITE_VARIABLE, Lesson, SuiteSettings
from accelshard.results import history
from accelshard.results.estimates import learn, path_for
from accelshard.results.outcome import Outcome
from accelshard.results.review import review
from accelshard.results.run_entry import RunEntry
from accelshard.wrapper import launch
from accelshard.wrapper.environment import PYTEST_VARIABLE, lease_variables
from accelshard.wrapper.plugin_offer import LOAD_PLUGIN, plugin_variables
from accelshard.wrapper.settings import Settings
from accelshard.wrapper.supervise import Supervisor

_VERSION_FLAGS = {"--version", "-V"}  # pytest answers before it loads any plugin


def run_suite(
    arguments: list[str],
    options: dict[str, str],
    position: tuple[int, int] | None,
    environ: dict[str, str],
) -> int:
    order = SuiteSettings(options=options, run=history.new_run_name())
    settings = order.settings(environ)
    scratch.fill_closed_streams()
    entry = RunEntry("accelshard pytest", settings.pool)
    return entry.around(lambda: _run(arguments, order, settings, position, environ, entry))


def _run(
    arguments: list[str],
    order: SuiteSettings,
    settings: Settings,
    position: tuple[int, int] | None,
    environ: dict[str, str],
    entry: RunEntry,
) -> int:
    program = _find_pytest(environ)
    environ = {name: value for name, value in environ.items() if name != PYTEST_VARIABLE}
    if position:
        index, total = position
        environ |= {"TEST_SHARD_INDEX": str(index), "TEST_TOTAL_SHARDS": str(total)}
        arguments = [for_shard(word, index) for word in arguments]
    command = ["pytest", *LOAD_PLUGIN, *arguments]
    project = Path(settings.rules.path).parent if settings.rules.path else Path.cwd()
    estimates = path_for(settings.estimates, project).absolute()

    with scratch.folder() as folder:
        order = order.replace(folder=str(folder), estimates=str(estimates))
        supervisor = Supervisor()
        if not supervisor.fork():
            launch.become(program, command, _controllers(environ, order, settings), None)
        import filelock  # noqa: F401 (learning needs it, and the time is free while pytest starts)

        status, _ = supervisor.wait(None)
        tally = order.read_tally()

    if not tally:
        if status == 0 and _VERSION_FLAGS.isdisjoint(arguments):
            raise Error(
                "pytest exited with 0 before its cases were accounted for",
                "look for a hook or a conftest that exits; pytest's main process sees no device",
            )
        return status
    if tally.outcomes:
        seconds = entry.seconds
        outcomes = [Outcome(**Lesson(*each)._asdict()) for each in tally.outcomes]
        learn(estimates, outcomes, tally.overflowed)
        entry.close_with(review(outcomes, seconds, tally.devices, tally.jobs))
    if tally.left_out:
        say(
            f"{counted(tally.selected, 'case')}: {tally.left_out} skipped for lack of hardware; "
            "--require-all would fail the run"
        )
    return status


def _find_pytest(environ: dict[str, str]) -> str:
    try:
        return os.path.abspath(launch.find_program("pytest", environ))
    except Error as error:
        if error.status != NOT_FOUND:
            raise
        fix = "activate its environment, or `pip install pytest pytest-xdist`"
        raise Error(error.cause, fix, NOT_FOUND) from None


def _controllers(
    environ: dict[str, str], order: SuiteSettings, settings: Settings
) -> dict[str, str]:
    """pytest's main process holds no lease, so it is shown no device."""
    return {
        **environ,
        **lease_variables(Need(gpus=0), None, settings, environ),
        **plugin_variables(["pytest"], environ, excluding=False),
        # Parameters that come from a set must be in one order in all workers.
        "PYTHONHASHSEED": environ.get("PYTHONHASHSEED") or "0",
        SUITE_VARIABLE: order.encode(),
    }
