"""The report as one HTML page, with no scripts and nothing to fetch."""

from __future__ import annotations

from accelshard.base.errors import duration, printable
from accelshard.report import bars, timeline
from accelshard.report.opening import lists, what_to_change
from accelshard.report.tables import headline, tables
from accelshard.report.usage import Summary


def render(summary: Summary) -> str:
    import jinja2  # the other formats start sooner without it

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("accelshard.report"),
        autoescape=True,
        finalize=lambda value: printable(str(value)),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(duration=duration, percent="{:.4%}".format)
    return templates.get_template("page.html").render(
        width=bars.WIDTH,
        line_height=bars.LINE_HEIGHT,
        zooms=bars.ZOOMS,
        opening=what_to_change(summary),
        lists=lists(summary),
        headline=headline(summary),
        timeline=timeline.lay_out(summary) if summary.leases or summary.past.waits else None,
        tables=tables(summary),
    )
