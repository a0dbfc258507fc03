"""Rewriting a user's file: lock, draft and rename, so that no reader or writer loses anything."""

from __future__ import annotations

import errno
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from accelshard.base.errors import Error

LOCK_PATIENCE = 30


class LockedError(Error):
    """Another process kept the lock, and the file is unchanged."""


def rewrite(path: Path, produce: Callable[[], bytes]) -> None:
    """Replace a file with what `produce` gives. It runs under the lock, so may read the old."""
    import filelock  # here, since pytest's own Python may lack it

    file = Path(os.path.realpath(path))
    try:
        if is_stream(path) or (file.exists() and not os.access(file.parent, os.W_OK)):
            path.write_bytes(produce())
            return
        file.parent.mkdir(parents=True, exist_ok=True)
        lock_file = file.with_name(f".{file.name}.lock")
        with filelock.FileLock(lock_file, timeout=LOCK_PATIENCE, mode=0o666):
            try:
                _replace(file, produce())
            finally:
                # Remove it, or it would litter a repository. filelock notices, and locks a new one.
                with suppress(OSError):
                    lock_file.unlink()
    except filelock.Timeout:
        raise LockedError(
            f"cannot write {path}: another process has had it locked for {LOCK_PATIENCE} s",
            "end or resume that process, and try again",
        ) from None
    except OSError as error:
        raise Error(
            f"cannot write {path}: {error.strerror}", "mend that, or name another file"
        ) from None


def copy(source: str, destination: str) -> None:
    rewrite(Path(destination), Path(source).read_bytes)


def is_stream(path: Path) -> bool:
    """Say whether a path is a pipe, a device, or an open descriptor (which may lead to a file)."""
    is_descriptor = os.path.abspath(path).startswith(("/dev/std", "/dev/fd/", "/proc/"))
    return is_descriptor or (os.path.exists(path) and not os.path.isfile(path))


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
        # A file that is mounted into a container, or is another user's in /tmp, cannot be replaced.
        if error.errno not in (errno.EBUSY, errno.EPERM):
            raise
        file.write_bytes(content)
    finally:
        draft.unlink(missing_ok=True)
