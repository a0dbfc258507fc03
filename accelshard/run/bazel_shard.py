"""A shard that Bazel started. Unless pytest ran in it or its XML is damaged, this costs little."""

from __future__ import annotations

import os

from accelshard.run.environment import SHARD_VARIABLE
from accelshard.run.settings import Settings


class BazelShard:
    def __init__(self, settings: Settings) -> None:
        self._position = int(settings.shard_index), int(settings.total_shards)
        self._xml = settings.xml_file
        self._earlier_xml = _version_of(self._xml)
        # Beside a file that every kind of sandbox lets the test write.
        self._folder = os.path.abspath(f"{settings.shard_status_file}.{os.urandom(4).hex()}")
        try:
            os.mkdir(self._folder)
            self.variables = {SHARD_VARIABLE: self._folder}
        except OSError:
            self.variables = {}

    def finish(self, status: int) -> bool:
        """Mend the report. Gives whether a pytest lost cases."""
        if not self.variables:
            return False
        has_xml = _version_of(self._xml) not in (None, self._earlier_xml)
        if not os.listdir(self._folder) and (not has_xml or _parses(self._xml)):
            os.rmdir(self._folder)
            return False

        import shutil
        from pathlib import Path

        from accelshard.run import merging
        from accelshard.run.shards import Shard

        shard = Shard(*self._position, Path(self._folder), status)
        shard.file("status").touch()  # Bazel checks the real one
        if has_xml:
            shutil.copyfile(self._xml, shard.file("xml"))
        shard.read_journals()
        merging.merge([shard], Path(self._xml) if self._xml else None)
        shutil.rmtree(self._folder, ignore_errors=True)
        return shard.lost_cases


def _version_of(path: str) -> int | None:
    return os.stat(path).st_mtime_ns if os.path.isfile(path) else None


def _parses(path: str) -> bool:
    import pyexpat

    try:
        with open(path, "rb") as file:
            pyexpat.ParserCreate().ParseFile(file)
    except (pyexpat.ExpatError, ValueError, LookupError):
        return not os.path.getsize(path)  # absltest's, after a crash
    return True
