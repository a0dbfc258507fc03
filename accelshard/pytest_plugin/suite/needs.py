"""From what is said of a case to its need."""

from __future__ import annotations

from accelshard.needs.need import ALL, UNSTATED, Need
from accelshard.needs.resolver import resolve
from accelshard.pytest_plugin.suite.survey import Traits
from accelshard.wrapper.settings import Settings

_MULTIACCELERATOR = Need(gpus=ALL, exclusive=True)


def need_of(traits: Traits, settings: Settings) -> tuple[Need, int]:
    """With the fewest devices that `all` may come to."""
    runs_need = settings.need()
    if not traits.states_need:
        return runs_need, 1
    marker = Need.decode(traits.marker or "")
    file = UNSTATED
    for number in traits.needs:
        file = settings.rules.case_needs[number].need.over(file)
    need = resolve(
        marker=marker,
        file=file,
        tag=_MULTIACCELERATOR if traits.is_multi else UNSTATED,
        # A case that says anything of devices does not fall back to the CPU.
        default=runs_need.replace(gpus=runs_need.count or 1),
    )
    fewest = 2 if traits.is_multi and need.gpus == ALL else 1
    return need, fewest
