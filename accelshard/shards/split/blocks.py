"""Cases, weighed and joined into the blocks that are assigned to shards.

Times are whole ticks, since every shard must reach the same sums in any order.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from accelshard.results.generated_ids import generated_functions, without_parameters

_TICKS_A_SECOND = 10_000


class Case(NamedTuple):
    """What the split knows of one pytest case."""

    name: str
    file: str
    owner: str  # its class, or else its file
    function: tuple[Any, ...] = ()  # sorts a file's functions as pytest runs them
    fixtures: tuple[str, ...] = ()  # those built once for a file or a class, widest first
    keep_together: tuple[str, ...] = ()  # cases that share one of these keys go to one shard
    uses_snapshots: bool = False


@dataclass(slots=True)
class Block:
    """Cases that go to one shard."""

    cases: list[Case]
    ticks: int  # without the set-ups
    setups: dict[str, int]  # by fixture; a shard pays for each once

    @property
    def weight(self) -> int:
        return self.ticks + sum(self.setups.values())


def smallest_blocks(cases: Iterable[Case], durations: dict[str, float]) -> list[Block]:
    """Give the indivisible blocks, sorted so that neighbouring cases are next to each other."""
    # Shorter names first puts [9] before [10].
    ordered = sorted(cases, key=lambda case: (case.file, case.function, len(case.name), case.name))
    generated = generated_functions(case.name for case in ordered)
    # A snapshot plugin takes the snapshots of a file's other cases for unused ones.
    with_snapshots = {case.file for case in ordered if case.uses_snapshots}

    def links_of(case: Case) -> Iterator[str]:
        yield from case.keep_together
        if case.file in with_snapshots:
            yield case.file
        if generated and without_parameters(case.name) in generated:
            yield without_parameters(case.name)

    return linked(_weighed(ordered, durations), links_of)


def _weighed(cases: list[Case], durations: dict[str, float]) -> list[Block]:
    # At least one tick, or all the cases recorded as zero would go to one shard.
    known = {
        case.name: max(1, round(durations[case.name] * _TICKS_A_SECOND))
        for case in cases
        if case.name in durations
    }
    mean = sum(known.values()) // len(known) if known else _TICKS_A_SECOND
    blocks = [Block([case], known.get(case.name, mean), {}) for case in cases]
    users: dict[str, list[Block]] = defaultdict(list)
    for case, block in zip(cases, blocks, strict=True):
        for fixture in case.fixtures:
            users[fixture].append(block)
    for fixture, its_users in users.items():
        if ticks := _take_out_setup(its_users):
            for block in its_users:
                block.setups[fixture] = ticks
    return blocks


def _take_out_setup(users: list[Block]) -> int:
    """Take a fixture's time out of its first user's, if that dwarfs the others', and give it."""
    *others, longest = sorted(users, key=lambda block: block.ticks)
    is_first = longest.cases[0].function == users[0].cases[0].function
    if not (others and is_first and longest.ticks >= 2 * others[-1].ticks):
        return 0
    ticks = longest.ticks - others[-1].ticks
    longest.ticks -= ticks
    return ticks


def joined(blocks: list[Block]) -> Block:
    if len(blocks) == 1:
        return blocks[0]
    return Block(
        [case for block in blocks for case in block.cases],
        sum(block.ticks for block in blocks),
        {name: ticks for block in blocks for name, ticks in block.setups.items()},
    )


def linked(blocks: list[Block], links_of: Callable[[Case], Iterable[str]]) -> list[Block]:
    """Join the blocks whose cases share a link, however indirectly."""
    parents = list(range(len(blocks)))

    def root_of(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    first_with: dict[str, int] = {}
    for index, block in enumerate(blocks):
        for case in block.cases:
            for link in links_of(case):
                parents[root_of(index)] = root_of(first_with.setdefault(link, index))
    if not first_with:
        return blocks
    members: dict[int, list[Block]] = defaultdict(list)
    for index, block in enumerate(blocks):
        members[root_of(index)].append(block)
    return list(map(joined, members.values()))


def grouped(blocks: list[Block], home_of: Callable[[Case], str]) -> list[list[Block]]:
    """Group blocks by file or by class. A block that spans several stands alone."""
    groups: dict[str | int, list[Block]] = defaultdict(list)
    for index, block in enumerate(blocks):
        homes = set(map(home_of, block.cases))
        home = homes.pop() if len(homes) == 1 else index
        groups[home].append(block)
    return list(groups.values())
