"""Keeping apart the files that pytest and its plugins would write to one path in every shard."""

from __future__ import annotations

import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import pytest

from accelshard.base import files
from accelshard.base.errors import say
from accelshard.merging.requests import REPLAY_FLAGS, Coverage, OutputFile, own_python
from accelshard.pytest_plugin.ini import ini_value
from accelshard.pytest_plugin.journaling import Journaling
from accelshard.pytest_plugin.leases import set_environment
from accelshard.pytest_plugin.runner import Runner

# By the option's name in pytest: its flag, and how its parts are merged.
_OUTPUTS = {
    "json_report_file": ("--json-report-file", "json"),
    "htmlpath": ("--html", "html"),
    "log_file": ("--log-file", "lines"),
    "report_log": ("--report-log", "lines"),
    "csv_path": ("--csv", "csv"),
    "ctrf": ("--ctrf", "ctrf"),
}
_CANNOT_BE_KEPT_APART = {
    "benchmark_json": "--benchmark-json",
    "store_durations": "--store-durations",
}


def keep_apart(
    config: pytest.Config, runner: Runner, journal: Journaling | None, users_xml: str
) -> None:
    """Give this shard its own output files. No journal: an xdist worker, or no wrapper to merge."""
    is_worker = hasattr(config, "workerinput")
    if not is_worker:
        _keep_temporary_folders_apart(config, runner)
    outputs, shared = [], []
    if users_xml and not files.is_stream(Path(users_xml)):
        destination = config.invocation_params.dir / users_xml
        outputs.append(OutputFile(format="junit", destination=str(destination)))
        if not (runner.has_siblings or runner.has_to_itself(users_xml)):
            shared.append("--junitxml")
    for option, (flag, kind) in _OUTPUTS.items():
        if not (typed := _path_in(config, option)):
            continue
        destination = part = config.invocation_params.dir / typed
        if runner.has_siblings:
            if not runner.has_to_itself(typed):
                part = part.with_name(f"{part.stem}.shard-{runner.shard_index}{part.suffix}")
                setattr(config.option, option, str(part))
            if not is_worker:
                part.unlink(missing_ok=True)  # an earlier run's would be merged after a crash
            outputs.append(OutputFile(format=kind, part=str(part), destination=str(destination)))
        elif not runner.has_to_itself(typed):
            shared.append(flag)
    shared += [flag for name, flag in _CANNOT_BE_KEPT_APART.items() if config.getoption(name, None)]
    if _is_under_coverage_run(config, runner):
        shared.append("`coverage run` (without -p)")
    if journal:
        if any(each.format in REPLAY_FLAGS for each in outputs):
            from accelshard.pytest_plugin.report_log import ReportLog

            config.pluginmanager.register(ReportLog(config, journal, runner.shard_folder))
        journal.add(*outputs)  # last, so that a merge which finds these finds the log too
    if shared and not is_worker:
        say(
            f"warning: {', '.join(shared)} will hold only this shard's cases; where shards share "
            "a folder, put {shard} in the path"
        )


def turn_off(config: pytest.Config) -> None:
    """Keep a pytest that only plans from replacing the reports of one that ran."""
    others = ("xmlpath", "json_report", "allure_report_dir", "cacheclear")
    for name in (*_OUTPUTS, *_CANNOT_BE_KEPT_APART, *others):
        if hasattr(config.option, name):
            setattr(config.option, name, os.devnull if name == "log_file" else None)


def _keep_temporary_folders_apart(config: pytest.Config, runner: Runner) -> None:
    policy = ini_value(config, "tmp_path_retention_policy")
    count = ini_value(config, "tmp_path_retention_count")
    if config.option.basetemp:  # pytest empties it
        Path(config.option.basetemp).mkdir(parents=True, exist_ok=True)
        config.option.basetemp = os.path.join(config.option.basetemp, f"shard-{runner.shard_index}")
    elif policy == "none" or str(count) == "0":  # pytest would remove the others' as it ends
        folder = tempfile.TemporaryDirectory(prefix="pytest-", ignore_cleanup_errors=True)
        config.add_cleanup(folder.cleanup)
        config.option.basetemp = folder.name


def _path_in(config: pytest.Config, option: str) -> str:
    typed = config.getoption(option, None)
    if option == "json_report_file" and not config.getoption("json_report", False):
        return ""
    if option == "log_file" and config.pluginmanager.has_plugin("logging"):
        modes = config.getoption("log_file_mode", None), ini_value(config, "log_file_mode")
        typed = None if "a" in modes else typed or config.getini(option)
    path = os.path.expanduser(os.path.expandvars(str(typed or "")))
    return "" if not path or files.is_stream(Path(path)) else path


def _is_under_coverage_run(config: pytest.Config, runner: Runner) -> bool:
    module = sys.modules.get("coverage")
    current = module and hasattr(module, "Coverage") and module.Coverage.current()
    if not current or config.pluginmanager.has_plugin("_cov") or current.get_option("run:parallel"):
        return False
    return not runner.has_to_itself(current.get_option("run:data_file"))


def divert_coverage(config: pytest.Config, runner: Runner, journal: Journaling | None) -> None:
    """Before pytest-cov starts, make this shard only measure, so that the top process reports."""
    options = config.known_args_namespace
    is_measuring = getattr(options, "cov_source", None) and not options.no_cov
    if not is_measuring or options.collectonly or config.pluginmanager.has_plugin("_cov"):
        return
    import coverage

    data_file = str(coverage.Coverage(config_file=options.cov_config).get_option("run:data_file"))
    if not (journal and runner.has_siblings):
        if options.cov_fail_under or not runner.has_to_itself(data_file):
            say(
                "warning: --cov and --cov-fail-under see only this shard's cases; give each shard "
                "a COVERAGE_FILE, and judge them all with `coverage combine` and `coverage report`"
            )
        return
    destination = os.path.abspath(data_file)
    beside_journal = str(journal.file_beside(runner.shard_folder, "coverage"))
    part = destination if runner.has_to_itself(data_file) else beside_journal
    request = Coverage(
        part=part,
        destination=destination,
        appends=options.cov_append,
        only_if_passed=options.no_cov_on_fail,
        options=tuple(_coverage_options(options)),
        **own_python(),
    )
    journal.add(request)
    set_environment(config, {"COVERAGE_FILE": part})
    options.cov_report, options.cov_fail_under = {"": None}, 0
    config.pluginmanager.register(_ConftestsThreshold(options, request, journal))


class _ConftestsThreshold:
    """Passes on a --cov-fail-under that a conftest sets after `divert_coverage` has run."""

    def __init__(self, options: Any, request: Coverage, journal: Journaling) -> None:
        self._options, self._request, self._journal = options, request, journal

    @pytest.hookimpl(trylast=True)
    def pytest_sessionstart(self) -> None:
        if least := self._options.cov_fail_under:
            self._options.cov_fail_under = 0
            options = (*self._request.options, f"--cov-fail-under={least}")
            self._journal.add(self._request.replace(options=options))


def _coverage_options(options: Any) -> list[str]:
    words = ["--cov" if source is True else f"--cov={source}" for source in options.cov_source]
    for kind, detail in options.cov_report.items():
        words.append(f"--cov-report={kind}:{detail}" if detail else f"--cov-report={kind}")
    for name in ("config", "fail_under", "precision"):
        if (value := getattr(options, f"cov_{name}", None)) is not None:
            words.append(f"--cov-{name.replace('_', '-')}={value}")
    if options.cov_branch:
        words.append("--cov-branch")
    return words
