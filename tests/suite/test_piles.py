"""Dealing a crew's cases, with pretended workers and a pretended clock."""

from collections import defaultdict

from hypothesis import given, settings
from hypothesis import strategies as st

from accelshard.pytest_plugin.suite.piles import Card, Piles
from accelshard.shards.split import Case


def card(number, file, estimate=None, keep_together=(), fixtures=()):
    return Card(
        Case(f"{file}::{number}", file, file, (number,), fixtures, keep_together), number, estimate
    )


def play(cards, seconds, seats, unit="auto", retire_at=()):
    """Gives each worker's cards, and when the last ended. Whoever leaves work is replaced."""
    piles, now, steps = Piles(seats, unit), 0.0, 0
    piles.add(cards)
    ran, leaving, hands = defaultdict(list), set(), []

    def feed(hand, coming=0):
        piles.deal(hand, coming, now)
        if piles.is_spent(hand) or steps in retire_at:
            piles.retire(hand)
            leaving.add(hand)

    while hands or piles.unclaimed:
        for coming in reversed(range(min(len(piles.unclaimed), seats - len(hands)))):
            hands.append(piles.seat())
            feed(hands[-1], coming)
        hand = min(hands, key=lambda hand: hand.since + seconds(hand.sent[0]))
        now, steps = hand.since + seconds(hand.sent[0]), steps + 1
        ran[hand].append(piles.finish(hand, seconds(hand.sent[0]), now))
        if hand not in leaving:
            feed(hand)
        if not hand.sent:
            hands.remove(hand)
            piles.unseat(hand)
    return list(ran.values()), now


@settings(max_examples=150)
@given(
    cases=st.lists(
        st.tuples(
            st.sampled_from("abc"),
            st.sampled_from([None, 0.001, 1, 30]),
            st.sampled_from([(), (), ("x",), ("y",)]),
            st.sampled_from([0.001, 2, 9]),
        ),
        min_size=1,
        max_size=30,
    ),
    seats=st.integers(1, 5),
    unit=st.sampled_from(["auto", "file"]),
    retire_at=st.sets(st.integers(0, 30)),
)
def test_each_case_runs_once_and_with_those_it_is_tied_to(cases, seats, unit, retire_at):
    cards = [card(number, *case[:3]) for number, case in enumerate(cases)]
    workers, _ = play(cards, lambda card: cases[card.place][3], seats, unit, retire_at)
    assert sorted(card.place for its in workers for card in its) == list(range(len(cases)))
    for tie in ["x", "y", *("abc" if unit == "file" else "")]:
        places = [
            [c.place for c in its if tie in (*c.case.keep_together, c.case.file)] for its in workers
        ]
        assert list(filter(None, places)) in ([], [sorted(max(places, key=len))])


def test_a_file_that_proves_long_is_shared():
    cards = [card(number, "ab"[number // 20]) for number in range(40)]
    _, end = play(cards, lambda card: 5 if card.case.file == "a" else 1, seats=2)
    assert end <= 70  # of 60 at best, and 100 unshared


def test_a_file_whose_time_is_its_fixture_is_not_shared():
    cards = [card(n, "ab"[n // 20], fixtures=("ab"[n // 20],)) for n in range(40)]
    workers, _ = play(cards, lambda card: 60 if card.place == 0 else 1, seats=2)
    assert [len({card.case.file for card in its}) for its in workers] == [1, 1]
