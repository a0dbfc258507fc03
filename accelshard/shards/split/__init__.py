"""Which shard runs which case. There is no I/O here, and the cases' order plays no part.

1. Cases that share a keep-together key become one block, which is never divided.
2. Whole files are dealt. If that is even enough, it is the split.
3. Otherwise finer cuts are tried. Each must gain more than its handicap, after paying for the
   fixtures that it builds again.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

from accelshard.shards.split.blocks import Block, Case, atoms_of, grouped, linked
from accelshard.shards.split.packing import File, Load, cut_to_fit, deal, slowest

__all__ = ["Case", "blocks_of", "split"]

# The share of the slowest shard that a cut must save, for it has costs that no file records.
_BY_CLASS, _IN_RUNS, _SCATTERED = 0.02, 0.03, 0.06
_DOUBT = 5  # so many times more where no duration is known
_LINKS: dict[str, Callable[[Case], tuple[str, ...]]] = {
    "file": lambda case: (case.file,),
    "class": lambda case: (case.owner,),
    "case": lambda case: (),
}


def split(
    cases: list[Case], durations: dict[str, float], total: int, unit: str = "auto"
) -> dict[str, int]:
    """Each case's shard. Shard 0 is the slowest, since it starts first."""
    if not cases:
        return {}
    atoms = atoms_of(cases, durations)
    if unit == "auto":
        guessed = sum(case.name not in durations for case in cases) / len(cases)
        loads = _best(atoms, total, doubt=1 + (_DOUBT - 1) * guessed)
    else:
        loads = deal(linked(atoms, _LINKS[unit]), total)
    loads.sort(key=lambda load: load.ticks)
    return {
        case.name: index
        for index, load in enumerate(reversed(loads))
        for piece in load.pieces
        for case in piece.cases
    }


def blocks_of(cases: list[Case], unit: str) -> list[list[Case]]:
    """The groups that no split by this unit parts."""
    within = _LINKS.get(unit, _LINKS["case"])
    alone = [Block([case], 0, {}) for case in cases]
    return [block.cases for block in linked(alone, lambda case: case.keep_together + within(case))]


def _best(atoms: list[Block], total: int, doubt: float) -> list[Load]:
    whole_files = linked(atoms, _LINKS["file"])
    best = deal(whole_files, total)
    work = sum(file.weight for file in whole_files)
    least = max(math.ceil(work / total), *(atom.weight for atom in atoms))
    best_cost: float = slowest(best)
    for handicap, cut in _cuts(atoms, total, least, slowest(best)):
        weighting = 1 + handicap * doubt
        if best_cost <= least * weighting:
            break
        if loads := cut():
            built_again = sum(load.ticks for load in loads) - work
            cost = (slowest(loads) + built_again / total) * weighting
            if cost < best_cost:
                best, best_cost = loads, cost
    return best


def _cuts(
    atoms: list[Block], total: int, least: int, most: int
) -> Iterator[tuple[float, Callable[[], list[Load] | None]]]:
    """From the coarsest. Packing makes few pieces; dealing copes with long classes and cases."""
    if most <= least * (1 + _BY_CLASS):
        return
    files = list(map(File, grouped(atoms, lambda case: case.file)))
    size = max(least, *(_smallest_worthwhile_piece(file.whole) for file in files))
    large = [file for file in files if file.whole.weight > size]
    small = [file.whole for file in files if file.whole.weight <= size]
    classes = [whole for file in large for whole, _ in file.classes]
    yield _BY_CLASS, lambda: cut_to_fit(files, total, size, most, in_runs=False)
    yield _BY_CLASS, lambda: deal(small + classes, total)
    yield _IN_RUNS, lambda: cut_to_fit(files, total, size, most, in_runs=True)
    yield _SCATTERED, lambda: deal(small + [atom for file in large for atom in file.atoms], total)


def _smallest_worthwhile_piece(file: Block) -> int:
    """One that is at most half set-up."""
    return min(file.weight, 2 * max(file.setups.values(), default=0))
