"""pytest-benchmark, which switches itself off under xdist.

Workers measure, in turn. The main process saves and compares all their figures at once, since with
a file for each worker the next run would be compared with only the last.
"""

from __future__ import annotations

import json
from types import SimpleNamespace
from typing import Any

import pytest

_MEASURING = "only enable save autosave json compare compare_fail histogram cprofile"
_REPORTING = ("save", "autosave", "json", "compare", "compare_fail", "histogram")


def measuring_option(option: Any) -> str:
    """Name an option that asks for figures, or give ""."""
    prefix = "benchmark_"
    given = {n.removeprefix(prefix) for n, v in vars(option).items() if v and n.startswith(prefix)}
    if ("skip" in given and "only" not in given) or ("disable" in given and "enable" not in given):
        return ""
    names = [name.replace("_", "-") for name in _MEASURING.split() if name in given]
    return f"--benchmark-{names[0]}" if names and "timer" in given else ""


def benchmarks_of(config: pytest.Config, is_worker: bool) -> Benchmarks | None:
    """Call it before pytest-benchmark is configured. A suite may have options of such names too."""
    return Benchmarks(config, is_worker) if hasattr(config.option, "benchmark_timer") else None


class Benchmarks:
    def __init__(self, config: pytest.Config, is_worker: bool) -> None:
        self._config: Any = config
        option = config.option
        self._is_only = option.benchmark_only  # which it refuses under xdist
        self._is_off = option.benchmark_disable and not option.benchmark_enable
        option.benchmark_only = False
        option.benchmark_skip = option.benchmark_skip and not self._is_only
        for name in _REPORTING if is_worker else ():
            setattr(option, f"benchmark_{name}", None if name != "histogram" else [])

    def pytest_sessionstart(self) -> None:
        session = self._config._benchmarksession
        session.only, session.disabled, session.xdist_warning = self._is_only, self._is_off, False

    def take(self) -> bytes:
        """In a worker: give the figures so far, with nothing of the suite's own types."""
        import pickle

        from pytest_benchmark.utils import safe_dumps

        session = self._config._benchmarksession
        taken, session.benchmarks[:] = list(session.benchmarks), []
        for each in taken:
            plain = json.loads(safe_dumps(each.as_dict(stats=False), skipkeys=True))
            vars(each).update({name: plain[name] for name in ("params", "extra_info", "options")})
            each.fixture = SimpleNamespace(has_error=each.has_error)
            if each.cprofile_stats:
                each.cprofile_stats.stream = None
        return pickle.dumps(taken) if taken else b""

    def add(self, figures: bytes) -> None:
        import pickle

        added, kept = pickle.loads(figures), self._config._benchmarksession.benchmarks
        names = {each.fullname for each in added}  # a case that is tried again measures again
        kept[:] = [each for each in kept if each.fullname not in names] + added
