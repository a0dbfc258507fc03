"""The timeline's bars. A label is shown only at a zoom at which all of it fits."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass

from accelshard.needs import WHOLE
from accelshard.report.stacking import Band

WIDTH = 1100  # pixels, before any zoom
ZOOMS = (1, 4, 16, 64)
LINE_HEIGHT = 13
_LETTER_WIDTH, _PADDING = 6.7, 4  # of 11px monospace
_LONGEST_CAPTION = 48
_LEAST_LETTERS_IN_A_LINE = 8


@dataclass(frozen=True)
class Window:
    start: float
    span: float

    def part(self, moment: float) -> float:
        """Give a moment's position in the window, from 0 at its start to 1 at its end."""
        return min(max(0, (moment - self.start) / self.span), 1)


@dataclass(frozen=True)
class Piece:
    """One rectangle of a bar."""

    bottom: float  # parts of the track
    height: float
    filled: float  # the part of it that shows memory in use
    level: list[int]  # the zooms at which it has the caption, written either way
    upright: list[int]


@dataclass(frozen=True)
class Bar:
    left: float  # parts of the window
    right: float
    bands: list[Band]
    kind: str
    details: str
    caption: str = ""
    used: float = 0  # of the memory that it leased

    @property
    def is_long(self) -> bool:
        """Whether its caption fits on it in one line, before any zoom."""
        return 0 < _length(self.caption) <= _letters_in(WIDTH * (self.right - self.left))

    def pieces(self, track_height: int) -> Iterator[Piece]:
        tallest = max(self.bands, key=lambda band: band.height)
        to_fill = min(self.used, 1) * sum(band.height for band in self.bands)
        for band in self.bands:
            filled, height = min(to_fill, band.height), band.height / WHOLE
            to_fill -= filled
            has_caption = band == tallest and self.caption
            zooms = self._zooms(track_height * height) if has_caption else ([], [])
            yield Piece(band.bottom / WHOLE, height, filled / band.height, *zooms)

    def _zooms(self, height: float) -> tuple[list[int], list[int]]:
        """Give the zooms at which its caption fits level, and those at which only upright."""
        length = _length(self.caption)
        widths = {zoom: zoom * WIDTH * (self.right - self.left) for zoom in ZOOMS}
        level = [zoom for zoom, width in widths.items() if _fits(length, width, height)]
        upright = [zoom for zoom, width in widths.items() if _fits(length, height, width)]
        return level, [zoom for zoom in upright if zoom not in level]


def caption_for(test: str) -> str:
    """Shorten a test's name to its end, which is what differs from its neighbours'."""
    name, bracket, parameters = test.partition("[")
    if "::" in name:
        name = name.rpartition("::")[2].removeprefix("test_")
    elif name.startswith(("//", "@")):
        name = name.rpartition(":")[2]
    caption, half = name + bracket + parameters, _LONGEST_CAPTION // 2
    if len(caption) > _LONGEST_CAPTION:
        return f"{caption[:half]}…{caption[-half:]}"
    return caption


def _length(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(letter) in "WF" else 1 for letter in text)


def _letters_in(pixels: float) -> int:
    return int((pixels - _PADDING) / _LETTER_WIDTH)


def _fits(length: int, along: float, across: float) -> bool:
    letters, lines = _letters_in(along), int(across / LINE_HEIGHT)
    if letters >= length:
        return lines > 0
    # A line may break a letter or two early, before punctuation.
    return letters >= _LEAST_LETTERS_IN_A_LINE and (letters - 2) * lines >= length
