"""Which crew a case belongs to, or why it has none; and which crews may find more cases."""

from __future__ import annotations

from accelshard.needs import ALL
from accelshard.pool.fit import CHOICE, Misfit, fit
from accelshard.pytest_plugin.cases.requirements import Requirements
from accelshard.pytest_plugin.suite.crews import Crew, Crews
from accelshard.pytest_plugin.suite.survey import Survey, case_exclusions
from accelshard.results.outcome import ERROR
from accelshard.wrapper.settings import Settings


class Judge:
    def __init__(self, settings: Settings, crews: Crews) -> None:
        self._settings, self._crews = settings, crews
        self._exclusions = case_exclusions(settings)
        self._verdicts: dict[Requirements, Crew | Misfit] = {}

    def verdict(self, traits: Requirements) -> Crew | Misfit:
        if traits not in self._verdicts:
            self._verdicts[traits] = self._decide(traits)
        return self._verdicts[traits]

    def _decide(self, traits: Requirements) -> Crew | Misfit:
        if traits.mistake:
            return Misfit(cause=ERROR, reason=traits.mistake)
        settings = self._settings
        need, fewest = traits.need(settings.rules.case_needs, settings.need())
        verdict = self._crews.serving(need, fewest)
        # The workers that collect may fall back to the CPU, though under this option no case may.
        if settings.require_all and isinstance(verdict, Crew) and not verdict.ticket and need.count:
            misfit = fit(need, self._crews.devices, require_all=True)
            verdict = misfit if isinstance(misfit, Misfit) else verdict
        devices = verdict.candidates if isinstance(verdict, Crew) else self._crews.devices
        # One that holds on only some of the devices is left to the worker, which knows its own.
        for exclusion in (self._exclusions[number] for number in traits.exclusions):
            if exclusion.holds_on(devices) and all(exclusion.holds_on([d]) for d in devices):
                return Misfit(cause=CHOICE, reason=f"excluded: {exclusion.reason}")
        return verdict

    def crew_for_all(self, crews: list[Crew]) -> Crew | Misfit | None:
        """One that has as much as each of these. None if they ask for different vendors."""
        needs = [crew.need for crew in crews]
        if len(vendors := {need.vendor for need in needs if need.vendor}) > 1:
            return None
        largest = max(crews, key=lambda crew: crew.share)
        return self._crews.serving(
            largest.need.replace(
                gpus=max(need.count for need in needs),
                vendor=min(vendors, default=""),
                min_capability=max(need.min_capability for need in needs),
            )
        )

    def lookouts(self, first: Survey, scouts: Crew, is_whole_suite: bool) -> list[Crew | Misfit]:
        """Those whose workers may collect cases of which the first saw no sign."""
        found = []
        if is_whole_suite:
            unused = set(range(len(self._settings.rules.case_needs))) - set(first.needs_in_use)
            found += [self.verdict(Requirements(needs=(number,))) for number in sorted(unused)]
        if first.may_hide_more or (self._settings.require_all and scouts.ticket):
            earlier = self._crews.all
            widest = self._crews.serving(self._settings.need().replace(gpus=ALL), 2)
            if isinstance(widest, Crew):  # one that has cases will start anyway
                found.append(next((c for c in earlier if c.count == widest.count), widest))
        return found
