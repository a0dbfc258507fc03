"""The lines that say where tests failed."""

import pytest

from accelshard.results import failures
from accelshard.results.journal import Header, Journal, line_of
from accelshard.results.outcome import FAILED, PASSED, Outcome


def journal(counts):
    """`counts` has how many tests failed and passed, by their devices."""
    outcomes = [
        Outcome(test=f"{result}{n}", result=result, devices=tuple(devices.split()), ended=1.0)
        for devices, numbers in counts.items()
        for result, number in zip((FAILED, PASSED), numbers, strict=True)
        for n in range(number)
    ]
    return Journal("".join(map(line_of, [Header(host="ci-7"), *outcomes])))


@pytest.mark.parametrize(
    ("counts", "said"),
    [
        ({"a": (9, 1), "b": (1, 29)}, "on a of ci-7: 9 of its 10 tests failed, and 1 of 30"),
        ({"a": (3, 0), "b": (0, 3)}, "on a of ci-7"),
        ({"a b": (3, 0), "a c": (3, 0), "b c": (0, 30)}, "on a of ci-7"),
        ({"a": (2, 0), "b": (0, 30)}, ""),  # too few
        ({"a": (9, 1)}, ""),  # the only device
        ({"a": (9, 991), "b": (0, 10)}, ""),  # it ran nearly everything
        ({"a": (9, 1), "b": (8, 2)}, ""),
        ({"a b": (9, 0), "c": (0, 30)}, ""),  # one need
    ],
)
def test_a_device_is_named_only_if_failures_gather_on_it(counts, said):
    lines = list(failures.gathering(journal(counts)))
    assert [said in line for line in lines] == [True] * bool(said)


def test_failures_are_listed_by_device():
    assert list(failures.by_device(journal({"b": (5, 1), "a": (1, 0), "c": (0, 1)}))) == [
        "failed on a of ci-7: failed0",
        "failed on b of ci-7: failed0 failed1 failed2 and 2 more",
    ]
