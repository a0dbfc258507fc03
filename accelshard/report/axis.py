"""The timeline's axis, with ticks at round clock times."""

from __future__ import annotations

import math
from datetime import datetime

from accelshard.report.bars import WIDTH, Window

_MINUTE, _HOUR, _DAY = 60, 3600, 86400
_STEPS = (
    *(0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30),
    *(minutes * _MINUTE for minutes in (1, 2, 5, 10, 15, 30)),
    *(hours * _HOUR for hours in (1, 2, 3, 6, 12)),
)
_LEAST_GAP = 110  # pixels


def ticks(window: Window, zoom: int) -> list[tuple[float, str]]:
    """Give each tick's position in the window, and its text."""
    gap = window.span * _LEAST_GAP / (WIDTH * zoom)  # in seconds
    step = next((step for step in _STEPS if step >= gap), math.ceil(gap / _DAY) * _DAY)
    midnight = datetime.fromtimestamp(window.start).replace(
        hour=0, minute=0, second=0, microsecond=0
    )
    origin = midnight.timestamp()
    first = math.ceil((window.start - origin) / step)
    last = math.floor((window.start + window.span - 0.7 * gap - origin) / step)  # room for its text
    moments = [origin + number * step for number in range(first, last + 1)]
    return [(window.part(each), _text(each, step, window)) for each in moments or [window.start]]


def _text(moment: float, step: float, window: Window) -> str:
    local = datetime.fromtimestamp(round(moment, 2))
    if step < 1:
        return f"{local:%H:%M:%S}.{local.microsecond // 10_000:02}"
    if step < _MINUTE:
        return f"{local:%H:%M:%S}"
    return f"{local:%m-%d %H:%M}" if window.span > _DAY / 2 else f"{local:%H:%M}"
