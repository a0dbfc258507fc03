"""The lines that say on which host and devices a run's tests failed. There is no I/O here."""

from __future__ import annotations

from accelshard.base.errors import some
from accelshard.results.journal import Journal
from accelshard.results.outcome import SKIPPED, Outcome

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

_MOST_NAMED = 3
_FEWEST_GATHERED = _TIMES_AS_MANY = 3


def place_of(outcomes: list[Outcome], journal: Journal) -> str:
    titles = dict.fromkeys(title for outcome in outcomes for title in outcome.devices)
    return f"{', '.join(titles) or 'the CPU'} of {journal.header.host}"


def _attempts(journal: Journal) -> list[Outcome]:
    left_out = journal.tests_left_out
    return [outcome for outcome in journal.attempts if outcome.test not in left_out]


def by_device(journal: Journal) -> Iterator[str]:
    failed: dict[tuple[str, ...], list[Outcome]] = {}
    for outcome in _attempts(journal):
        if outcome.has_failed and outcome.is_final:
            failed.setdefault(outcome.devices, []).append(outcome)
    for _, outcomes in sorted(failed.items()):
        names = some(sorted(outcome.test for outcome in outcomes), _MOST_NAMED)
        yield f"failed on {place_of(outcomes, journal)}: {names}"


def gathering(journal: Journal) -> Iterator[str]:
    """Name a device that has most of the failures, and far more than its part of the tests."""
    ran = [each for each in _attempts(journal) if each.devices and each.result != SKIPPED]
    failed = [each for each in ran if each.has_failed]
    lines = []
    for title in {title for each in failed for title in each.devices}:
        here, ran_here = (sum(title in each.devices for each in kind) for kind in (failed, ran))
        elsewhere, ran_elsewhere = len(failed) - here, len(ran) - ran_here
        # One more failure elsewhere, so that a device which ran little proves nothing.
        is_worse = here / ran_here >= _TIMES_AS_MANY * (elsewhere + 1) / (ran_elsewhere + 1)
        if is_worse and here >= max(_FEWEST_GATHERED, _TIMES_AS_MANY * elsewhere):
            lines.append(
                f"failures gather on {title} of {journal.header.host}: {here} of its {ran_here} "
                f"tests failed, and {elsewhere} of {ran_elsewhere} elsewhere; if they pass on "
                "another device, suspect this one"
            )
    if len(lines) == 1:  # several are the devices of one need
        yield lines[0]
