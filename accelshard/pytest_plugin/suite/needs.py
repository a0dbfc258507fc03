"""From what is said of a case to its need."""

from __future__ import annotations

from accelshard.needs.need import ALL, UNSTATED, Need
from accelshard.needs.resolver import resolve
from accelshard.pytest_plugin.suite.survey import Traits
from accelshard.run.settings import Settings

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
    return need, 2 if traits.is_multi and need.gpus == ALL else 1


def covering(needs: list[Need]) -> Need | None:
    """One that is as much as each of these, whose counts are numbers."""
    if len(vendors := {need.vendor for need in needs if need.vendor}) > 1:
        return None
    widest = max(needs, key=lambda need: need.count)
    memory_bytes = max(need.memory_bytes for need in needs)
    memory_share = max(need.memory_share for need in needs)
    need = widest.replace(
        vendor=min(vendors, default=""),
        min_capability=max(need.min_capability for need in needs),
        memory_bytes=memory_bytes,
        memory_share=0 if memory_bytes else memory_share,
    )
    if any(need.exclusive for need in needs) or (memory_bytes and memory_share):
        return need.replace(exclusive=True)
    return need
