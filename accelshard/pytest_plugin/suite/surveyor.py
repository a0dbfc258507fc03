"""In a worker: finding out what the main process must know of the cases that were collected."""

from __future__ import annotations

import os
import re
from collections.abc import Generator
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from accelshard.devices.masks import masks_in
from accelshard.pytest_plugin.cases import parameters
from accelshard.pytest_plugin.cases.description import cases_of
from accelshard.pytest_plugin.cases.requirements import (
    JAX_MARKER,
    OUR_MARKER,
    Requirements,
    requirements_of,
)
from accelshard.pytest_plugin.sharding import is_retry
from accelshard.pytest_plugin.suite.survey import PARAMETERS, Questions, Survey, unique_names, write
from accelshard.rules.globs import glob_matches
from accelshard.shards.split import Case
from accelshard.wrapper.launch import original_environment

_IMPORTORSKIP = "could not import"
_DEVICE_WORDS = re.compile(r"(?i)gpu|[tx]pus?\b|cuda|rocm|device|accelerator|world.?size")


class Surveyor:
    def __init__(self, config: pytest.Config, questions: Questions) -> None:
        self._config, self._questions = config, questions
        self._unfiltered: list[pytest.Item] = []
        self._skipped_with_needs: list[str] = []
        self._may_hide_more = False
        self._ran: set[str] = set()
        self._maxfail = 0
        if questions.ignores_last_failed:
            config.option.lf = False

    @pytest.hookimpl(trylast=True)
    def pytest_sessionstart(self) -> None:
        # Whether an error in collecting stops the run is for the main process to say.
        self._maxfail, self._config.option.maxfail = self._config.option.maxfail, 0

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        reason = str(report.longrepr[2]) if isinstance(report.longrepr, tuple) else ""
        if not report.skipped or _IMPORTORSKIP in reason:
            return
        file = report.nodeid.partition("::")[0]
        path = self._config.rootpath / file
        path = path / "conftest.py" if path.is_dir() else path
        source = path.read_text(errors="replace") if path.is_file() else ""
        if self._has_needs(file, source):
            self._skipped_with_needs.append(report.nodeid)
        elif _DEVICE_WORDS.search(reason + source):
            self._may_hide_more = True

    def _has_needs(self, file: str, source: str) -> bool:
        needs = self._questions.needs
        globs = [glob.partition("::")[0] for cases, _ in needs for glob in cases if "::" in glob]
        names = [OUR_MARKER, JAX_MARKER, *(name for _, names in needs for name in names)]
        is_named = any(glob_matches(glob, file) for glob in globs)
        return is_named or any(f"mark.{name}" in source for name in names)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None, Any, None]:
        self._unfiltered = list(items)
        yield

    def _hidden(self, dropped: dict[pytest.Item, Requirements]) -> list[pytest.Item]:
        """A conftest may drop a case for lack of devices, which another worker would have.

        If it passes pytest's own filters (-k, -m and --deselect), the user wants it.
        """
        items = [item for item, traits in dropped.items() if traits.says_anything]
        for name in ("mark", "main"):
            filters: Any = self._config.pluginmanager.get_plugin(name)
            if items:
                filters.pytest_collection_modifyitems(items=items, config=self._config)
        return items

    @pytest.hookimpl(tryfirst=True)  # before xdist names the cases to the main process
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._config.option.maxfail = 0 if self._questions.may_retry else self._maxfail
        if self._questions.file:
            session.testsfailed = 0
            found = self.survey(session.items)
            describe = partial(self.describe, session.items)
            write(found, Path(self._questions.file), describe)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._ran.add(nodeid)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if hasattr(self._config, "workeroutput"):
            begun = {node_id.partition("[")[0] for node_id in self._ran}
            items = [item for item in session.items if item.nodeid.partition("[")[0] in begun]
            parted = parameters.parted(items, {i.nodeid: i.nodeid in self._ran for i in items})
            self._config.workeroutput[PARAMETERS] = parameters.digests(parted)

    def survey(self, items: list[pytest.Item]) -> Survey:
        """Without its cases, which take long to describe."""
        traits = self._traits_of(items)
        dropped = self._traits_of([item for item in self._unfiltered if item not in traits])
        hidden = self._hidden(dropped) if self._questions.file else []
        kinds = {*traits.values(), *dropped.values()}
        names = unique_names([item.nodeid for item in items])
        return Survey(
            cases=[],
            traits=[traits[item] for item in items],
            hidden=list(zip(self.describe(hidden), [dropped[i] for i in hidden], strict=True)),
            skipped_with_needs=self._skipped_with_needs,
            may_hide_more=self._may_hide_more or bool(self._skipped_with_needs),
            needs_in_use=sorted({number for kind in kinds for number in kind.needs}),
            is_retry=is_retry(self._config, items),
            rewritten_masks=_rewritten_masks(),
            places={name: place for place, name in enumerate(names)},
        )

    def describe(self, items: list[pytest.Item]) -> list[Case]:
        cases = cases_of(items, self._questions.xdist_mode)
        names = unique_names([case.name for case in cases])
        return [
            case if case.name == name else case._replace(name=name)
            for case, name in zip(cases, names, strict=True)
        ]

    def _traits_of(self, items: list[pytest.Item]) -> dict[pytest.Item, Requirements]:
        return requirements_of(items, self._questions.needs, self._questions.exclusions)


def _rewritten_masks() -> list[str]:
    leased = masks_in(original_environment())
    return [name for name, mask in leased.items() if mask and os.environ.get(name) != mask]
