"""Which of a crew's workers runs which case. There is no I/O here, and no clock.

1. The cases are split as for shards, into a pile for each seat.
2. A worker works through one pile, and then takes a pile that has no worker.
3. When none is left, it takes the far end of the longest, if that saves time.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from accelshard.shards.split import Case, blocks_of, split

_GUESSED_SECONDS = 1.0
_WORTH_CUTTING_A_FILE = 1.0  # seconds saved, beyond what its fixtures take to build again
# A worker starts a case only once it has the next. Quick ones go in batches, to save messages.
_LEAST_SENT, _MOST_SENT, _BATCH_SECONDS = 2, 16, 0.1


@dataclass(eq=False, slots=True)
class Card:
    case: Case
    place: int  # in the order of collection
    estimate: float | None
    block: str = ""  # cards of one block go to one worker


@dataclass(eq=False)
class Hand:
    """One worker's cases."""

    sent: deque[Card] = field(default_factory=deque)  # the first is running
    pile: deque[Card] = field(default_factory=deque)
    since: float = 0.0  # when the first began
    begun: set[str] = field(default_factory=set)  # blocks
    built: set[str] = field(default_factory=set)  # fixtures
    has_run: bool = False


class Piles:
    def __init__(self, seats: int, unit: str) -> None:
        self.unclaimed: deque[list[Card]] = deque()
        self._seats, self._unit = seats, unit
        self._hands: list[Hand] = []
        self._timed, self._seconds = 0, 0.0
        self._guess = _GUESSED_SECONDS
        self._setups: dict[str, float] = {}  # by file

    def add(self, cards: list[Card]) -> None:
        by_name = {card.case.name: card for card in cards}
        cases = [card.case for card in cards]
        for block in blocks_of(cases, self._unit):
            for case in block:
                by_name[case.name].block = block[0].name
        known = {name: c.estimate for name, c in by_name.items() if c.estimate is not None}
        if known and not self._timed:
            self._guess = sum(known.values()) / len(known)
        piles: list[list[Card]] = [[] for _ in range(min(self._seats, len(cards)))]
        numbers = split(cases, known, len(piles), self._unit)
        for card in sorted(cards, key=lambda card: card.place):
            piles[numbers[card.case.name]].append(card)
        self.unclaimed.extend(filter(None, piles))

    def add_apart(self, card: Card, joins_file: bool) -> None:
        """For `deal_one_pile`."""
        of_its_file = (pile for pile in self.unclaimed if pile[0].case.file == card.case.file)
        if joins_file and (pile := next(of_its_file, None)):
            pile.append(card)
        else:
            self.unclaimed.append([card])

    def deal_one_pile(self, hand: Hand) -> list[Card]:
        if self.unclaimed:
            hand.sent.extend(self.unclaimed.popleft())
        return list(hand.sent)

    def take_out(self, is_unwanted: Callable[[Card], bool]) -> list[Card]:
        piles: list[Iterable[Card]] = [*self.unclaimed, *(hand.pile for hand in self._hands)]
        taken = [card for pile in piles for card in pile if is_unwanted(card)]
        if gone := set(taken):
            kept = ([card for card in pile if card not in gone] for pile in self.unclaimed)
            self.unclaimed = deque(filter(None, kept))
            for hand in self._hands:
                hand.pile = deque(card for card in hand.pile if card not in gone)
        return taken

    def seat(self) -> Hand:
        self._hands.append(Hand())
        return self._hands[-1]

    def deal(self, hand: Hand, coming: int, now: float) -> list[Card]:
        """The cards to send now. `coming` workers are on their way, and each is left a pile."""
        if not hand.sent:
            hand.since = now
        before = len(hand.sent)
        while len(hand.sent) < _LEAST_SENT and (hand.pile or self._refill(hand, coming, now)):
            self._send(hand, hand.pile.popleft())
        if hand.has_run and before <= _MOST_SENT // 2:
            room = _BATCH_SECONDS - self._length(hand.sent)
            while hand.pile and len(hand.sent) < _MOST_SENT:
                if (room := room - self._length([hand.pile[0]])) < 0:
                    break
                self._send(hand, hand.pile.popleft())
        return list(hand.sent)[before:]

    @staticmethod
    def is_spent(hand: Hand) -> bool:
        return len(hand.sent) < _LEAST_SENT

    def finish(self, hand: Hand, seconds: float, now: float) -> Card:
        card = hand.sent.popleft()
        hand.since, hand.has_run = now, True
        if hand.built.issuperset(card.case.fixtures):
            self._timed += 1
            self._seconds += seconds
            self._guess = self._seconds / self._timed
        else:
            hand.built.update(card.case.fixtures)
            self._setups[card.case.file] = max(seconds, self._setups.get(card.case.file, 0))
        return card

    def retire(self, hand: Hand) -> list[Card]:
        """Gives the cards that it must still be sent, since it has begun their blocks."""
        owed = [card for card in hand.pile if card.block in hand.begun]
        hand.sent.extend(owed)
        self._give_back([card for card in hand.pile if card.block not in hand.begun])
        hand.pile.clear()
        return owed

    def unseat(self, hand: Hand) -> None:
        self._hands.remove(hand)
        self._give_back([*hand.sent, *hand.pile])

    def has_work_for_another(self, delay: float, now: float) -> bool:
        _, cards = self._spare(delay, now)
        return bool(cards)

    def _give_back(self, cards: list[Card]) -> None:
        if cards:
            self.unclaimed.appendleft(cards)

    def _send(self, hand: Hand, card: Card) -> None:
        hand.sent.append(card)
        hand.begun.add(card.block)

    def _refill(self, hand: Hand, coming: int, now: float) -> bool:
        backlog = self._backlog(hand, now)
        is_free_soon = not hand.sent or (hand.has_run and backlog < _BATCH_SECONDS)
        if self.unclaimed:
            if is_free_soon or len(self.unclaimed) > coming:
                hand.pile.extend(self.unclaimed.popleft())
        else:
            owner, cards = self._spare(backlog, now)
            if owner:
                hand.pile.extend(card for card in owner.pile if card in cards)
                owner.pile = deque(card for card in owner.pile if card not in cards)
        return bool(hand.pile)

    def _spare(self, delay: float, now: float) -> tuple[Hand | None, set[Card]]:
        """What a worker that is free after `delay` had best take, and from whom."""
        ends = {h: self._backlog(h, now) + self._length(h.pile) for h in self._hands if h.pile}
        for owner in sorted(ends, key=lambda hand: -ends[hand]):
            if cards := self._far_end(owner, lead=ends[owner] - delay):
                return owner, cards
        return None, set()

    def _far_end(self, owner: Hand, lead: float) -> set[Card]:
        blocks: dict[str, list[Card]] = {}
        for card in owner.pile:
            if card.block not in owner.begun:
                blocks.setdefault(card.block, []).append(card)
        taken: list[list[Card]] = []
        length = 0.0
        for block in reversed(blocks.values()):
            if 2 * length + self._length(block) >= lead:
                break
            taken.append(block)
            length += self._length(block)

        cards = {card for block in taken for card in block}
        files_kept = {c.case.file for c in (*owner.sent, *owner.pile) if c not in cards}
        whole_files = {
            card
            for block in taken
            if files_kept.isdisjoint(card.case.file for card in block)
            for card in block
        }
        saved = min(length, lead - length) - self._length(whole_files)
        # Until a file's fixtures have been built once, they may be all of its time.
        built_again = {card.case.file for card in cards - whole_files if card.case.fixtures}
        cost = sum(self._setups.get(file, float("inf")) for file in built_again)
        return cards if saved >= _WORTH_CUTTING_A_FILE + cost else whole_files

    def _length(self, cards: Iterable[Card]) -> float:
        return sum(self._guess if card.estimate is None else card.estimate for card in cards)

    def _backlog(self, hand: Hand, now: float) -> float:
        """A case that is overdue is expected to run on for as long as it is late."""
        if not hand.sent:
            return 0.0
        running, *waiting = hand.sent
        return abs(self._length([running]) - (now - hand.since)) + self._length(waiting)
