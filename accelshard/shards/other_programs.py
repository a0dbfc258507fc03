"""Journals the cases of a shard that is no pytest: as it prints them, and at last from its XML."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from accelshard.base.errors import Error
from accelshard.merging import junit, transcript
from accelshard.merging.shard import Shard
from accelshard.results import sources
from accelshard.results.journal import Problem, Selection, add_to_results
from accelshard.results.origin import Origin, digest
from accelshard.results.outcome import ERROR, Outcome
from accelshard.results.sessions import STOPS

_FILTERS = ("GTEST_FILTER", "TESTBRIDGE_TEST_ONLY", "JAX_TEST_TARGETS", "JAX_EXCLUDE_TEST_TARGETS")


class OtherProgram:
    def __init__(self, results_file: str, command: list[str], environ: dict[str, str]) -> None:
        """Journal one shard. `command` is as it was typed, with any {shard} still in it."""
        self._file, self._command, self._environ = results_file, command, environ
        self._printed, self._has_origin = transcript.Transcript(), False

    def _origin(self) -> Origin:
        command, environ = self._command, self._environ
        words = [word.replace(f"{os.getcwd()}/", "").removeprefix("./") for word in command]
        filters = [f"{name}={environ[name]}" for name in _FILTERS if environ.get(name)]
        is_built = "/" in command[0] and not os.path.basename(command[0]).startswith("python")
        # A built program counts as a source, since it may be built from any file.
        program = [Path(command[0]).absolute()] if is_built else []
        return sources.origin_of(Path.cwd(), sources.CODE_AND_SCRIPTS, program).replace(
            selection=digest([ascii(words), *filters]),
            arguments=" ".join([*filters, words[0], "..."]),
        )

    def follow(self, output: bytes) -> None:
        """Journal the cases that this output shows as ended. The XML will say more of a failure."""
        if ended := self._printed.feed(output):
            with suppress(Error):  # `finish` will meet the same trouble
                origin = [] if self._has_origin else [self._origin()]
                cases = (each.replace(is_final=not each.has_failed) for each in ended)
                add_to_results(self._file, *origin, *cases)
                self._has_origin = True

    def finish(self, shard: Shard, status: int | None) -> None:
        add_to_results(self._file, self._origin())
        xml, log = shard.file("xml"), shard.file("log")
        if xml.exists() and xml.stat().st_size:
            suites, damage = junit.read(xml)
            outcomes = list(junit.outcomes_in(suites))
            selection = Selection(tests=tuple(each.test for each in outcomes if each.is_case))
            problems = [Problem(text=f"its XML does not parse ({damage})")] if damage else []
            add_to_results(self._file, selection, *outcomes, *problems)
        elif log.exists() and status not in STOPS:
            for name in transcript.read(log)[1]:
                crash = Outcome(test=name, result=ERROR, message="the program ended in it")
                add_to_results(self._file, crash)
