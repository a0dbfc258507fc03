"""The folder in which a wrapped command's pytests keep their journals, and the verdict on them.

Most commands start no pytest. For those the folder is only a name, and costs nothing.
"""

from __future__ import annotations

import os

from accelshard.base.errors import say
from accelshard.devices import sysfs
from accelshard.wrapper.settings import Settings

TYPE_CHECKING = False
if TYPE_CHECKING:
    from contextlib import ExitStack

    from accelshard.results.job import Job
    from accelshard.results.journal import Header

_NO_PLUGIN = (
    "warning: no pytest loaded accelshard's plugin, so none excluded a case or gave its "
    "workers their own leases; with autoload off, add `-p accelshard`; under python -I or -E, "
    "or where PYTHONPATH is replaced, install this release of accelshard beside pytest"
)


def header_for(writer: str, settings: Settings) -> Header:
    from accelshard.results.journal import Header

    run, require_all = settings.pool.run, settings.require_all
    return Header(writer=writer, run=run, shard=settings.shard, require_all=require_all)


class JobFolder:
    def __init__(self, settings: Settings, environ: dict[str, str], expects_pytest: bool) -> None:
        """Name the folder, just before the test starts. One in `settings` is for its owner."""
        self._is_own, self._expects_pytest = not settings.journals, expects_pytest
        # Bazel 7 names this file but never looks for it. One that is there already is another's.
        flag = settings.premature_exit_file
        self._flag = "" if os.path.exists(flag) else flag
        self._cleanup: ExitStack | None = None
        self.settings = settings
        if self._is_own:
            self.settings = settings.replace(journals=self._name_folder(environ))

    def _name_folder(self, environ: dict[str, str]) -> str:
        name = f"accelshard-{os.urandom(8).hex()}"
        # Every sandbox lets the test write beside these, and no test empties their folder.
        if beside := self.settings.premature_exit_file or self.settings.shard_status_file:
            return os.path.abspath(f"{beside}.{name}")
        parent = environ.get("TMPDIR", "")
        return os.path.abspath(f"{parent if os.access(parent, os.W_OK) else '/tmp'}/{name}")

    def guard(self) -> int:
        """Once the folder exists, start a child that removes it if we are killed. Give its pid."""
        if self._cleanup or not (self._is_own and os.path.isdir(self.settings.journals)):
            return 0
        from contextlib import ExitStack
        from pathlib import Path

        from accelshard.base.run_folder import removing

        self._cleanup = ExitStack()
        return self._cleanup.enter_context(removing(Path(self.settings.journals)))

    def finish(self, status: int) -> int:
        """Give the test's status, which is a failure if its cases are not accounted for."""
        folder = self.settings.journals
        if self._expects_pytest:
            from accelshard.results.results_file import SUFFIX

            if not any(name.endswith(SUFFIX) for name in sysfs.names(folder)):
                say(_NO_PLUGIN)
        has_left_flag = os.path.exists(self._flag)
        if not (
            self._is_own and (has_left_flag or self._cleanup or self._has_more_to_judge(status))
        ):
            return status
        import shutil

        from accelshard.results.verdict import verdict

        try:
            return verdict([self._end(status, has_left_flag)]).announce()
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            if self._cleanup:
                self._cleanup.close()

    def _has_more_to_judge(self, status: int) -> bool:
        return os.access(self.settings.journals, os.W_OK)

    def _end(self, status: int, has_left_flag: bool) -> Job:
        from accelshard.results.job import end_job
        from accelshard.results.journal import EXEC, End

        end = End(status=status, is_early=has_left_flag)
        return end_job(self.settings.journals, header_for(EXEC, self.settings), end)
