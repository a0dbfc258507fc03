"""The timeline: a track for each device, on which a bar is as tall as its share."""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterator
from dataclasses import dataclass

from accelshard.base.errors import counted, duration
from accelshard.memory.advice import size
from accelshard.needs import WHOLE, percentage
from accelshard.pool.ledger import user_name
from accelshard.report import axis
from accelshard.report.bars import LINE_HEIGHT, ZOOMS, Bar, Window, caption_for
from accelshard.report.stacking import Band, stack
from accelshard.report.tables import clock
from accelshard.report.usage import Interval, Summary
from accelshard.results.history import PastWait

MOST_DRAWN = 5000  # of leases, and as many of cases
_MOST_WAITS, _MOST_WAITS_AT_ONCE = 500, 16
_LEAST_HEIGHT, _MOST_HEIGHT = 8 * (LINE_HEIGHT + 1), 32 * (LINE_HEIGHT + 1)
_HEIGHT_BETWEEN_AXES = 300


@dataclass
class Track:
    name: str
    bars: list[Bar]
    height: int  # pixels
    has_axis: bool = False  # below it


@dataclass(frozen=True)
class Timeline:
    tracks: list[Track]
    ticks: dict[int, list[tuple[float, str]]]  # by zoom
    cut_to: int  # the number of leases that are drawn, if that is not all


def lay_out(summary: Summary) -> Timeline:
    leases, waits = summary.leases[-MOST_DRAWN:], summary.past.waits[-_MOST_WAITS:]
    is_cut = len(leases) < len(summary.leases)
    start = max(summary.start, leases[0].started) if is_cut else summary.start
    window = Window(start, max(summary.end - start, 1e-3))
    cases = (case for lease in leases for case in lease.cases)
    notable = heapq.nlargest(MOST_DRAWN, cases, key=lambda case: (case.has_failed, case.seconds))
    drawn = {id(case) for case in notable}
    devices = [(use.name, list(_bars_on(use.id, leases, drawn, window))) for use in summary.uses]
    height = _track_height([bar for _, on_device in devices for bar in on_device])
    tracks = [Track(name, on_device, height) for name, on_device in devices]
    if waits := [wait for wait in waits if wait.ended >= start]:
        tracks.append(_track_of_waits(waits, window))
    _place_axes(tracks)
    ticks = {zoom: axis.ticks(window, zoom) for zoom in ZOOMS}
    return Timeline(tracks, ticks, cut_to=MOST_DRAWN * is_cut)


def _place_axes(tracks: list[Track]) -> None:
    since_axis = 0
    for track in tracks:
        since_axis += track.height
        if since_axis >= _HEIGHT_BETWEEN_AXES or track is tracks[-1]:
            track.has_axis, since_axis = True, 0


def _track_height(all_bars: list[Bar]) -> int:
    """Give all devices' track height: enough for a name on the thinnest bar that is long enough."""
    shares = (sum(band.height for band in bar.bands) for bar in all_bars if bar.is_long)
    wanted = math.ceil((LINE_HEIGHT + 1) * WHOLE / min(shares, default=WHOLE))
    return min(max(wanted, _LEAST_HEIGHT), _MOST_HEIGHT)


def _bars_on(device: str, leases: list[Interval], cases: set[int], window: Window) -> Iterator[Bar]:
    here = [each for each in leases if device in each.lease.shares]
    places = stack([(each.started, each.ended, each.lease.shares[device]) for each in here])
    for whole, bands in zip(here, places, strict=True):
        yield _bar(whole, device, bands, window, whole.peak)
        # Under `exec`, only a whole pytest has a peak.
        pytests_peak = 0 if any(case.peak for case in whole.cases) else whole.peak
        for case in whole.cases:
            if id(case) in cases and case.ended >= window.start:
                yield _bar(case, device, bands, window, case.peak or pytests_peak)


def _bar(test: Interval, device: str, bands: list[Band], window: Window, peak: int) -> Bar:
    left, right = window.part(test.started), window.part(test.ended)
    details = _details(test, device)
    if not test.is_a_test:  # its cases are drawn over it
        return Bar(left, right, bands, "worker", details)
    kind = "several" if len(test.lease.shares) > 1 else "passed"
    used = peak / test.leased_bytes if test.leased_bytes else 0
    caption = "" if test.cases else caption_for(test.test)
    return Bar(left, right, bands, "failed" if test.has_failed else kind, details, caption, used)


def _details(test: Interval, device: str) -> str:
    lease = test.lease
    facts = [test.result, f"ran {duration(test.seconds)} from {clock(test.started)}"]
    if not test.is_case:
        facts.append(f"waited {duration(lease.waited)}")
    share = percentage(lease.shares[device])
    facts.append(f"leased {share} of {counted(len(lease.shares), 'device')}")
    if test.peak:
        leased = f" of {size(test.leased_bytes)}" if test.leased_bytes else ""
        facts.append(f"used {size(test.peak)}{leased}")
    return f"{test.name}, by {user_name(lease.uid)}: {', '.join(facts)}"


def _track_of_waits(waits: list[PastWait], window: Window) -> Track:
    """Build the track of requests that gave up, with a line for each, up to a limit."""
    lines = min(len(waits), _MOST_WAITS_AT_ONCE)
    places = stack([(wait.started, wait.ended, WHOLE // lines) for wait in waits])
    on_track = [
        Bar(
            left=window.part(wait.started),
            right=window.part(wait.ended),
            bands=bands,
            kind="gave-up",
            details=f"{wait.label}, by {user_name(wait.uid)}: gave up at {clock(wait.ended)} after "
            f"{duration(wait.ended - wait.started)} of waiting for {counted(wait.count, 'device')}",
            caption=caption_for(wait.label),
        )
        for wait, bands in zip(waits, places, strict=True)
    ]
    return Track("Gave up waiting", on_track, lines * (LINE_HEIGHT + 1))
