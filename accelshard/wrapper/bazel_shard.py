"""A shard that Bazel started. It costs little unless pytest ran in it, or its XML is wanting."""

from __future__ import annotations

import os

from accelshard.wrapper.job_folder import JobFolder
from accelshard.wrapper.settings import Settings

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pathlib import Path

    from accelshard.results.job import Job

TEST_LOG = "/proc/self/fd/1"


def log_length() -> int | None:
    """Give the size of the test's log, or None if its output does not go straight to a file."""
    return os.path.getsize(TEST_LOG) if os.path.isfile(TEST_LOG) else None


class BazelShard(JobFolder):
    """The folder of a shard that Bazel started, whose XML report is also mended."""

    def __init__(self, settings: Settings, environ: dict[str, str], expects_pytest: bool) -> None:
        super().__init__(settings, environ, expects_pytest)
        self.settings = self.settings.replace(is_merged=True)
        self._xml = settings.xml_file
        self._earlier_xml = _version_of(self._xml)
        self._log_start = log_length()

    @property
    def _has_xml(self) -> bool:
        return _version_of(self._xml) not in (None, self._earlier_xml)

    def _has_more_to_judge(self, status: int) -> bool:
        lacks_report = status and not (self._has_xml and os.path.getsize(self._xml))
        is_damaged = self._has_xml and not _parses(self._xml)
        return super()._has_more_to_judge(status) or bool(lacks_report or is_damaged)

    def _end(self, status: int, has_left_flag: bool) -> Job:
        import shutil
        from pathlib import Path

        from accelshard.merging.merge import merge
        from accelshard.merging.shard import Shard

        job, settings = super()._end(status, has_left_flag), self.settings
        position = int(settings.shard_index), int(settings.total_shards)
        shard = Shard(*position, Path(settings.journals), job=job)
        if self._has_xml and os.path.getsize(self._xml):
            shutil.copyfile(self._xml, shard.file("xml"))
            must_merge = shard.pytests or not _parses(self._xml)
        else:
            must_merge = shard.pytests or (status != 0 and self._keep_transcript(shard.file("log")))
        if must_merge:
            merge([shard], Path(self._xml) if self._xml else None)
        return job

    def _keep_transcript(self, copy_path: Path) -> bool:
        """Give whether the log names any case. If not, Bazel's own report says as much as ours."""
        if self._log_start is None:
            return False
        import shutil

        from accelshard.merging import transcript

        try:
            with open(TEST_LOG, "rb") as log, open(copy_path, "wb") as copy:
                log.seek(self._log_start)
                shutil.copyfileobj(log, copy)
        except OSError:
            return False
        return any(transcript.read(copy_path))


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
