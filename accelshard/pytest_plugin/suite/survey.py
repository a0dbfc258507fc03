"""What a worker tells the main process of the cases that it collected."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Generator
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from accelshard.errors import Error
from accelshard.pytest_plugin import markers, parameters
from accelshard.pytest_plugin.cases import cases_of, xdist_mode
from accelshard.pytest_plugin.names import Names
from accelshard.pytest_plugin.sharding import is_retry
from accelshard.rules.globs import glob_matches
from accelshard.rules.rules import Exclusion
from accelshard.run.settings import Settings
from accelshard.run.split import Case


class Questions(NamedTuple):
    file: str  # for the answer
    xdist_mode: str
    needs: list[tuple[tuple[str, ...], tuple[str, ...]]]  # each [[need]]'s cases and markers
    exclusions: list[tuple[str, ...]]  # each one's cases
    ignores_last_failed: bool = False


def case_exclusions(settings: Settings) -> list[Exclusion]:
    """Those that name cases, whatever the devices."""
    rules = settings.rules
    return [each for each in rules.exclusions if each.cases and each.covers(settings.target)]


def questions_for(config: pytest.Config, settings: Settings) -> Questions:
    return Questions(
        file="",
        xdist_mode=xdist_mode(config),
        needs=[(rule.cases, rule.markers) for rule in settings.rules.case_needs],
        exclusions=[exclusion.cases for exclusion in case_exclusions(settings)],
    )


class Traits(NamedTuple):
    """All that bears on a case's need."""

    marker: str | None = None  # encoded
    mistake: str = ""  # in the marker
    is_multi: bool = False
    needs: tuple[int, ...] = ()  # the numbers of those that name it
    exclusions: tuple[int, ...] = ()
    is_placeholder: bool = False  # pytest's, for a function that has no parameters here

    @property
    def states_need(self) -> bool:
        return self.marker is not None or self.is_multi or bool(self.needs)


class Survey(NamedTuple):
    cases: list[Case]
    traits: list[Traits]  # of each case
    hidden: list[tuple[Case, Traits]]  # those with a need that a conftest took away here
    may_hide_more: bool  # a module that speaks of devices skipped itself here
    needs_in_use: list[int]
    is_retry: bool
    parameters: dict[str, list[str]]
    places: dict[str, int]  # by name, in the worker's list


def _write(survey: Survey, path: str) -> None:
    numbers = {traits: number for number, traits in enumerate(dict.fromkeys(survey.traits))}
    fields = survey._asdict() | {"traits": [numbers[traits] for traits in survey.traits]}
    del fields["places"]
    Path(path).write_text(json.dumps([fields, list(numbers)]))


def read(path: Path, node_ids: list[str]) -> Survey:
    """`node_ids` are the cases as xdist numbers them."""
    survey = _parse(path.read_text()) if path.exists() else None
    if not (survey and list(survey.places) == unique_names(list(node_ids))):
        raise Error(
            "a worker's cases changed after they were collected",
            "change them in pytest_collection_modifyitems, not in pytest_collection_finish",
        )
    return survey


@lru_cache(maxsize=2)  # most workers send the same
def _parse(text: str) -> Survey:
    fields, kinds = json.loads(text)
    kinds = [Traits(*_tuples(kind)) for kind in kinds]
    fields["cases"] = [Case(*_tuples(case)) for case in fields["cases"]]
    fields["traits"] = [kinds[number] for number in fields["traits"]]
    fields["hidden"] = [(Case(*_tuples(c)), Traits(*_tuples(t))) for c, t in fields["hidden"]]
    return Survey(**fields, places={case.name: at for at, case in enumerate(fields["cases"])})


def _tuples(fields: list[Any]) -> list[Any]:
    return [tuple(field) if type(field) is list else field for field in fields]


def unique_names(node_ids: list[str]) -> list[str]:
    """pytest lets two cases have one node id, as with --keep-duplicates."""
    if len(set(node_ids)) == len(node_ids):
        return node_ids
    seen: Counter[str] = Counter()
    names = []
    for node_id in node_ids:
        names.append(f"{node_id}\0{seen[node_id]}" if seen[node_id] else node_id)
        seen[node_id] += 1
    return names


def node_id_of(name: str) -> str:
    return name.partition("\0")[0]


class Surveyor:
    def __init__(self, config: pytest.Config, questions: Questions) -> None:
        self._config, self._questions = config, questions
        self._traits: dict[pytest.Item, Traits] = {}
        self._put_back: set[pytest.Item] = set()
        self._may_hide_more = False
        self._marker_needs: dict[str, tuple[str, str]] = {}
        self._maxfail = 0
        self.survey: Survey | None = None
        if questions.ignores_last_failed:
            config.option.lf = False

    @pytest.hookimpl(trylast=True)
    def pytest_sessionstart(self) -> None:
        # Whether an error in collecting stops the run is for the main process to say.
        self._maxfail, self._config.option.maxfail = self._config.option.maxfail, 0

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.skipped and not self._may_hide_more:
            self._may_hide_more = self._speaks_of_devices(report.nodeid.partition("::")[0])

    def _speaks_of_devices(self, file: str) -> bool:
        needs = self._questions.needs
        if any(glob_matches(glob.partition("::")[0], file) for cases, _ in needs for glob in cases):
            return True
        path = self._config.rootpath / file
        source = path.read_text(errors="replace") if path.is_file() else ""
        words = [markers.OURS, *(name for _, names in needs for name in names)]
        return any(word in source for word in words)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None, Any, None]:
        self._traits = self._traits_of(items)
        yield

    def put_back(self, items: list[pytest.Item]) -> None:
        """Called between the conftests' filters and pytest's own, such as -k.

        A conftest may drop a case for lack of devices, which another worker would have. If the
        case then passes pytest's filters, the user wants it.
        """
        kept = set(items)
        dropped = [i for i, traits in self._traits.items() if i not in kept and traits.states_need]
        self._put_back = set(dropped)
        items += dropped

    @pytest.hookimpl(tryfirst=True)  # before xdist names the cases to the main process
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._config.option.maxfail = self._maxfail
        if self._questions.file:
            session.testsfailed = 0
        items = session.items
        hidden = [item for item in items if item in self._put_back]
        items[:] = [item for item in items if item not in self._put_back]
        traits = self._traits_of(items)  # again, since a conftest may add markers
        cases = cases_of(items, self._questions.xdist_mode)
        names = unique_names([case.name for case in cases])
        self.survey = Survey(
            cases=[
                case if case.name == name else case._replace(name=name)
                for case, name in zip(cases, names, strict=True)
            ],
            traits=[traits[item] for item in items],
            hidden=[
                (c, self._traits[i]) for c, i in zip(cases_of(hidden, "no"), hidden, strict=True)
            ],
            may_hide_more=self._may_hide_more,
            needs_in_use=[
                number
                for kind in {*self._traits.values(), *traits.values()}
                for number in kind.needs
            ],
            is_retry=is_retry(self._config, items),
            parameters=parameters.digests(items),
            places={},
        )
        if self._questions.file:
            _write(self.survey, self._questions.file)

    def _traits_of(self, items: list[pytest.Item]) -> dict[pytest.Item, Traits]:
        names, needs = Names(items), self._questions.needs
        named = [{item for glob in cases for item in names.matching(glob)} for cases, _ in needs]
        exclusions: dict[pytest.Item, list[int]] = defaultdict(list)
        for number, cases in enumerate(self._questions.exclusions):
            for item in {item for glob in cases for item in names.matching(glob)}:
                exclusions[item].append(number)
        found = {}
        for item in items:
            marks = list(item.iter_markers())
            marked = {mark.name for mark in marks}
            marker, mistake = self._marker_need(item) if markers.OURS in marked else (None, "")
            numbers = tuple(
                number
                for number, (cases, wanted) in enumerate(needs)
                if (not cases or item in named[number]) and (not wanted or marked & set(wanted))
            )
            excluded_by = tuple(exclusions.get(item, ()))
            is_multi, is_placeholder = markers.JAX in marked, any(map(_says_no_parameters, marks))
            found[item] = Traits(marker, mistake, is_multi, numbers, excluded_by, is_placeholder)
        return found

    def _marker_need(self, item: pytest.Item) -> tuple[str, str]:
        """The need or the mistake."""
        marks = markers.ours_nearest_first(item)
        if (key := repr(marks)) not in self._marker_needs:
            try:
                self._marker_needs[key] = markers.joint_need(marks).encode(), ""
            except Error as error:
                self._marker_needs[key] = "", str(error)
        return self._marker_needs[key]


def _says_no_parameters(mark: pytest.Mark) -> bool:
    return str(mark.kwargs.get("reason")).startswith("got empty parameter set")
