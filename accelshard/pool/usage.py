"""Where device time went: the figures of a report."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import asdict, dataclass

from accelshard.needs.need import WHOLE
from accelshard.pool.history import Run

_TOP = 10


@dataclass
class Use:
    """One device over the window."""

    id: str
    name: str
    runs: int = 0
    failures: int = 0
    busy_seconds: float = 0  # with any lease
    leased_seconds: float = 0  # each weighted by its share


def _natural(text: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(9), text)


class Summary:
    def __init__(self, runs: list[Run], since: float) -> None:
        """`runs` are in the order in which they started."""
        self.runs = runs
        self.start = max(since, runs[0].started) if runs else 0
        self.end = max((run.ended for run in runs), default=0)
        self.span = max(self.end - self.start, 1e-3)
        self.waited = sum(run.waited for run in runs)
        self.failures = sum(bool(run.status) for run in runs)
        uses: dict[str, Use] = {}
        busy_until: dict[str, float] = {}
        for run in runs:
            started = max(run.started, self.start)
            for (device, share), title in zip(run.shares.items(), run.titles, strict=True):
                use = uses.setdefault(device, Use(device, title + " (simulated)" * run.simulated))
                use.runs += 1
                use.failures += bool(run.status)
                use.leased_seconds += (run.ended - started) * share / WHOLE
                use.busy_seconds += max(0, run.ended - max(started, busy_until.get(device, 0)))
                busy_until[device] = max(run.ended, busy_until.get(device, 0))
        self.uses = sorted(uses.values(), key=lambda use: _natural(use.name))
        self.slowest = self._top(lambda run: run.ended - run.started)
        self.longest_waiting = self._top(lambda run: run.waited if run.waited >= 0.1 else 0)
        self.largest = self._top(lambda run: run.peak or 0)
        self.leaking = self._top(lambda run: run.leaks)

    def _top(self, measure: Callable[[Run], float]) -> list[Run]:
        return sorted(filter(measure, self.runs), key=measure, reverse=True)[:_TOP]

    def document(self) -> dict[str, object]:
        def described(runs: list[Run]) -> list[dict[str, object]]:
            return [
                {
                    "label": run.label,
                    "started": run.started,
                    "seconds": run.ended - run.started,
                    "waited_seconds": run.waited,
                    "status": run.status,
                    "leaks": run.leaks,
                    "peak_memory_bytes": run.peak or None,
                    "devices": list(run.shares),
                    "simulated": run.simulated,
                }
                for run in runs
            ]

        return {
            "version": 1,
            "start": self.start,
            "end": self.end,
            "failures": self.failures,
            "waited_seconds": self.waited,
            "devices": [asdict(use) for use in self.uses],
            "slowest": described(self.slowest),
            "longest_waiting": described(self.longest_waiting),
            "largest": described(self.largest),
            "leaking": described(self.leaking),
            "runs": described(self.runs),
        }
