"""The report as one HTML page, with no scripts and nothing to fetch."""

from __future__ import annotations

from accelshard.report import timeline
from accelshard.report.bars import as_html
from accelshard.report.tables import Table, headline, tables, what_to_change
from accelshard.report.usage import Summary

_STYLE = """
:root { color-scheme: light dark; --line: #8884; }
body { font: 14px/1.5 system-ui, sans-serif; max-width: 1160px; margin: 2rem auto; padding: 0 1rem;
  overflow-wrap: anywhere; }
h2 { font-size: 1.1rem; margin: 2rem 0 .5rem; }
table { border-collapse: collapse; }
th, td { padding: .2rem .8rem; border-bottom: 1px solid var(--line); text-align: right;
  overflow-wrap: normal; }
td:not(:last-child) { min-width: 4.5em; }
th:first-child, td:first-child { text-align: left; padding-left: 0; overflow-wrap: anywhere; }
"""


def render(summary: Summary) -> str:
    body = ["<h1>accelshard report</h1>"]
    if opening := what_to_change(summary):
        changes = "".join(f"<li>{as_html(change)}</li>" for change in opening.changes)
        body.append(f"<h2>What to change</h2><p>{as_html(opening.verdict)}</p><ul>{changes}</ul>")
    body.append(f"<h2>Timeline</h2><p>{as_html(headline(summary))}</p>")
    if summary.leases or summary.past.waits:
        body.append(timeline.render(summary))
    body += map(_table, tables(summary))
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><title>accelshard report</title>'
        '<meta name="viewport" content="width=device-width">'
        f"<style>{_STYLE}{timeline.STYLE}</style>\n" + "\n".join(body) + "</html>"
    )


def _table(table: Table) -> str:
    title, headings, rows = table
    head = "".join(f"<th>{heading}</th>" for heading in headings)
    lines = ("".join(f"<td>{as_html(cell)}</td>" for cell in row) for row in rows)
    body = "".join(f"<tr>{line}</tr>" for line in (head, *lines))
    return f"<h2>{title}</h2><table>{body}</table>"
