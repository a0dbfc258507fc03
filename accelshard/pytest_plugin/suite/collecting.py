"""In a worker: collecting the whole suite and describing it, or collecting only some files."""

from __future__ import annotations

import os
from collections.abc import Generator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from accelshard.pytest_plugin.cases import parameters
from accelshard.pytest_plugin.cases.description import cases_of, xdist_mode
from accelshard.pytest_plugin.cases.requirements import (
    JAX_MARKER,
    OUR_MARKER,
    Requirements,
    Selector,
    requirements_of,
    selectors_of,
)
from accelshard.pytest_plugin.journaling import now
from accelshard.pytest_plugin.sharding import is_retry
from accelshard.pytest_plugin.suite.collection import (
    XFAIL,
    CollectedCase,
    Collection,
    case_exclusions,
    repeats,
)
from accelshard.results.origin import digest
from accelshard.rules.globs import glob_matches
from accelshard.wrapper.settings import Settings

_MOST_DEVICES = 64


class WorkerInput(NamedTuple):
    """What the main process tells a worker as it starts."""

    xdist_mode: str
    needs: list[Selector]
    exclusions: list[tuple[str, ...]]  # each one's cases
    require_all: bool
    may_retry: bool  # so that only the main process knows which failures count
    is_strict: bool  # about memory
    case_timeout: float | None
    mask_variables: Sequence[str] = ()  # so that it need not import every vendor
    takes_turns: bool = False  # no other worker runs a case meanwhile, and it has the terminal
    streams: tuple[tuple[int, int], ...] = ()  # those that it is lent
    stacks_file: str = ""
    is_part: bool = False  # the run is of a part of the suite
    is_collector: bool = True
    paths: Sequence[str] = ()  # the files to collect, if not all
    late_variables: tuple[tuple[str, str], ...] = ()  # to set unless its own hooks do
    samples: str = ""  # the sampler's folder

    @staticmethod
    def of(config: pytest.Config, settings: Settings) -> WorkerInput:
        needs = selectors_of(settings.rules.case_needs)
        exclusions = [exclusion.cases for exclusion in case_exclusions(settings)]
        switches = settings.require_all, settings.retry_oom, settings.strict_memory
        return WorkerInput(xdist_mode(config), needs, exclusions, *switches, settings.case_timeout)


def fingerprint(item: pytest.Item) -> str:
    """Tell apart cases of one name, such as a mesh0 that is another mesh with more devices."""
    counts = _counts_in(cls) if (cls := getattr(item, "cls", None)) else ""
    text = parameters.described(item) + counts + XFAIL * _is_expected_to_fail(item)
    return text and digest([text])[:16]


@cache
def _counts_in(cls: type) -> str:
    """Describe the attributes of a class that may be numbers of devices, such as a world_size."""
    found = {name: value for base in reversed(cls.__mro__) for name, value in vars(base).items()}
    listed = {n: v if type(v) in (list, tuple) else [v] for n, v in found.items() if n[0] != "_"}
    return "".join(
        f"{name}{values}"
        for name, values in listed.items()
        if values and all(type(value) is int and 0 < value <= _MOST_DEVICES for value in values)
    )


def _is_expected_to_fail(item: pytest.Item) -> bool:
    by_unittest = getattr(getattr(item, "function", None), "__unittest_expecting_failure__", False)
    return by_unittest is True or any(map(_holds, item.iter_markers("xfail")))


def _holds(mark: pytest.Mark) -> bool:
    """Say whether a mark is sure to apply. Evaluating any other condition is left to pytest."""
    conditions = [mark.kwargs["condition"]] if "condition" in mark.kwargs else mark.args
    return not conditions or any(isinstance(each, int) and each for each in conditions)


def _skips(item: pytest.Item) -> tuple[str, ...]:
    reasons: list[object] = [XFAIL] * _is_expected_to_fail(item)
    for mark in item.iter_markers():
        if mark.name == "skip" or (mark.name == "skipif" and _holds(mark)):
            positional = mark.args[0] if mark.args and mark.name == "skip" else "unconditional skip"
            reasons.append(mark.kwargs.get("reason", positional))
    for name in ("cls", "function"):
        reasons.append(getattr(getattr(item, name, None), "__unittest_skip_why__", None))
    return tuple(reason for reason in reasons if isinstance(reason, str))


class OwnFiles:
    """Limits a worker's collection to `paths`, if there are any."""

    def __init__(self, paths: Sequence[str]) -> None:
        self._paths = {*map(Path, paths), *(up for path in paths for up in Path(path).parents)}

    def _is_own(self, path: Path) -> bool:
        # pytest 7 finds a package by its __init__.py.
        return not self._paths or path in self._paths or path.name == "__init__.py"

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        """Name files in place of cases, since pytest stops at a node id that it cannot find."""
        config, arguments = session.config, []
        for argument in config.args:
            typed = argument.partition("::")[0]
            path = Path(os.path.abspath(config.invocation_params.dir / typed))
            is_repeated = typed != argument and typed in arguments
            if not is_repeated and (self._is_own(path) or not path.exists()):
                arguments.append(typed)
        config.args = arguments or config.args

    @pytest.hookimpl(tryfirst=True)
    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        return None if self._is_own(collection_path) else True


class Collector:
    """Watches pytest collect, and describes the suite for the main process."""

    def __init__(self, config: pytest.Config, given: WorkerInput) -> None:
        self._config, self._given = config, given
        self._unfiltered: list[pytest.Item] = []
        self._seconds: dict[str, float] = {}
        self._skipped_with_needs: list[str] = []

    @pytest.hookimpl(hookwrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, None]:
        began = now()
        report = (yield).get_result()
        path = collector.path
        if isinstance(collector, (pytest.File, pytest.Class)) and path.stem != "__init__":
            self._seconds[str(path)] = self._seconds.get(str(path), 0) + round(now() - began, 4)
        is_for_import = report.skipped and "could not import" in report.longreprtext
        if report.skipped and not is_for_import and self._states_needs(report.nodeid, path):
            self._skipped_with_needs.append(report.nodeid)

    def _states_needs(self, node_id: str, path: Path) -> bool:
        needs = [(cases, markers) for cases, markers, is_sized, _ in self._given.needs if is_sized]
        file = node_id.partition("::")[0]
        globs = [glob.partition("::")[0] for cases, _ in needs for glob in cases if "::" in glob]
        names = [OUR_MARKER, JAX_MARKER, *(name for _, names in needs for name in names)]
        source = path.read_text(errors="replace") if path.is_file() else ""
        is_named = any(glob_matches(glob, file) for glob in globs)
        return is_named or any(f"mark.{name}" in source for name in names)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None, Any, None]:
        self._unfiltered = list(items)
        yield

    def _wanted(self, dropped: dict[pytest.Item, Requirements]) -> list[pytest.Item]:
        """List the dropped cases that state needs, and pass -k, -m and --deselect."""
        items = [item for item, stated in dropped.items() if stated.says_anything]
        for name in ("mark", "main") if items else ():
            filters: Any = self._config.pluginmanager.get_plugin(name)
            filters.pytest_collection_modifyitems(items=items, config=self._config)
        return items

    def describe(self, kept: list[pytest.Item], with_dropped: bool = True) -> Collection:
        given, is_rerun = self._given, is_retry(self._config, kept)
        stated = requirements_of(kept, given.needs, given.exclusions)
        others = [item for item in self._unfiltered if item not in stated]
        dropped = requirements_of(others, given.needs, given.exclusions)
        items = kept + (self._wanted(dropped) if with_dropped and not is_rerun else [])
        stated |= dropped
        unordered = parameters.unordered_functions(items)  # each of which stays in one worker
        places = [(str(item.path), item.nodeid) for item in items]
        numbers = repeats(item.nodeid for item in items), repeats(places)
        cases = [
            CollectedCase(
                case._replace(name=f"{case.name}\0{number}") if number else case,
                stated[item],
                str(item.path),
                repeat,
                None if parameters.function_of(item) in unordered else fingerprint(item),
                _skips(item),
                item in dropped,
            )
            for item, case, number, repeat in zip(
                items, cases_of(items, given.xdist_mode), *numbers, strict=True
            )
        ]
        in_use = sorted({number for each in set(stated.values()) for number in each.needs})
        return Collection(cases, self._seconds, self._skipped_with_needs, in_use, is_rerun)
