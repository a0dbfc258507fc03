"""The timeline's bars. A label is shown only at a zoom at which all of it fits."""

from __future__ import annotations

import unicodedata
from dataclasses import dataclass
from html import escape

from accelshard.base.errors import printable
from accelshard.needs import WHOLE
from accelshard.report.stacking import Band

WIDTH = 1100  # pixels, before any zoom
ZOOMS = (1, 4, 16, 64)
LINE_HEIGHT = 13
_LETTER_WIDTH, _PADDING = 6.7, 4  # of 11px monospace
_LONGEST_CAPTION = 48
_LEAST_LETTERS_IN_A_LINE = 8

STYLE = f"""
.bar {{ position: absolute; min-width: 1px; box-sizing: border-box; color: #111;
  background: var(--leased); box-shadow: inset 0 0 0 .5px #0005; }}
.bar:hover {{ filter: brightness(1.1); }}
.bar i {{ position: absolute; inset: auto 0 0; background: var(--used); box-shadow: inherit; }}
.bar b {{ position: absolute; inset: 0 2px; font: 11px/{LINE_HEIGHT}px monospace;
  word-break: break-all; display: none; }}
.bar b.upright {{ inset: 2px 0; writing-mode: vertical-rl; }}
.passed {{ --leased: #c5dcf7; --used: #7db0ec; }}
.several {{ --leased: #ddd0f5; --used: #b49be6; }}
.failed {{ --leased: repeating-linear-gradient(45deg, #ffb3a9 0 4px, #ff9486 4px 8px);
  --used: #f06a5a; }}
.worker {{ --leased: #8883; box-shadow: none; }}
.gave-up {{ --leased: #ffe08a; }}
.over:not(.failed) {{ --used: #ffa53d; }}
"""


def as_html(value: object) -> str:
    return escape(printable(str(value)))


@dataclass(frozen=True)
class Window:
    start: float
    span: float

    def part(self, moment: float) -> float:
        """Give a moment's position in the window, from 0 at its start to 1 at its end."""
        return min(max(0, (moment - self.start) / self.span), 1)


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

    def render(self, track_height: int) -> str:
        tallest = max(self.bands, key=lambda band: band.height)
        to_fill = min(self.used, 1) * sum(band.height for band in self.bands)
        kind = f"{self.kind} over" if self.used > 1 else self.kind
        pieces = []
        for band in self.bands:
            filled = min(to_fill, band.height)
            to_fill -= filled
            content = f'<i style="height:{filled / band.height:.1%}"></i>' if filled else ""
            if band == tallest and self.caption:
                content += self._caption(track_height * band.height / WHOLE)
            pieces.append(
                f'<div class="bar {kind}" title="{as_html(self.details)}" style="'
                f"left:{self.left:.4%};width:{self.right - self.left:.4%};"
                f'bottom:{band.bottom / WHOLE:.3%};height:{band.height / WHOLE:.3%}">'
                f"{content}</div>"
            )
        return "".join(pieces)

    def _caption(self, height: float) -> str:
        length, text = _length(self.caption), as_html(self.caption)
        widths = {zoom: zoom * WIDTH * (self.right - self.left) for zoom in ZOOMS}
        level = [zoom for zoom, width in widths.items() if _fits(length, width, height)]
        upright = [zoom for zoom, width in widths.items() if _fits(length, height, width)]
        upright = [zoom for zoom in upright if zoom not in level]
        return _shown_at(level, "", text) + _shown_at(upright, "upright", text)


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


def _shown_at(zooms: list[int], kind: str, text: str) -> str:
    classes = " ".join([*(f"at{zoom}" for zoom in zooms), kind]).strip()
    return f'<b class="{classes}">{text}</b>' if zooms else ""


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
