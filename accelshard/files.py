"""Rewriting a user's file: lock, draft and rename, so that no reader or writer loses anything."""

from __future__ import annotations

import errno
import os
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

from accelshard.errors import Error
from accelshard.statedir import keep_trying

LOCK_PATIENCE = 30


class LockedError(Error):
    """Another process kept the lock, and the file is unchanged."""


def rewrite(path: Path, produce: Callable[[], bytes]) -> None:
    """`produce` gives the new content. It runs under the lock, so it may read the old."""
    from filelock import lock_descriptor  # here, since pytest's own Python may lack it

    try:
        if path.exists() and not path.is_file():  # /dev/stdout, or a pipe
            path.write_bytes(produce())
            return
        file = Path(os.path.realpath(path))
        file.parent.mkdir(parents=True, exist_ok=True)
        # The folder is what is locked: a lock file would be litter in the user's repository.
        folder = os.open(file.parent, os.O_RDONLY)
        try:
            if not keep_trying(partial(lock_descriptor, folder, blocking=False), LOCK_PATIENCE):
                raise LockedError(
                    f"cannot write {path}: another process has had its folder locked for "
                    f"{LOCK_PATIENCE} s",
                    "end or resume that process, and try again",
                )
            _replace(file, produce())
        finally:
            os.close(folder)
    except OSError as error:
        raise Error(
            f"cannot write {path}: {error.strerror}", "mend that, or name another file"
        ) from None


def copy(source: str, destination: str) -> None:
    rewrite(Path(destination), Path(source).read_bytes)


def _replace(file: Path, content: bytes) -> None:
    draft = file.with_name(f".accelshard-draft-{os.urandom(4).hex()}")
    try:
        with draft.open("xb") as output:
            output.write(content)
            output.flush()
            os.fsync(output.fileno())
        if file.exists():
            shutil.copymode(file, draft)
        draft.replace(file)
    except OSError as error:
        # A file that is mounted into a container, or is in a closed folder, cannot be replaced.
        if error.errno not in (errno.EBUSY, errno.EACCES, errno.EPERM, errno.EROFS):
            raise
        file.write_bytes(content)
    finally:
        if draft.exists():
            draft.unlink()
