"""Every case that any worker has collected, its crew, and whether it is accounted for.

Workers with different devices may collect different cases. A crew is given only those that all of
its workers have, and a case that fits no crew is an error.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import PurePosixPath
from typing import NamedTuple

import pytest

from accelshard.pool.fit import CHOICE, Misfit
from accelshard.pytest_plugin.cases.requirements import Requirements
from accelshard.pytest_plugin.recording import recorded_durations
from accelshard.pytest_plugin.runner import Runner
from accelshard.pytest_plugin.suite.crews import Crew, Crews, Role, Worker
from accelshard.pytest_plugin.suite.judge import Judge
from accelshard.pytest_plugin.suite.piles import Card
from accelshard.pytest_plugin.suite.selection import LastFailed, Shard, is_whole_suite
from accelshard.pytest_plugin.suite.survey import Survey, node_id_of
from accelshard.results.estimates import Estimates
from accelshard.results.outcome import CPU, ERROR, arch_of
from accelshard.shards.split import Case, blocks_of
from accelshard.wrapper.settings import Settings


class Listing(NamedTuple):
    case: Case
    place: int
    traits: Requirements
    verdict: Crew | Misfit
    finder: Worker


class Roll:
    def __init__(
        self,
        config: pytest.Config,
        settings: Settings,
        runner: Runner,
        crews: Crews,
        refuse: Callable[[Case, Misfit], None],
    ) -> None:
        self.listed: dict[str, Listing] = {}
        self.open: set[str] = set()
        self.refused: dict[str, Misfit] = {}
        self.first: Survey | None = None
        self.estimates = Estimates()
        self.last_failed = LastFailed(config)
        self.collectors: set[str] = set()  # those in which any worker found cases
        self.scouts: Crew | None = None  # those that collected first
        self._crews, self._report_refusal = crews, refuse
        self._judge = Judge(settings, crews)
        self._is_whole_suite = is_whole_suite(config)
        self._recorded = recorded_durations(config)
        is_shard = runner.total_shards > 1 and not runner.is_taken
        self._shard = Shard(config, settings, runner) if is_shard else None
        self._last_survey: dict[Crew, Survey] = {}

    def enter(self, survey: Survey, finder: Worker) -> list[tuple[Case, Misfit]]:
        """Gives the cases that are now to be refused."""
        crew = finder.crew
        if self._last_survey.get(crew) is survey:
            return []
        self._last_survey[crew] = survey
        names = set(survey.places)
        crew.common = names if crew.common is None else crew.common & names
        for owner in {case.owner for case in survey.cases}:
            self.collectors.update(_collectors_around(owner))
        found = self._found(survey, finder)
        if self.first is None:
            self._begin(survey, crew, found)
        else:
            self._send_to_look(self._finders_of_hidden(survey))
            if self._shard and crew is self.scouts:
                self._shard.check_alike(names)
        fresh = [listing for listing in found if self._is_selected(listing)]
        self.listed.update((listing.case.name, listing) for listing in fresh)
        self.open.update(listing.case.name for listing in fresh)
        return self._assign(fresh) + self.move_out_of(crew)

    def move_out_of(self, crew: Crew) -> list[tuple[Case, Misfit]]:
        """The cases that not all of its workers have. Gives those that are now to be refused."""
        missing = crew.piles.take_out(lambda card: card.case.name not in (crew.common or ()))
        crew.size -= len(missing)
        return self._assign([self.listed[card.case.name] for card in missing])

    def abandon(self, crew: Crew, reason: str) -> None:
        crew.is_abandoned = True
        for card in crew.piles.take_out(lambda _: True):
            self.refuse(card.case, Misfit(cause=ERROR, reason=reason))

    def refuse(self, case: Case, refusal: Misfit) -> None:
        self.open.remove(case.name)
        self.refused[case.name] = refusal
        self._report_refusal(case, refusal)

    def note_failure(self, name: str) -> None:
        if self.first and name not in self.first.places:
            self.last_failed.remember(node_id_of(name), self.listed[name].finder.crew.need)

    def has_cases_for(self, crew: Crew, collector: str) -> bool:
        owners = {each.case.owner for each in self.listed.values() if each.verdict is crew}
        return any(collector in _collectors_around(owner) for owner in owners)

    def _found(self, survey: Survey, finder: Worker) -> list[Listing]:
        found = {
            case.name: Listing(case, place, traits, self._judge.verdict(traits), finder)
            for place, (case, traits) in enumerate(zip(survey.cases, survey.traits, strict=True))
            if case.name not in self.listed
        }
        for case, traits in survey.hidden:
            verdict = self._judge.verdict(traits)
            if isinstance(verdict, Misfit) and case.name not in self.listed:
                found[case.name] = Listing(case, 0, traits, verdict, finder)
        self._join_tied(found)
        return list(found.values())

    def _join_tied(self, found: dict[str, Listing]) -> None:
        """What is only kept `within` a file or a class may be parted by need."""
        crew_of = _crews_of(found.values())
        tied = []
        for name in crew_of:
            case = found[name].case
            if keys := tuple(key for key in case.keep_together if not key.startswith("within ")):
                tied.append(case._replace(keep_together=keys))
        for block in blocks_of(tied, "case"):
            crews = list(dict.fromkeys(crew_of[case.name] for case in block))
            if len(crews) > 1 and isinstance(crew := self._judge.crew_for_all(crews), Crew):
                found.update((case.name, found[case.name]._replace(verdict=crew)) for case in block)

    def _begin(self, survey: Survey, scouts: Crew, found: list[Listing]) -> None:
        self.first, self.scouts = survey, scouts
        self._send_to_look(self._finders_of_hidden(survey))
        self._send_to_look(self._judge.lookouts(survey, scouts, self._is_whole_suite))
        self._send_to_look(map(self._crews.serving, self.last_failed.finders()))
        if survey.is_retry:  # of failures that the other shards do not know of
            self._shard = None
        if self._shard:
            looking = [crew for crew in self._crews.all if crew.must_look]
            self._shard.deal(survey, self._recorded, _crews_of(found), looking)

    def _finders_of_hidden(self, survey: Survey) -> list[Crew | Misfit]:
        return [self._judge.verdict(traits) for case, traits in survey.hidden if self._is_due(case)]

    @staticmethod
    def _send_to_look(crews: Iterable[Crew | Misfit]) -> None:
        for crew in crews:
            if isinstance(crew, Crew):
                crew.must_look = True

    def _is_due(self, case: Case) -> bool:
        """Under --lf, a worker that finds no failure offers all that it has."""
        assert self.first
        is_first_found = case.name in self.first.places
        return is_first_found or not self.first.is_retry or self.last_failed.has_failed(case)

    def _is_selected(self, listing: Listing) -> bool:
        if not self._is_due(listing.case):
            return False
        return not self._shard or self._shard.owns(listing.case, listing.finder.crew.base)

    def _assign(self, listings: list[Listing]) -> list[tuple[Case, Misfit]]:
        refusals = []
        by_crew: dict[Crew, list[Listing]] = defaultdict(list)
        for listing in listings:
            if isinstance(home := self._home(listing), Crew):
                by_crew[home].append(listing)
            else:
                refusals.append((listing.case, home))
        for home, its_own in by_crew.items():
            archs = {device.kind for device in home.candidates} or {CPU}
            cards = [Card(it.case, it.place, self._estimate(it.case, archs)) for it in its_own]
            for crew, its_cards in self._by_peak(home, cards, archs).items():
                crew.add(its_cards)
        return refusals

    def _by_peak(self, home: Crew, cards: list[Card], archs: set[str]) -> dict[Crew, list[Card]]:
        """Cases that stay together get what the largest of them is expected to need."""
        by_name = {card.case.name: card for card in cards}
        peaks = {n: self.estimates.peaks(node_id_of(n), archs).get("", 0) for n in by_name}
        if home is not home.base or self._crews.for_peak(home, max(peaks.values())) is home:
            return {home: cards}
        parted: dict[Crew, list[Card]] = defaultdict(list)
        for block in blocks_of([card.case for card in cards], self._crews.unit):
            names = [case.name for case in block]
            is_guess = any(self.estimates.is_guess(node_id_of(name), archs) for name in names)
            role = Role.GUESSES if is_guess else Role.ORDINARY
            crew = self._crews.for_peak(home, max(peaks[name] for name in names), role)
            has_them = crew.common is None or crew.common.issuperset(names)
            parted[crew if has_them else home] += [by_name[name] for name in names]
        return parted

    def _estimate(self, case: Case, archs: set[str]) -> float | None:
        node_id = node_id_of(case.name)
        return self.estimates.seconds(node_id, archs).get("") or self._recorded.get(node_id)

    def _home(self, listing: Listing) -> Crew | Misfit:
        own, finder = listing.verdict, listing.finder
        if isinstance(own, Misfit):
            return own
        for crew in self._homes(own, finder):
            if isinstance(crew, Crew) and (crew.common is None or listing.case.name in crew.common):
                return crew
        # Such as test_it[cpu], which a worker with no device has in place of test_it[cuda].
        is_stand_in = finder.crew.base is not self.scouts and not finder.has_enough_for(own)
        if is_stand_in or listing.traits.is_placeholder:
            reason = f"it exists on {finder.crew.describe()}, but not on {own.describe()}"
            return Misfit(cause=CHOICE, reason=reason)
        reason = (
            f"{finder.node.name} collected this case, but a worker with {own.describe()} did not; "
            "give it an id that is the same in every worker"
        )
        return Misfit(cause=ERROR, reason=reason)

    def _homes(self, own: Crew, finder: Worker) -> Iterator[Crew | Misfit]:
        """Each crew is followed by the part of it whose devices are like the finder's."""
        crews = [own, finder.crew.base] if finder.has_enough_for(own) else [own]
        for crew in crews:
            yield crew
            if finder.devices and crew.ticket:
                vendor, arch = finder.devices[0].vendor, arch_of(finder.devices)
                yield self._crews.serving(crew.need.replace(vendor=vendor, archs=(arch,)))
        if finder.crew.base is own and finder.crew.role is not Role.RETRIES:
            yield finder.crew  # an estimate may have sent it to devices of another size


def _crews_of(listings: Iterable[Listing]) -> dict[str, Crew]:
    return {each.case.name: each.verdict for each in listings if isinstance(each.verdict, Crew)}


def _collectors_around(owner: str) -> list[str]:
    """The node ids of a class or a file, and of the file and the folders that it is in."""
    file = owner.partition("::")[0]
    return [owner, file, *map(str, PurePosixPath(file).parents)]
