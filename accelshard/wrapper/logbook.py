"""What a run's wrappers tell one another and their front end: who has come, and how each ended.

It lies in the state directory, which every sandbox can write. No result depends on it.
"""

from __future__ import annotations

from accelshard.base.errors import Error
from accelshard.base.record import Record
from accelshard.base.statedir import StateDir
from accelshard.results.outcome import Outcome

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import TypeVar

    Kind = TypeVar("Kind", bound=Record)

_MAX_BYTES = 256 << 20


class Arrival(Record):
    rank: int = 0
    time: float = 0.0  # on the host's clock


class Logbook:
    def __init__(self, state_dir: str, run: str) -> None:
        self._state_dir = state_dir
        self._state: StateDir | None = None
        self._names: dict[type[Record], str] = {
            Arrival: f"arrivals.{run}",
            Outcome: f"outcomes.{run}",
        }

    def _open(self) -> StateDir:
        self._state = self._state or StateDir(self._state_dir)
        self._state.reattach()
        return self._state

    def add(self, record: Arrival | Outcome) -> None:
        try:
            descriptor = self._open().open_own(self._names[type(record)], 0o600)
            with open(descriptor, "ab", buffering=0) as file:
                file.write(f"\n{record.encode()}".encode())  # first, to end a line cut short
        except (OSError, Error):
            pass  # a test's result matters more than its record

    def read(self, kind: type[Kind]) -> list[Kind]:
        records = []
        try:
            lines = self._open().read(self._names[kind], private=True, limit=_MAX_BYTES)
        except Error:
            return []
        for line in filter(None, lines.split("\n")):
            try:
                records.append(kind.decode(line))
            except ValueError:
                continue
        return records

    def clear(self) -> None:
        try:
            for name in self._names.values():
                self._open().remove(name)
        except Error:
            pass  # a test that needs the directory will say what is wrong with it
