"""Making the batches of `accelshard bazel coverage` measure and report as one invocation would."""

from __future__ import annotations

import os
import re
from pathlib import Path

from accelshard import files
from accelshard.bazel.events import Events

_DEFAULT_FILTER = re.compile(r'Using default value for --instrumentation_filter: "(.*)"')


def filter_flags(messages: bytes) -> list[str]:
    """By default Bazel instruments only the packages of the tests that one invocation runs."""
    found = _DEFAULT_FILTER.search(os.fsdecode(messages))
    return [f"--instrumentation_filter={found[1]}"] if found else []


class CombinedReport:
    """Each invocation writes over the last one's. LCOV files can be joined end to end."""

    def __init__(self, suite: Events) -> None:
        self._path = Path(suite.execution_root, "bazel-out/_coverage/_coverage_report.dat")
        self._parts: list[bytes] = []
        self._path.unlink(missing_ok=True)  # or a batch that fails to build would count a stale one

    def take_part(self) -> None:
        if self._path.exists():
            self._parts.append(self._path.read_bytes())
            self._path.unlink()

    def write(self) -> None:
        if self._parts:
            files.rewrite(self._path, lambda: b"".join(self._parts))
