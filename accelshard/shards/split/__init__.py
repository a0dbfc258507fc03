"""Which shard runs which case. There is no I/O here, and the cases' order plays no part.

1. Cases that must stay together become one block, which is never divided.
2. Whole files are assigned to shards. If that is even enough, it is the split.
3. Otherwise finer cuts are tried. Each must gain more than its margin, after paying for the
   fixtures that it builds again.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

from accelshard.shards.split.blocks import Block, Case, grouped, linked, smallest_blocks
from accelshard.shards.split.packing import File, Load, assign, cut_to_fit, slowest

__all__ = ["Case", "blocks_of", "split"]

# The share of the slowest shard's time that a cut must save, since cuts have unrecorded costs.
_BY_CLASS, _IN_RUNS, _SCATTERED = 0.02, 0.03, 0.06
_UNCERTAINTY = 5  # so many times more where no duration is known
_LINKS: dict[str, Callable[[Case], tuple[str, ...]]] = {
    "file": lambda case: (case.file,),
    "class": lambda case: (case.owner,),
    "case": lambda case: (),
}


def split(
    cases: list[Case], durations: dict[str, float], total: int, unit: str = "auto"
) -> dict[str, int]:
    """Map each case to its shard. Shard 0 is the slowest, since it starts first."""
    if not cases:
        return {}
    blocks = smallest_blocks(cases, durations)
    if unit == "auto":
        guessed = sum(case.name not in durations for case in cases) / len(cases)
        loads = _best(blocks, total, uncertainty=1 + (_UNCERTAINTY - 1) * guessed)
    else:
        loads = assign(linked(blocks, _LINKS[unit]), total)
    loads.sort(key=lambda load: load.ticks)
    return {
        case.name: index
        for index, load in enumerate(reversed(loads))
        for piece in load.pieces
        for case in piece.cases
    }


def blocks_of(cases: list[Case], unit: str) -> list[list[Case]]:
    """List the groups of cases that a split by this unit never divides."""
    within = _LINKS.get(unit, _LINKS["case"])
    alone = [Block([case], 0, {}) for case in cases]
    return [block.cases for block in linked(alone, lambda case: case.keep_together + within(case))]


def _best(blocks: list[Block], total: int, uncertainty: float) -> list[Load]:
    whole_files = linked(blocks, _LINKS["file"])
    best = assign(whole_files, total)
    work = sum(file.weight for file in whole_files)
    least = max(math.ceil(work / total), *(block.weight for block in blocks))
    best_cost: float = slowest(best)
    for margin, cut in _cuts(blocks, total, least, slowest(best)):
        weighting = 1 + margin * uncertainty
        if best_cost <= least * weighting:
            break
        if loads := cut():
            built_again = sum(load.ticks for load in loads) - work
            cost = (slowest(loads) + built_again / total) * weighting
            if cost < best_cost:
                best, best_cost = loads, cost
    return best


def _cuts(
    blocks: list[Block], total: int, least: int, most: int
) -> Iterator[tuple[float, Callable[[], list[Load] | None]]]:
    """Give finer ways to split, coarsest first, each with the margin that it must gain.

    Packing makes few pieces; assigning copes with long classes and cases.
    """
    if most <= least * (1 + _BY_CLASS):
        return
    files = list(map(File, grouped(blocks, lambda case: case.file)))
    size = max(least, *(_smallest_worthwhile_piece(file.whole) for file in files))
    large = [file for file in files if file.whole.weight > size]
    small = [file.whole for file in files if file.whole.weight <= size]
    classes = [whole for file in large for whole, _ in file.classes]
    yield _BY_CLASS, lambda: cut_to_fit(files, total, size, most, in_runs=False)
    yield _BY_CLASS, lambda: assign(small + classes, total)
    yield _IN_RUNS, lambda: cut_to_fit(files, total, size, most, in_runs=True)
    yield (
        _SCATTERED,
        lambda: assign(small + [block for file in large for block in file.blocks], total),
    )


def _smallest_worthwhile_piece(file: Block) -> int:
    """Give the weight of a file's smallest piece that is at most half set-up."""
    return min(file.weight, 2 * max(file.setups.values(), default=0))
