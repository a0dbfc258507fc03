"""Two ways to put blocks into shards: assigning them whole, and cutting files to fit."""

from __future__ import annotations

import bisect
import heapq
from collections import deque
from dataclasses import dataclass, field

from accelshard.shards.split.blocks import Block, grouped, joined

_PRECISION = 0.005


@dataclass(slots=True)
class Load:
    """What one shard runs."""

    ticks: int = 0
    built: set[str] = field(default_factory=set)
    pieces: list[Block] = field(default_factory=list)

    def ticks_with(self, block: Block) -> int:
        setups = sum(ticks for name, ticks in block.setups.items() if name not in self.built)
        return self.ticks + block.ticks + setups

    def charge(self, block: Block) -> None:
        self.ticks = self.ticks_with(block)
        self.built.update(block.setups)

    def add(self, block: Block) -> None:
        self.charge(block)
        self.pieces.append(block)


class File:
    def __init__(self, blocks: list[Block]) -> None:
        self.blocks = blocks
        self.whole = joined(blocks)
        classes = [(joined(group), group) for group in grouped(blocks, lambda case: case.owner)]
        self.classes = sorted(classes, key=lambda pair: -pair[0].weight)


def slowest(loads: list[Load]) -> int:
    return max(load.ticks for load in loads)


def assign(blocks: list[Block], total: int) -> list[Load]:
    """Assign blocks to shards, longest first, each to the least loaded."""
    loads = [Load() for _ in range(total)]
    lightest = [(0, index) for index in range(total)]
    for block in sorted(blocks, key=lambda block: -block.weight):
        _, index = lightest[0]
        loads[index].add(block)
        heapq.heapreplace(lightest, (loads[index].ticks, index))
    return loads


def cut_to_fit(
    files: list[File], total: int, least: int, most: int, *, in_runs: bool
) -> list[Load] | None:
    """Search between two sizes of shard for the smallest that holds everything."""
    best = None
    size = least
    while most - least > _PRECISION * least:
        if loads := _Packing(total, size).pack(files, in_runs):
            best, most = loads, slowest(loads)
        else:
            least = size + 1
        size = (least + most) // 2
    if not best:
        return None
    # Packing fills some shards to the brim, which leaves no margin for a wrong duration.
    spread = assign([piece for load in best for piece in load.pieces], total)
    return min(spread, best, key=slowest)


class _Packing:
    def __init__(self, total: int, size: int) -> None:
        self._size = size
        self._loads = [Load() for _ in range(total)]
        self._order = [(0, index) for index in range(total)]  # the lightest first
        self._unplaced = 0

    def pack(self, files: list[File], in_runs: bool) -> list[Load] | None:
        """Pack the files, whole ones first, so that those which must be cut fill the gaps."""
        by_weight = sorted(files, key=lambda file: -file.whole.weight)
        to_cut = [file for file in by_weight if not self._place_whole(file.whole)]
        self._unplaced = sum(file.whole.ticks for file in to_cut)
        too_large = [blocks for file in to_cut for blocks in self._place_classes(file)]
        if too_large and not (in_runs and all(map(self._place_runs, too_large))):
            return None
        return self._loads

    def _place_whole(self, block: Block) -> bool:
        """Put a block in the fullest shard that has room, and say whether there was one."""
        with_room = bisect.bisect_left(self._order, (self._size - block.weight + 1, 0))
        if with_room:
            _, index = self._order.pop(with_room - 1)
            self._loads[index].add(block)
            bisect.insort(self._order, (self._loads[index].ticks, index))
        return bool(with_room)

    def _place_classes(self, file: File) -> list[list[Block]]:
        """Place a file class by class, and give the blocks of each class that fits nowhere."""
        left = file.classes
        while left:
            passed_over = []
            taken = []
            load, enough = self._open(file.whole)
            for whole, blocks in left:
                if load.ticks < enough and load.ticks_with(whole) <= self._size:
                    load.charge(whole)
                    taken.append(whole)
                else:
                    passed_over.append((whole, blocks))
            if not self._close(taken):
                break
            left = passed_over
        return [blocks for _, blocks in left]

    def _place_runs(self, blocks: list[Block]) -> bool:
        left = deque(blocks)
        while left:
            taken = []
            load, enough = self._open(left[0])
            while left and load.ticks < enough and load.ticks_with(left[0]) <= self._size:
                load.charge(left[0])
                taken.append(left.popleft())
            if not self._close(taken):
                return False
        return True

    def _open(self, first: Block) -> tuple[Load, float]:
        """Give the lightest shard, and the load at which its piece is large enough."""
        _, lightest = self._order[0]
        idle = bisect.bisect_left(self._order, (1, 0))
        setups = sum(first.setups.values())
        # Idle shards share the work evenly, but not in pieces smaller than their set-ups.
        enough = setups + max(self._unplaced / idle, setups) if idle else self._size
        return self._loads[lightest], enough

    def _close(self, taken: list[Block]) -> bool:
        if taken:
            _, index = self._order.pop(0)
            piece = joined(taken)
            self._loads[index].pieces.append(piece)
            self._unplaced -= piece.ticks
            bisect.insort(self._order, (self._loads[index].ticks, index))
        return bool(taken)
