"""Journals the cases of a shard that is no pytest, from its XML or else from its output."""

from __future__ import annotations

import os
from pathlib import Path

from accelshard.merging import junit, transcript
from accelshard.merging.shard import Shard
from accelshard.results import sources
from accelshard.results.journal import Problem, add_to_results
from accelshard.results.origin import digest
from accelshard.results.outcome import ERROR, Outcome
from accelshard.results.sessions import STOPS

_FILTERS = ("GTEST_FILTER", "TESTBRIDGE_TEST_ONLY", "JAX_TEST_TARGETS", "JAX_EXCLUDE_TEST_TARGETS")


def keep_cases(
    results_file: str, shard: Shard, command: list[str], environ: dict[str, str], status: int | None
) -> None:
    """`command` is as it was typed, with any {shard} still in it."""
    words = [word.replace(f"{os.getcwd()}/", "").removeprefix("./") for word in command]
    filters = [f"{name}={environ[name]}" for name in _FILTERS if environ.get(name)]
    is_built = "/" in command[0] and not os.path.basename(command[0]).startswith("python")
    origin = sources.origin_of(Path.cwd(), sources.CODE_AND_SCRIPTS, words[0] if is_built else "")
    selection, shown = digest([ascii(words), *filters]), " ".join([*filters, words[0], "..."])
    add_to_results(results_file, origin.replace(selection=selection, arguments=shown))
    xml, log = shard.file("xml"), shard.file("log")
    if xml.exists() and xml.stat().st_size:
        suites, damage = junit.read(xml)
        problems = [Problem(text=f"its XML does not parse ({damage})")] if damage else []
        add_to_results(results_file, *junit.outcomes_in(suites), *problems)
    elif log.exists():
        results, running = transcript.read(log)
        for name in () if status in STOPS else running:
            results[name] = Outcome(result=ERROR, message="the program ended in it")
        add_to_results(
            results_file, *(outcome.replace(test=name) for name, outcome in results.items())
        )
