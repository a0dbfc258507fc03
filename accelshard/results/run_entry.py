"""A front end's entry in the host's history, and the lines with which it closes."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from contextlib import suppress

from accelshard.base.errors import FAILED, Error, say
from accelshard.base.statedir import StateDir, host_time
from accelshard.pool import PoolSettings
from accelshard.results import history
from accelshard.results.job import Job
from accelshard.results.journal import add_to_results
from accelshard.results.omissions import abridged, omissions_of
from accelshard.results.review import Review

_CHANGES_SAID = 2


class RunEntry:
    def __init__(self, label: str, pool: PoolSettings) -> None:
        now, self.began, self._state_dir = time.time(), host_time(), pool.state_dir
        self._run = history.PastRun(
            label=label, started=now, ended=now, run=pool.run, place=pool.place
        )

    def around(self, run: Callable[[], int]) -> int:
        """Call `run`, recording its start too, or `--run last` would miss a run that is killed."""
        self._record(self._run)
        status = FAILED
        try:
            status = run()
            return status
        except Error as error:
            status = error.status
            raise
        finally:
            ended = self._run.started + host_time() - self.began
            self._record(self._run.replace(ended=ended, status=status))

    def note_omissions(self, job: Job) -> None:
        found = omissions_of([job])
        self._run = self._run.replace(
            left_out=abridged(found.left_out), needed_more=abridged(found.needed_more)
        )

    def close_with(self, review: Review, results_file: str) -> None:
        """Store a review, and print it if there is something to act on."""
        add_to_results(results_file, review)
        self._run = self._run.replace(review=review.encode())
        if lines := [*review.losses(), *review.changes[:_CHANGES_SAID]]:
            for line in (f"the tests {review.headline()}", *lines):
                say(line)
            if len(review.changes) < _CHANGES_SAID:
                say(f"`accelshard report --run {self._run.run}` has the details")

    def _record(self, run: history.PastRun) -> None:
        with suppress(Error):  # a test that needs the directory will say what is wrong with it
            state = StateDir(self._state_dir)
            history.append(state, run)
            os.close(state.fd)
