"""The report as one HTML page, with no scripts and nothing to fetch."""

from __future__ import annotations

from html import escape

from accelshard.cli.display import duration
from accelshard.cli.report.tables import Table, headline, tables
from accelshard.errors import outcome, printable
from accelshard.memory.advice import size
from accelshard.needs.need import WHOLE
from accelshard.pool.history import Run
from accelshard.pool.usage import Summary, Use

MAX_DRAWN_RUNS = 5000
_TICKS = 5
_STYLE = """
:root { color-scheme: light dark; --line: #8884; }
body { font: 14px/1.5 system-ui, sans-serif; max-width: 75rem; margin: 2rem auto; padding: 0 1rem; }
h2 { font-size: 1.1rem; margin: 2rem 0 .5rem; }
table { border-collapse: collapse; }
th, td { padding: .2rem .8rem; border-bottom: 1px solid var(--line); text-align: right; }
td { white-space: nowrap; }
th:first-child, td:first-child { text-align: left; padding-left: 0; white-space: normal;
  overflow-wrap: anywhere; }
.timeline { display: grid; grid-template-columns: minmax(6rem, 12rem) 1fr; gap: .5rem 1rem; }
.track { position: relative; background: #8881; }
.axis { display: flex; justify-content: space-between; border-top: 1px solid var(--line); }
.run { position: absolute; min-width: 2px; overflow: hidden; white-space: nowrap; font-size: 11px;
  text-indent: 3px; box-shadow: inset 0 0 0 .5px Canvas; }
.run:hover { filter: brightness(1.25); }
.key { padding: 0 .5rem; margin-right: .5rem; }
.passed, .several, .failed { color: #fff; }
.passed { background: #3b74b8; }
.several { background: #6b4fa8; }
.failed { background: repeating-linear-gradient(45deg, #c4362b 0 5px, #a02a21 5px 10px); }
"""


def render(summary: Summary) -> str:
    body = [f"<h1>accelshard report</h1><p>{_text(headline(summary))}</p>"]
    if summary.runs:
        body.append(_timeline(summary))
    body += map(_table, tables(summary))
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><title>accelshard report</title>'
        f'<meta name="viewport" content="width=device-width"><style>{_STYLE}</style>\n'
        + "\n".join(body)
        + "</html>"
    )


def _text(value: object) -> str:
    return escape(printable(str(value)))


def _table(table: Table) -> str:
    title, headings, rows = table
    head = "".join(f"<th>{heading}</th>" for heading in headings)
    lines = ("".join(f"<td>{_text(cell)}</td>" for cell in row) for row in rows)
    body = "".join(f"<tr>{line}</tr>" for line in (head, *lines))
    return f"<h2>{title}</h2><table>{body}</table>"


def _timeline(summary: Summary) -> str:
    runs = summary.runs[-MAX_DRAWN_RUNS:]
    start = max(summary.start, runs[0].started)
    span = max(summary.end - start, 1e-3)
    tracks = "\n".join(_track(use, runs, start, span) for use in summary.uses)
    ticks = "".join(f"<span>{duration(span * n / (_TICKS - 1))}</span>" for n in range(_TICKS))
    cut = (
        f" Only the last {MAX_DRAWN_RUNS} runs are drawn." if len(runs) < len(summary.runs) else ""
    )
    return (
        '<h2>Timeline</h2><p><span class="key passed">passed</span>'
        '<span class="key several">passed, on several devices</span>'
        f'<span class="key failed">failed</span> Point at a bar for details.{cut}</p>'
        f'<div class="timeline">{tracks}<div></div><div class="axis">{ticks}</div></div>'
    )


def _track(use: Use, runs: list[Run], start: float, span: float) -> str:
    """A device's runs, each in the first lane that is free. A whole device fills the track."""
    lane_ends: list[float] = []
    placed: list[tuple[Run, int | None]] = []
    for run in runs:
        if run.shares.get(use.id) == WHOLE:
            placed.append((run, None))
        elif use.id in run.shares:
            lane = next(
                (n for n, end in enumerate(lane_ends) if end <= run.started), len(lane_ends)
            )
            lane_ends[lane : lane + 1] = [run.ended]
            placed.append((run, lane))
    lanes = max(len(lane_ends), 1)
    height = min(max(18 * lanes, 44), 200)
    bars = []
    for run, row in placed:
        began = max(run.started, start)
        top, tall = (0.0, float(height)) if row is None else (row * height / lanes, height / lanes)
        kind = "failed" if run.status else "several" if len(run.shares) > 1 else "passed"
        ran = duration(run.ended - run.started)
        detail = f"{run.label}: {outcome(run.status)}, ran {ran}, waited {duration(run.waited)}"
        if run.peak:
            detail += f", peak {size(run.peak)}"
        caption = _text(run.label.rpartition(":")[2]) if tall >= 14 else ""
        bars.append(
            f'<div class="run {kind}" title="{_text(detail)}" style="top:{top:.1f}px;'
            f"height:{tall:.1f}px;left:{(began - start) / span:.3%};"
            f'width:{max(0, run.ended - began) / span:.3%}">{caption}</div>'
        )
    track = f'<div class="track" style="height:{height}px">{"".join(bars)}</div>'
    return f"<div>{_text(use.name)}</div>{track}"
