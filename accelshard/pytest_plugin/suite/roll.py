"""Every case that any worker has collected, its crew, and whether it is accounted for.

Workers with different devices may collect different cases. A crew is given only those that all of
its workers have, and a case that fits no crew is an error.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import pytest

from accelshard.devices.device import Device
from accelshard.estimates.outcome import CPU
from accelshard.estimates.store import Estimates
from accelshard.needs.need import ALL
from accelshard.pytest_plugin.runner import Runner
from accelshard.pytest_plugin.suite import needs
from accelshard.pytest_plugin.suite.crews import Cause, Crew, Crews, Refusal, Worker
from accelshard.pytest_plugin.suite.piles import Card
from accelshard.pytest_plugin.suite.selection import LastFailed, Shard, recorded_durations
from accelshard.pytest_plugin.suite.survey import Survey, Traits, case_exclusions, node_id_of
from accelshard.run.settings import Settings
from accelshard.run.split import Case, blocks_of


class Listing(NamedTuple):
    case: Case
    place: int
    traits: Traits
    verdict: Crew | Refusal
    finder: Worker


def arch_of(devices: list[Device]) -> str:
    return devices[0].arch or devices[0].vendor if devices else CPU


class Roll:
    def __init__(
        self,
        config: pytest.Config,
        settings: Settings,
        runner: Runner,
        crews: Crews,
        refuse: Callable[[Case, Refusal], None],
    ) -> None:
        self.listed: dict[str, Listing] = {}
        self.open: set[str] = set()
        self.refused: dict[str, Refusal] = {}
        self.first: Survey | None = None
        self.estimates = Estimates()
        self.last_failed = LastFailed(config)
        self.collectors: set[str] = set()  # the files and classes in which any worker found cases
        self._settings, self._crews, self._report_refusal = settings, crews, refuse
        self._exclusions = case_exclusions(settings)
        self._recorded = recorded_durations(config)
        is_shard = runner.total_shards > 1 and not runner.is_taken
        self._shard = Shard(config, settings, runner) if is_shard else None
        self._verdicts: dict[Traits, Crew | Refusal] = {}
        self._scouts: Crew | None = None
        self._last_survey: dict[Crew, Survey] = {}

    def enter(self, survey: Survey, finder: Worker) -> list[tuple[Case, Refusal]]:
        """Gives the cases that are now to be refused."""
        crew = finder.crew
        if self._last_survey.get(crew) is survey:
            return []
        self._last_survey[crew] = survey
        names = set(survey.places)
        crew.common = names if crew.common is None else crew.common & names
        self.collectors.update(name for case in survey.cases for name in (case.file, case.owner))
        found = self._found(survey, finder)
        self._plan_looks(survey)
        if self.first is None:
            self._begin(survey, crew, found)
        elif self._shard and crew is self._scouts:
            self._shard.check_alike(names)
        fresh = [listing for listing in found if self._is_selected(listing)]
        self.listed.update((listing.case.name, listing) for listing in fresh)
        self.open.update(listing.case.name for listing in fresh)
        missing = crew.piles.take_out(lambda card: card.case.name not in names)
        crew.size -= len(missing)
        return self._assign(fresh + [self.listed[card.case.name] for card in missing])

    def abandon(self, crew: Crew, reason: str) -> None:
        crew.is_abandoned = True
        for card in crew.piles.take_out(lambda _: True):
            self.refuse(card.case, Refusal(Cause.ERROR, reason))

    def refuse(self, case: Case, refusal: Refusal) -> None:
        self.open.remove(case.name)
        self.refused[case.name] = refusal
        self._report_refusal(case, refusal)

    def note_failure(self, name: str) -> None:
        if self.first and name not in self.first.places:
            self.last_failed.remember(node_id_of(name), self.listed[name].finder.crew.need)

    def has_cases_for(self, crew: Crew, collector: str) -> bool:
        return any(
            listing.verdict is crew and collector in (listing.case.file, listing.case.owner)
            for listing in self.listed.values()
        )

    def _found(self, survey: Survey, finder: Worker) -> list[Listing]:
        found = {
            case.name: Listing(case, place, traits, self._verdict(traits), finder)
            for place, (case, traits) in enumerate(zip(survey.cases, survey.traits, strict=True))
            if case.name not in self.listed
        }
        for case, traits in survey.hidden:  # no worker here will ever collect these
            verdict = self._verdict(traits)
            if isinstance(verdict, Refusal) and case.name not in self.listed:
                found[case.name] = Listing(case, 0, traits, verdict, finder)
        # What is only kept `within` a file or a class may be parted by need.
        tied = [
            listing.case._replace(bonds=bonds)
            for listing in found.values()
            if isinstance(listing.verdict, Crew)
            and (bonds := tuple(b for b in listing.case.bonds if not b.startswith("within ")))
        ]
        for block in blocks_of(tied, "case"):
            if crew := self._crew_for_all([found[case.name].verdict for case in block]):
                found.update((case.name, found[case.name]._replace(verdict=crew)) for case in block)
        return list(found.values())

    def _crew_for_all(self, verdicts: list[Crew | Refusal]) -> Crew | None:
        crews = [crew for crew in dict.fromkeys(verdicts) if isinstance(crew, Crew)]
        need = needs.covering([crew.need for crew in crews]) if len(crews) > 1 else None
        crew = self._crews.serving(need) if need else None
        return crew if isinstance(crew, Crew) else None

    def _verdict(self, traits: Traits) -> Crew | Refusal:
        if traits not in self._verdicts:
            self._verdicts[traits] = self._judge(traits)
        return self._verdicts[traits]

    def _judge(self, traits: Traits) -> Crew | Refusal:
        if traits.mistake:
            return Refusal(Cause.ERROR, traits.mistake)
        verdict = self._crews.serving(*needs.need_of(traits, self._settings))
        devices = verdict.candidates if isinstance(verdict, Crew) else self._crews.devices
        # One that holds on only some of the devices is left to the worker, which knows its own.
        for exclusion in (self._exclusions[number] for number in traits.exclusions):
            if exclusion.holds_on(devices) and all(exclusion.holds_on([d]) for d in devices):
                return Refusal(Cause.EXCLUDED, f"excluded: {exclusion.reason}")
        return verdict

    def _plan_looks(self, survey: Survey) -> None:
        """Cases that this worker did not collect may be there for one with other devices."""
        verdicts = [self._verdict(traits) for _, traits in survey.hidden]
        if survey.may_hide_more:
            verdicts.append(self._crews.serving(self._settings.need().replace(gpus=ALL), 2))
        if self.first is None:
            verdicts += map(self._crews.serving, self.last_failed.finders())
        for crew in verdicts:
            if isinstance(crew, Crew):
                crew.must_look = True

    def _begin(self, survey: Survey, scouts: Crew, found: list[Listing]) -> None:
        self.first, self._scouts = survey, scouts
        if survey.is_retry:  # of failures that the other shards do not know of
            self._shard = None
        if self._shard:
            crew_of = {it.case.name: it.verdict for it in found if isinstance(it.verdict, Crew)}
            self._shard.deal(survey, crew_of, [crew for crew in self._crews.all if crew.must_look])

    def _is_selected(self, listing: Listing) -> bool:
        assert self.first
        case, finder = listing.case, listing.finder.crew
        if case.name not in self.first.places:
            if self.first.is_retry and not self.last_failed.has_failed(case):
                return False
            # Such as test_it[cpu], which stands in for test_it[cuda] where there is no device.
            asks_for_a_device = listing.traits.states_need and listing.verdict is not finder
            if asks_for_a_device and not finder.ticket and finder is not self._scouts:
                return False
        return not self._shard or self._shard.owns(case, finder)

    def _assign(self, listings: list[Listing]) -> list[tuple[Case, Refusal]]:
        refusals = []
        by_crew: dict[Crew, list[Listing]] = defaultdict(list)
        for listing in listings:
            if isinstance(home := self._home(listing), Crew):
                by_crew[home].append(listing)
            else:
                refusals.append((listing.case, home))
        for crew, its_own in by_crew.items():
            archs = {arch_of([device]) for device in crew.candidates} or {CPU}
            crew.add([Card(it.case, it.place, self._estimate(it.case, archs)) for it in its_own])
        return refusals

    def _estimate(self, case: Case, archs: set[str]) -> float | None:
        node_id = node_id_of(case.name)
        return self.estimates.seconds(node_id, archs).get("") or self._recorded.get(node_id)

    def _home(self, listing: Listing) -> Crew | Refusal:
        if isinstance(listing.verdict, Refusal):
            return listing.verdict
        for crew in self._homes(listing, listing.verdict):
            if isinstance(crew, Crew) and (crew.common is None or listing.case.name in crew.common):
                return crew
        if listing.traits.is_placeholder:
            reason = f"it has no parameters on {listing.finder.crew.describe()}"
            return Refusal(Cause.EXCLUDED, reason)
        return Refusal(
            Cause.ERROR,
            f"{listing.finder.node.name} collected this case, but a worker with "
            f"{listing.verdict.describe()} did not; give it an id that is the same in every worker",
        )

    def _homes(self, listing: Listing, own: Crew) -> Iterator[Crew | Refusal]:
        """Its own crew; the part of that with devices like its finder's; then its finder's crew."""
        like = listing.finder.devices[:1]
        for crew in [own] if listing.traits.states_need else [own, listing.finder.crew]:
            yield crew
            if like and crew.ticket:
                pinned = crew.need.replace(vendor=like[0].vendor, archs=(arch_of(like),))
                yield self._crews.serving(pinned)
