"""The split itself, with no pytest."""

import random
from collections import Counter
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from accelshard.shards.split import Case, split


def cases_of(file, count, owner="", *, fixture=False):
    owner = f"{file}::{owner}" if owner else file
    fixtures = (file,) if fixture else ()
    return [Case(f"{owner}::test_{n}", file, owner, (owner, n), fixtures) for n in range(count)]


def loads(placed, durations):
    totals = Counter()
    for case, shard in placed.items():
        totals[shard] += durations.get(case, 1)
    return sorted(totals.values())


def pieces(cases, placed, part):
    return Counter(home for home, _ in {(getattr(c, part), placed[c.name]) for c in cases})


@st.composite
def suites(draw):
    cases = []
    for file in "abcd"[: draw(st.integers(1, 4))]:
        fixture = draw(st.booleans())
        for owner in ("", "A", "B"):
            cases += cases_of(file, draw(st.integers(0, 9)), owner, fixture=fixture)
    keep_together = st.sampled_from([()] * 8 + [("x",), ("y",), ("x", "z"), ("z",)])
    cases = [case._replace(keep_together=draw(keep_together)) for case in cases]
    seconds = st.none() | st.floats(0, 2) | st.floats(0, 100)
    return cases, {c.name: s for c in cases if (s := draw(seconds)) is not None}


@given(
    suites(), st.integers(1, 9), st.sampled_from(["auto", "file", "class", "case"]), st.randoms()
)
def test_it_is_complete_keeps_bonds_and_ignores_order(suite, total, unit, chance):
    cases, durations = suite
    placed = split(cases, durations, total, unit)
    assert placed.keys() == {case.name for case in cases}
    assert set(placed.values()) <= set(range(total))
    for key in "xyz":
        assert len({placed[case.name] for case in cases if key in case.keep_together}) <= 1
    if part := {"file": "file", "class": "owner"}.get(unit):
        assert set(pieces(cases, placed, part).values()) <= {1}
    assert split(chance.sample(cases, len(cases)), durations, total, unit) == placed


@given(st.integers(1, 200), st.integers(2, 50))
def test_one_class_with_no_durations_is_cut_into_even_runs(count, total):
    placed = split(cases_of("a", count, "Huge"), {}, total)
    sizes, shards = loads(placed, {}), list(placed.values())
    assert len(sizes) == min(count, total)
    assert sizes[-1] - sizes[0] <= 1
    assert len(set(pairwise(shards)) - {(n, n) for n in shards}) == len(sizes) - 1


@pytest.mark.parametrize("count", [500, 5000])
@pytest.mark.parametrize("seed", range(3))
def test_one_huge_class_balances_in_50_shards(count, seed):
    chance, cases = random.Random(seed), cases_of("a", count, "Huge", fixture=True)
    durations = {case.name: chance.lognormvariate(0, 1) for case in cases}
    best = max(sum(durations.values()) / 50, *durations.values())
    assert loads(split(cases, durations, 50), durations)[-1] <= 1.07 * best


def test_files_stay_whole_where_that_is_even_enough():
    cases = [c for file, n in zip("abcd", (9, 8, 8, 7), strict=True) for c in cases_of(file, n)]
    assert set(pieces(cases, split(cases, {}, 4), "file").values()) == {1}


def test_only_the_file_that_is_too_large_is_cut():
    cases = cases_of("huge", 100) + [case for file in "abcd" for case in cases_of(file, 10)]
    placed = split(cases, {}, 4)
    assert loads(placed, {}) == [35] * 4
    assert [file for file, n in pieces(cases, placed, "file").items() if n > 1] == ["huge"]


def test_a_file_is_cut_between_classes_before_any_class_is():
    cases = [case for owner in "ABC" for case in cases_of("large", 30, owner)]
    cases += [case for n in range(30) for case in cases_of(f"small{n}", 1)]
    placed = split(cases, {}, 3)
    assert loads(placed, {}) == [40] * 3
    assert set(pieces(cases, placed, "owner").values()) == {1}


def test_small_classes_stay_whole_beside_one_that_must_be_cut():
    cases = cases_of("a", 100, "Huge") + [c for owner in "ABCD" for c in cases_of("a", 10, owner)]
    placed = split(cases, {}, 4)
    assert loads(placed, {}) == [35] * 4
    assert [owner for owner, n in pieces(cases, placed, "owner").items() if n > 1] == ["a::Huge"]


@pytest.mark.parametrize(("fixture", "most_pieces"), [(True, 1), (False, 2)])
def test_a_file_that_is_mostly_its_fixture_is_not_cut(fixture, most_pieces):
    cases = cases_of("a", 21, fixture=fixture)
    durations = {case.name: 0.2 for case in cases} | {cases[0].name: 10}
    assert min(len(set(split(cases, durations, 2).values())), 2) == most_pieces


def test_an_unknown_case_weighs_the_mean():
    a, b, x = (cases_of(file, 1)[0] for file in "abx")
    assert split([a, b, x], {a.name: 9, b.name: 1}, 3) == {a.name: 0, x.name: 1, b.name: 2}
