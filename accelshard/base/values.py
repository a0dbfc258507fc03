"""Parsers for each kind of value, shared by options, variables and files.

A reader takes tidy text, and raises ValueError with the fix.
"""

from __future__ import annotations

from accelshard.base.errors import Error

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Collection
    from typing import TypeVar

    Value = TypeVar("Value")

MAX_COUNT = 4096
_SECONDS = {
    spelling: seconds
    for seconds, spellings in {
        0.001: "ms",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
        604800: "w week weeks",
    }.items()
    for spelling in spellings.split()
}


def parse(reader: Callable[[str], Value], typed: object, source: str) -> Value:
    """Parse what the user typed with `reader`. An error names `source`."""
    try:
        return reader(str(typed).strip().lower())
    except ValueError as error:
        raise Error(f"{source}: {str(typed)[:80]!r} is not valid", str(error)) from None


def count(text: str, least: int = 1) -> int:
    if not (text.isdecimal() and len(text) < 10 and least <= int(text) <= MAX_COUNT):
        raise ValueError(f"give a whole number from {least} to {MAX_COUNT}")
    return int(text)


def switch(text: str) -> bool:
    if text not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError("give 1 or 0")
    return text in ("1", "true", "yes", "on")


def choice(text: str, choices: Collection[str]) -> str:
    if text not in choices:
        raise ValueError(f"give one of {', '.join(choices)}")
    return text


def fraction(text: str) -> tuple[int, int] | None:
    """Parse a plain decimal number exactly, into its numerator and denominator."""
    whole, _, decimals = text.strip().partition(".")
    digits = whole + decimals
    return (int(digits), 10 ** len(decimals)) if digits.isdecimal() and len(digits) < 20 else None


def seconds(text: str) -> float:
    """Parse a duration: a plain number, or numbers with units, as in 5m or 1h 30m."""
    if amount := fraction(text):
        numerator, denominator = amount
        return numerator / denominator
    import re

    term = re.compile(r"([0-9]{1,12}\.?[0-9]{0,9}|\.[0-9]{1,9}) *([a-z]+) *")
    terms = term.findall(text)
    if not terms or term.sub("", text) or any(unit not in _SECONDS for _, unit in terms):
        raise ValueError("give seconds, or a time with its unit, as in 600, 90s, 5m or 1h30m")
    return sum(float(number) * _SECONDS[unit] for number, unit in terms)


def for_shard(argument: str, index: int | str) -> str:
    """Replace each {shard} with the shard's number. ${shard} is a shell's, and is left alone."""
    pieces = argument.split("${shard}")
    return "${shard}".join(piece.replace("{shard}", str(index)) for piece in pieces)
