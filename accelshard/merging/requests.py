"""Journal entries by which a shard's pytest tells its wrapper what to merge, and where it lies."""

from __future__ import annotations

import os
import sys
from typing import Any

from accelshard.base.record import Record

# By each format that is merged by replaying reports, the flags that ask for it.
REPLAY_FLAGS = {"html": ["--html"], "json": ["--json-report", "--json-report-file"]}
REPORT_HOOKS = ("pytest_html_", "pytest_json_")  # how the names begin of those that shape a report


class OutputFile(Record):
    KIND = "output"

    format: str = ""
    part: str = ""  # what this shard writes
    destination: str = ""  # what the user asked for


class DurationsFile(Record):
    """A durations file to update. The shard's part lies beside it."""

    KIND = "durations"

    path: str = ""


class CacheFolder(Record):
    """pytest's cache folder, in which the wrapper updates the record of failures."""

    KIND = "cache"

    path: str = ""


class CollectsAgain(Record):
    """Files and classes that collect again, after being recorded as failing to collect."""

    KIND = "collects-again"

    collectors: tuple[str, ...] = ()


class FailureLimit(Record):
    """The value of --maxfail, which holds for the shards together."""

    KIND = "maxfail"

    count: int = 0


class Reports(Record):
    """The log of a pytest's reports, and how to replay it."""

    KIND = "reports"

    path: str = ""
    setup: str = ""  # JSON: the report plugins' names, options and hooks
    python: str = ""
    folder: str = ""
    variables: dict[str, str] = {}


class Coverage(Record):
    """What pytest-cov was asked to measure and report."""

    KIND = "coverage"

    part: str = ""
    destination: str = ""
    appends: bool = False
    only_if_passed: bool = False
    options: tuple[str, ...] = ()
    python: str = ""
    folder: str = ""
    variables: dict[str, str] = {}

    @property
    def is_shared(self) -> bool:
        """Whether the shards share the data file, rather than each having one from the user."""
        return self.part != self.destination


def own_python() -> dict[str, Any]:
    """Give the fields of a request by which the top process starts a pytest like this one."""
    variables = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    variables |= {name: value for name, value in os.environ.items() if name == "COVERAGE_RCFILE"}
    return {"python": sys.executable, "folder": os.getcwd(), "variables": variables}
