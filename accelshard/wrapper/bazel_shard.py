"""A shard that Bazel started. It costs little unless pytest ran in it, or its XML is wanting."""

from __future__ import annotations

import os

from accelshard.wrapper.environment import SHARD_VARIABLE
from accelshard.wrapper.settings import Settings

TEST_LOG = "/proc/self/fd/1"


def log_length() -> int | None:
    """None if the test's output does not go straight to a file."""
    return os.path.getsize(TEST_LOG) if os.path.isfile(TEST_LOG) else None


class BazelShard:
    def __init__(self, settings: Settings) -> None:
        self._position = int(settings.shard_index), int(settings.total_shards)
        self._xml = settings.xml_file
        self._earlier_xml = _version_of(self._xml)
        self._log_start = log_length()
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
        if status and not (has_xml and os.path.getsize(self._xml)):
            self._keep_transcript()
        if not os.listdir(self._folder) and (not has_xml or _parses(self._xml)):
            os.rmdir(self._folder)
            return False

        import shutil
        from pathlib import Path

        from accelshard.merging.merge import merge
        from accelshard.merging.shard import Shard

        shard = Shard(*self._position, Path(self._folder), status)
        shard.file("status").touch()  # Bazel checks the real one
        if has_xml:
            shutil.copyfile(self._xml, shard.file("xml"))
        shard.read_journals()
        merge([shard], Path(self._xml) if self._xml else None)
        shutil.rmtree(self._folder, ignore_errors=True)
        return shard.lost_cases

    def _keep_transcript(self) -> None:
        """Where the log names no case, Bazel's own report says as much as ours could."""
        if self._log_start is None or os.listdir(self._folder):
            return
        import shutil
        from contextlib import suppress
        from pathlib import Path

        from accelshard.merging import transcript

        kept = Path(self._folder, "log")
        with suppress(OSError), open(TEST_LOG, "rb") as log, kept.open("wb") as copy:
            log.seek(self._log_start)
            shutil.copyfileobj(log, copy)
        if kept.exists() and not any(transcript.read(kept)):
            kept.unlink()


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
