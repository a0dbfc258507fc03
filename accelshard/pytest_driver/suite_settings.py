"""What passes between `accelshard pytest` and the plugin in the pytest that it starts."""

from __future__ import annotations

import json
from pathlib import Path
from typing import NamedTuple

from accelshard.base.record import Record
from accelshard.wrapper.settings import Settings, read_settings

SUITE_VARIABLE = "ACCELSHARD_SUITE"


class Lesson(NamedTuple):
    """A case's Outcome, in a form that is quick to make and to store by the thousand."""

    test: str
    arch: str
    allocation: str
    seconds: float
    result: str
    is_retry: bool = False
    peak: int = 0
    cached: int = 0
    is_measured: bool = False


class Tally(NamedTuple):
    """The plugin's word that it accounted for every case. Without it, no run passes."""

    selected: int
    left_out: int  # for lack of hardware
    outcomes: list[Lesson]
    overflowed: bool = False  # a case ran out of memory on a shared device
    devices: int = 0  # that its cases could have got
    jobs: int = 0


class SuiteSettings(Record):
    options: dict[str, str] = {}  # as typed
    folder: str = ""  # for this run alone
    estimates: str = ""
    run: str = ""  # its name in history

    def settings(self, environ: dict[str, str]) -> Settings:
        settings = read_settings(self.options, environ).with_case_needs()
        return settings.replace(pool=settings.pool.replace(run=self.run))

    def write_tally(self, tally: Tally) -> None:
        Path(self.folder, "tally").write_text(json.dumps(tally))

    def read_tally(self) -> Tally | None:
        try:
            return Tally(*json.loads(Path(self.folder, "tally").read_text()))
        except (OSError, ValueError):
            return None
