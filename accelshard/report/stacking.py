"""Where on its device each lease is drawn, so that a bar is exactly as tall as its share."""

from __future__ import annotations

import heapq
from typing import NamedTuple

from accelshard.needs import WHOLE


class Band(NamedTuple):
    """A part of a device's capacity."""

    bottom: int
    height: int


def stack(leases: list[tuple[float, float, int]]) -> list[list[Band]]:
    """Place leases (start, end, share) in order of start. A bar is cut only if no gap holds it."""
    free = [Band(0, WHOLE)]
    live: list[tuple[float, list[Band]]] = []
    placed = []
    for start, end, share in leases:
        # A lease is dated just after it is freed, so its end may lie past the next one's start.
        while live and (live[0][0] <= start or sum(band.height for band in free) < share):
            free = _joined(free + heapq.heappop(live)[1])
        taken, free = _take(share, free)
        heapq.heappush(live, (end, taken))
        placed.append(taken)
    return placed


def _take(share: int, free: list[Band]) -> tuple[list[Band], list[Band]]:
    """Take a share from the free bands. Give the bands taken, and those that are left."""
    large_enough = [band for band in free if band.height >= share]
    taken, left = [], []
    for band in free:
        is_used = band == large_enough[0] if large_enough else True
        part = min(share, band.height) if is_used else 0
        share -= part
        if part:
            taken.append(Band(band.bottom, part))
        if part < band.height:
            left.append(Band(band.bottom + part, band.height - part))
    return taken, left


def _joined(bands: list[Band]) -> list[Band]:
    joined: list[Band] = []
    for band in sorted(bands):
        if joined and joined[-1].bottom + joined[-1].height == band.bottom:
            joined[-1] = Band(joined[-1].bottom, joined[-1].height + band.height)
        else:
            joined.append(band)
    return joined
