"""The journal entries of a Bazel run's wrappers, which the driver copies into its own journal.

They lie in the state directory, since every sandbox can write there. No result depends on them.
"""

from __future__ import annotations

from accelshard.base.errors import Error
from accelshard.base.record import Record
from accelshard.base.statedir import StateDir
from accelshard.results.journal import Journal, Start, line_of
from accelshard.results.outcome import Outcome

_MAX_BYTES = 256 << 20


class Arrival(Record):
    """A wrapper is about to queue."""

    KIND = "arrival"

    rank: int = 0
    time: float = 0.0  # on the host's clock


class SharedJournal:
    def __init__(self, state_dir: str, run: str) -> None:
        self._state_dir = state_dir
        self._state: StateDir | None = None
        # Apart, since wrappers that wait for others read the arrivals often.
        self._arrivals, self._outcomes = f"arrivals.{run}", f"outcomes.{run}"

    def state(self) -> StateDir:
        self._state = self._state or StateDir(self._state_dir)
        self._state.reattach()
        return self._state

    def add(self, entry: Arrival | Start | Outcome) -> None:
        name = self._arrivals if isinstance(entry, Arrival) else self._outcomes
        try:
            if isinstance(entry, Outcome) and not self.state().stat(name):
                return  # the driver has gone, and nobody would remove a new file
            with open(self.state().open_own(name, 0o600), "ab", buffering=0) as file:
                file.write(f"\n{line_of(entry)}".encode())  # first, to end a line cut short
        except (OSError, Error):
            pass  # a test's result matters more than its record

    def _read(self, name: str) -> Journal:
        try:
            return Journal(self.state().read(name, private=True, limit=_MAX_BYTES))
        except Error:
            return Journal("")

    def arrivals(self) -> list[Arrival]:
        return self._read(self._arrivals).entries(Arrival)

    def read(self) -> tuple[list[Start], list[Outcome]]:
        journal = self._read(self._outcomes)
        return journal.starts, journal.attempts

    @property
    def paths(self) -> list[str]:
        return [f"{self._state_dir}/{name}" for name in (self._arrivals, self._outcomes)]

    def clear(self) -> None:
        for name in (self._arrivals, self._outcomes):
            self.state().remove(name)
