"""Updates the estimate of a test's peak memory from an outcome."""

from __future__ import annotations

from typing import NamedTuple

from accelshard.devices import GIB
from accelshard.pool.reserve import EVERYTHING
from accelshard.results.outcome import PASSED, Outcome

MEASURED, GUESSED = "measured", "guessed"
_UNMEASURED_PASSES = 10  # after which a peak is forgotten, since the test may have shrunk
_MORE_THAN_A_CONTEXT = GIB


class Peak(NamedTuple):
    """An estimate of peak memory. Its fields are keys of an entry in the estimates file."""

    peak_bytes: int = 0
    basis: str = ""  # none: the test has only failed, or run behind what others left cached
    unmeasured: int = 0  # passes since the last figure


def next_peak(known: Peak, outcome: Outcome, run_overflowed: bool) -> Peak:
    at_least = max(known.peak_bytes, outcome.peak, outcome.room)
    if outcome.result != PASSED:
        return known._replace(peak_bytes=at_least)
    if not outcome.is_measured:
        if outcome.is_retry:
            return Peak(EVERYTHING)
        is_remembered = at_least and known.unmeasured + 1 < _UNMEASURED_PASSES
        return Peak(at_least, known.basis, known.unmeasured + 1) if is_remembered else Peak()
    at_most = outcome.peak + outcome.cached
    if outcome.cached <= _MORE_THAN_A_CONTEXT:
        return Peak(min(at_least, at_most), MEASURED)
    # It may have used the cache. If memory ran out, that is assumed until a run shows otherwise.
    if run_overflowed and not known.basis:
        return Peak(at_most, GUESSED)
    return Peak(min(at_least, at_most), known.basis)
