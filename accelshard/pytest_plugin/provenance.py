"""Under --results: tells the journal which sources, selection and environment this pytest has."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Any

import pytest

from accelshard.base.values import for_shard
from accelshard.devices.masks import mask_variables
from accelshard.needs import Need
from accelshard.pytest_plugin.journaling import Journaling
from accelshard.pytest_plugin.reporting import reported
from accelshard.pytest_plugin.runner import Runner
from accelshard.results import sources
from accelshard.results.origin import Origin, digest, digest_of_variables, hints_of_variables
from accelshard.wrapper.inherited import InheritedLease
from accelshard.wrapper.results_entries import hardware_of
from accelshard.wrapper.settings import SETTING_VARIABLES

# Any option may be the suite's own way to choose a backend. So every one is part of the selection,
# but for those that are known to say only how to report, how to schedule or when to stop.
_NEUTRAL_GROUPS = (
    "accelshard,cov,jsonreport,logging,pytest-metadata,reporting,rerunfailures,terminal reporting,"
    "timeout,xdist"
)
_NEUTRAL_OPTIONS = (
    "assertmode basetemp benchmark_autosave benchmark_json benchmark_save cacheclear capture debug "
    "disable_plugin_autoload failedfirst file_or_dir include_snapshot_details maxfail newfirst "
    "quiet rootdir stepwise stepwise_reset stepwise_skip trace traceconfig usepdb usepdb_cls"
)
_NEUTRAL_SETTINGS = ("cache_dir=", "console_output_style=", "junit_", "log_cli", "log_file")
_NEUTRAL_PLUGINS = ("accelshard", "xdist", "no:cacheprovider")
_SHOWN = {"keyword": "-k", "markexpr": "-m", "deselect": "--deselect", "ignore": "--ignore"}


class Provenance:
    def __init__(self, journaling: Journaling, runner: Runner, lease: InheritedLease) -> None:
        """Note the environment. Call this before any conftest has changed it."""
        self._journaling, self._runner, self._lease = journaling, runner, lease
        # What these decide is compared as the settings, the packages and the selection.
        apart = {*SETTING_VARIABLES, *mask_variables(), "PYTHONPATH", "PYTEST_ADDOPTS"}
        variables = {k: v for k, v in lease.undo(dict(os.environ)).items() if k not in apart}
        self.origin = Origin(
            variables=digest_of_variables(variables, os.getcwd()),
            variable_hints=hints_of_variables(variables, os.getcwd()),
        )
        self.note_settings(lease.need(), bool(lease.strict_memory))

    def note_settings(self, need: Need, strict_memory: bool) -> None:
        is_simulated = bool(os.environ.get("ACCELSHARD_SIMULATE"))
        stated = need.count, need.memory_bytes, need.memory_share, bool(need.exclusive)
        self.origin = self.origin.replace(
            settings=digest([str((stated, strict_memory, is_simulated))])
        )

    def pytest_addoption(self, parser: pytest.Parser) -> None:
        self._parser = parser

    @pytest.hookimpl(tryfirst=True)  # a conftest may set options by what the host has
    def pytest_configure(self, config: pytest.Config) -> None:
        root, here = str(config.rootpath), config.invocation_params.dir
        shown = sorted(os.path.relpath(here / argument, root) for argument in config.args)
        whole = [*shown, self._runner.test_filter]
        as_typed = {for_shard(w, self._runner.shard_index): w for w in self._lease.shard_words}
        for name, value in sorted(self._chosen_options(config).items()):
            text = " ".join(as_typed.get(w, w).replace(root, ".") for w in _words_of(value))
            whole.append(f"{name} {text}")
            shown.append(f"{_SHOWN[name]} {text}" if name in _SHOWN else f"{name}=...")
        self.origin = self.origin.replace(selection=digest(whole), arguments=" ".join(shown))

    def _chosen_options(self, config: pytest.Config) -> dict[str, Any]:
        groups = map(self._parser.getgroup, _NEUTRAL_GROUPS.split(","))
        neutral = {option.dest for group in groups for option in group.options}
        neutral.update(_NEUTRAL_OPTIONS.split())
        defaults, given = vars(self._parser.parse_known_args([])), dict(vars(config.option))
        for name, starts in (("override_ini", _NEUTRAL_SETTINGS), ("plugins", _NEUTRAL_PLUGINS)):
            given[name] = [each for each in given.get(name) or () if not each.startswith(starts)]
        return {
            name: value
            for name, value in given.items()
            if name not in neutral and _words_of(value) != _words_of(defaults.get(name))
        }

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        installed = tuple(f"{os.path.realpath(each)}/lib" for each in (sys.prefix, sys.base_prefix))
        root = session.config.rootpath
        with reported():
            found = sources.origin_of(root, others=_beyond_root(session.config))
            # pytest puts these two on the path only as it imports the tests.
            packages = digest(sources.importable([*sys.path, str(root), f"{root}/src"], installed))
        self.origin = self.origin.replace(**vars(found), packages=packages)
        self._journaling.add(self.origin)
        if not self._journaling.in_suite:
            self._journaling.add(hardware_of(self._lease.need(), self._lease.leased_devices()))


def _beyond_root(config: pytest.Config) -> list[Path]:
    """Give where the tests are, if not under the root directory, as with `-c ci/pytest.ini`."""
    here = config.invocation_params.dir
    paths = (Path(os.path.abspath(here / each.partition("::")[0])) for each in config.args)
    outside = [each for each in paths if each.exists() and not each.is_relative_to(config.rootpath)]
    return sorted({here if each.is_relative_to(here) else each for each in outside})


def _words_of(value: object) -> list[str]:
    """Spell an option's value alike in every process."""
    if isinstance(value, (list, tuple)):
        return [word for each in value for word in _words_of(each)]
    if isinstance(value, (set, frozenset, dict)):
        items = value.items() if isinstance(value, dict) else value
        return sorted(" ".join(_words_of(each)) for each in items)
    has_own_text = " at 0x" not in str(value)
    return [] if value is None else [str(value) if has_own_text else type(value).__name__]
