"""What `accelshard pytest` and the plugin in the pytest that it starts tell each other."""

from __future__ import annotations

from accelshard.base.record import Record
from accelshard.wrapper.settings import Settings, read_settings

SUITE_VARIABLE = "ACCELSHARD_SUITE"


class SuiteSettings(Record):
    options: dict[str, str] = {}  # as typed
    folder: str = ""  # the run folder
    estimates: str = ""
    run: str = ""  # its name in history

    def settings(self, environ: dict[str, str]) -> Settings:
        settings = read_settings(self.options, environ).with_case_needs()
        # Inside a shard, the shard's wrapper reads the journal too.
        journals = settings.journals or self.folder
        return settings.replace(pool=settings.pool.replace(run=self.run), journals=journals)


class Capacity(Record):
    """The journal entry from which, with the outcomes, the run is reviewed."""

    KIND = "capacity"

    devices: int = 0  # that its cases could have got
    jobs: int = 0
    overflowed: bool = False  # a case ran out of memory on a shared device
