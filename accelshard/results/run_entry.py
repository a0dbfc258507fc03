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
from accelshard.results.journal import add_to_results
from accelshard.results.review import Review

_CHANGES_SAID = 2


class RunEntry:
    def __init__(self, label: str, pool: PoolSettings) -> None:
        now, self._began, self._state_dir = time.time(), host_time(), pool.state_dir
        self._run = history.PastRun(
            label=label, started=now, ended=now, run=pool.run, place=pool.place
        )

    @property
    def seconds(self) -> float:
        return host_time() - self._began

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
            self._record(self._run.replace(ended=self._run.started + self.seconds, status=status))

    def close_with(self, review: Review, results_file: str) -> None:
        add_to_results(results_file, review)
        self._run = self._run.replace(review=review.encode())
        say(f"the tests {review.headline()}")
        for change in review.changes[:_CHANGES_SAID]:
            say(change)
        if len(review.changes) < _CHANGES_SAID:
            nothing = "" if review.changes else "nothing to shard, resize or declare; "
            say(f"{nothing}`accelshard report --run {self._run.run}` has the details")

    def _record(self, run: history.PastRun) -> None:
        with suppress(Error):  # a test that needs the directory will say what is wrong with it
            state = StateDir(self._state_dir)
            history.append(state, run)
            os.close(state.fd)
