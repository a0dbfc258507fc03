"""The trace: what each lease held on each device, sample by sample. Only the sampler writes it.

A moment is the file's length at that moment, so no clock that a test may freeze has a part in it.
"""

from __future__ import annotations

import os
from bisect import bisect_right

from accelshard.base.record import Record
from accelshard.base.statedir import host_time, keep_trying
from accelshard.devices import Device

TRACE, ASKS = "trace", "asks"  # in the sampler's folder
MAX_BYTES = 1 << 30
OUTSIDE = "outside"  # in place of a lease's name, for the processes that have none
MAIN = "main"  # likewise, for pytest's main process, which sees devices but has no lease
TOTAL = "total"  # likewise, for all that is in use on a device
# The kinds of line. Their fields follow, after tabs.
CAME = "came"  # a Holder
WENT = "went"  # a lease
HOLDS = "holds"  # a lease, a device and bytes
UNKNOWN = "unknown"  # a lease, some of whose memory the driver did not tell
LOOKED = "looked"  # ends a sample: the time by which a live sampler will have taken the next
LATE = "late"  # by how many seconds this sample came after that time
DOUBT = "doubt"  # a device, and why its peaks may be unknown
_NEVER = 1 << 62
_PATIENCE_FOR_A_SAMPLE = 0.5


class Holder(Record):
    """A lease, as the trace describes it."""

    lease: str = ""
    label: str = ""
    user: str = ""
    shares: dict[str, int] = {}
    around: str = ""  # the outermost lease around a nested one


class Neighbour(Record):
    """Another holder of a device that a test ran on."""

    holder: Holder = Holder()
    device: str = ""
    held: int = 0  # at most; 0: unknown


class Usage(Record):
    """How full the fullest of a test's devices was when it failed. All 0: unknown."""

    part: float = 0.0  # of the device
    of_others: float = 0.0  # the part that the test itself did not hold
    room: int = 0  # the bytes that those left for the test


class Series:
    """What one lease held on one device."""

    def __init__(self) -> None:
        self._moments = [-1]
        self._amounts = [0]

    def add(self, moment: int, amount: int) -> None:
        self._moments.append(moment)
        self._amounts.append(amount)

    def at(self, moment: int) -> int:
        return self._amounts[bisect_right(self._moments, moment) - 1]

    def between(self, start: int, end: int) -> list[int]:
        """List the amounts held from `start` to `end`, beginning with that at `start`."""
        first, last = (bisect_right(self._moments, moment) for moment in (start, end))
        return self._amounts[first - 1 : last]


def now_in(folder: str) -> int:
    """Give the trace's current moment. Here and below, a `folder` of "" means no sampler."""
    try:
        return os.stat(folder and f"{folder}/{TRACE}").st_size
    except OSError:
        return 0


class Trace:
    """Reads the trace from a given moment on, as it grows."""

    def __init__(self, folder: str, start: int = 0) -> None:
        self.end = start  # of what has been read
        self.holders: dict[str, Holder] = {name: Holder(lease=name) for name in (OUTSIDE, MAIN)}
        self.doubts: dict[str, str] = {}
        self._path = folder and f"{folder}/{TRACE}"
        self._series: dict[str, dict[str, Series]] = {}  # by lease, then by device
        self._came: dict[str, int] = {}
        self._went: dict[str, int] = {}
        self.unknown: set[str] = set()  # leases
        self._samples: list[int] = []
        self._next_sample_by = 0.0
        self._last_late = 0

    def catch_up(self) -> None:
        try:
            with open(self._path, "rb") as file:
                file.seek(self.end)
                lines = file.read().split(b"\n")[:-1]
        except OSError:
            return
        for line in lines:
            self.end += len(line) + 1
            try:
                self._note(line.decode().split("\t"))
            except ValueError:
                continue  # reading began in the middle of it

    def _note(self, fields: list[str]) -> None:
        kind, subject, *rest = fields
        if kind == LOOKED:
            self._samples.append(self.end)
            self._next_sample_by = float(subject)
        elif kind == HOLDS:
            device, amount = rest
            series = self._series.setdefault(subject, {})
            series.setdefault(device, Series()).add(self.end, int(amount))
        elif kind == CAME:
            holder = Holder.decode(subject)
            self.holders[holder.lease] = holder
            self._came.setdefault(holder.lease, self.end)
            self._went.pop(holder.lease, None)
        elif kind == WENT:
            self._went[subject] = self.end
        elif kind == UNKNOWN:
            self.unknown.add(subject)
        elif kind == LATE:
            self._last_late = self.end
        elif kind == DOUBT:
            [self.doubts[subject]] = rest

    def has_watched_since(self, moment: int) -> bool:
        """Say whether the sampler has kept its deadlines since then, and so missed no peak."""
        return self._last_late <= moment and host_time() < self._next_sample_by

    def has_measured(self, lease: str, since: int) -> bool:
        return lease not in self.unknown and self.has_watched_since(since)

    def came(self, lease: str) -> int:
        return self._came.get(lease, 0)

    def sample_after(self, moment: int) -> int:
        """Give the moment at which the next sample ends, or _NEVER if there is none yet."""
        later = bisect_right(self._samples, moment)
        return self._samples[later] if later < len(self._samples) else _NEVER

    def await_sample_after(self, moment: int) -> None:
        def has_sampled() -> bool:
            self.catch_up()
            return self.sample_after(moment) < _NEVER or not self.has_watched_since(self.end)

        keep_trying(has_sampled, _PATIENCE_FOR_A_SAMPLE)

    def series_of(self, lease: str) -> list[Series]:
        return list(self._series.get(lease, {}).values())

    def peak(self, lease: str) -> int:
        """Give the most that a lease held on any one device, or 0 if nothing was seen."""
        return max(
            (max(series.between(0, self.end)) for series in self.series_of(lease)), default=0
        )

    def usage(self, devices: list[Device], start: int, end: int, samples: int, own: int) -> Usage:
        """Take the most that was in use in the last few `samples`. `own` is the test's peak."""
        first = bisect_right(self._samples, end) - samples
        start = min(end, max(start, self._samples[first] if first >= 0 else 0))
        found = [Usage()]
        for device in devices:
            series, size = self._series.get(TOTAL, {}).get(device.id), device.memory_bytes
            if series and (used := min(size, max(series.between(start, end)))):
                others = max(0, used - own)
                found.append(Usage(part=used / size, of_others=others / size, room=size - others))
        return max(found, key=lambda usage: usage.part)

    def neighbours(self, lease: str, devices: list[str], start: int, end: int) -> list[Neighbour]:
        """List the other holders of these devices, the largest first.

        A test can fail between two samples, so the first one after `end` counts too.
        """
        end = self.sample_after(end)
        around = self.holders.get(lease, Holder()).around
        found = []
        for name, holder in self.holders.items():
            overlaps = self.came(name) <= end and self._went.get(name, _NEVER) > start
            # A nested lease's memory is in the figures of those around it too.
            is_beside = name not in (lease, around) and holder.around in ("", around)
            if not (overlaps and is_beside):
                continue
            for device in devices:
                series = self._series.get(name, {}).get(device)
                held = max(series.between(start, end)) if series else 0
                if held or device in holder.shares:
                    found.append(Neighbour(holder=holder, device=device, held=held))
        return sorted(found, key=lambda neighbour: -neighbour.held)
