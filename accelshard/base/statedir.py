"""The directory that a host's wrappers share.

Any user can write to it, so nothing in it is trusted: no link is followed, no open can block,
and every read is bounded.
"""

from __future__ import annotations

import fcntl
import os
import select
import stat
import time

from accelshard.base.errors import Error

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

DEFAULT_PATH = "/dev/shm/accelshard"
RENEW_INTERVAL = 0.5  # how often a holder looks whether its files are still there
# Any user can rename a file here, say to a name whose file its owner's next run opens to all.
# Every release first deletes a file that has more than the expected bits, hence the execute bit.
SECRET_MODE = 0o700
_SAFELY = os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
_MAX_RECORD_BYTES = 1 << 18


def _monotonic_offset() -> float:
    try:
        with open("/proc/self/timens_offsets", "rb") as file:
            _, seconds, nanoseconds = file.readline().split()
    except OSError:
        return 0  # a kernel with no time namespaces
    return int(seconds) + int(nanoseconds) / 1e9


_MONOTONIC_OFFSET = _monotonic_offset()


def host_time() -> float:
    """Give seconds on a clock that nobody sets, and that every container on the host shares."""
    return time.monotonic() - _MONOTONIC_OFFSET


def pause(seconds: float) -> None:
    """Sleep without `time.sleep`, which fails where libfaketime sets the wall clock."""
    select.select((), (), (), seconds)


def keep_trying(attempt: Callable[[], bool], patience: float) -> bool:
    """Retry `attempt` for up to `patience` seconds, and say whether it succeeded.

    No wait is endless, since the process that is waited for may have been stopped.
    """
    deadline = time.monotonic() + patience
    interval = 0.0005
    while not attempt():
        if time.monotonic() >= deadline:
            return False
        pause(interval)
        interval = min(2 * interval, 0.02)
    return True


def lock(descriptor: int, patience: float) -> bool:
    """Try to lock a file. filelock is not used, as it takes longer to import than all the rest."""

    def attempt() -> bool:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    return keep_trying(attempt, patience)


class StateDir:
    def __init__(self, path: str) -> None:
        if not os.path.isabs(path):
            raise Error(f"ACCELSHARD_STATE_DIR: {path!r} is relative", "give an absolute path")
        self.path = path
        self.fd = self._open_directory()

    def unusable(self, error: OSError) -> Error:
        cause = "it is a symbolic link" if os.path.islink(self.path) else error.strerror
        return Error(
            f"cannot keep leases in {self.path}: {cause}",
            "mend that, or point ACCELSHARD_STATE_DIR at a local directory that "
            "every test on this host can write",
        )

    def _open_directory(self) -> int:
        try:
            if not os.path.lexists(self.path):
                # A chmod afterwards would leave a moment in which another user is refused.
                umask = os.umask(0)
                try:
                    os.makedirs(self.path, 0o777, exist_ok=True)
                finally:
                    os.umask(umask)
            return os.open(self.path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        except OSError as error:
            raise self.unusable(error) from None

    def reattach(self) -> bool:
        """Follow the path if the directory was deleted or replaced, and say whether it was."""
        try:
            if os.path.samestat(os.lstat(self.path), os.fstat(self.fd)):
                return False
        except OSError:
            pass
        descriptor = self._open_directory()
        os.dup2(descriptor, self.fd, inheritable=False)
        os.close(descriptor)
        return True

    def names(self) -> list[str]:
        return os.listdir(self.fd)

    def open(self, name: str, flags: int = os.O_RDONLY) -> int:
        return os.open(name, flags | _SAFELY, 0o600, dir_fd=self.fd)

    def stat(self, name: str) -> os.stat_result | None:
        try:
            return os.stat(name, dir_fd=self.fd, follow_symlinks=False)
        except OSError:
            return None

    def read(self, name: str, *, private: bool = False, limit: int = _MAX_RECORD_BYTES) -> str:
        """Give a regular file's text, or "". If `private`, read none that another user wrote."""
        try:
            descriptor = self.open(name)
        except OSError:
            return ""
        try:
            found = os.fstat(descriptor)
            if not stat.S_ISREG(found.st_mode) or (private and not _is_own(found, 0o600)):
                return ""
            return os.read(descriptor, min(found.st_size, limit)).decode("ascii", "replace")
        finally:
            os.close(descriptor)

    def write(self, name: str, text: str, mode: int) -> None:
        """Replace a file in one step."""
        draft = f"{name}.{os.urandom(4).hex()}"
        descriptor = self.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
        try:
            with open(descriptor, "wb") as file:
                os.fchmod(descriptor, mode)
                file.write(text.encode())
            self.rename(draft, name)
        except OSError:
            self.remove(draft)
            raise

    def open_own(self, name: str, mode: int) -> int:
        """Open this user's file for appending, in place of whatever else has its name."""
        found = self.stat(name)
        if found and not _is_own(found, mode):
            self._evict(name)
        descriptor = self.open(name, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        if not _is_own(found := os.fstat(descriptor), mode):
            os.close(descriptor)
            raise PermissionError(0, f"{name} is not this user's")
        if not found.st_size:  # any user can give a private file this name, so none is opened up
            os.fchmod(descriptor, mode)
        return descriptor

    def make_private(self, name: str) -> None:
        """Keep other users from reading a file, if it is this user's."""
        try:
            descriptor = self.open(name)
            try:
                if _is_own(os.fstat(descriptor), 0o777):
                    os.fchmod(descriptor, 0o600)
            finally:
                os.close(descriptor)
        except OSError:
            pass  # as a rule, there is no such file

    def rename(self, old: str, new: str) -> None:
        try:
            os.rename(old, new, src_dir_fd=self.fd, dst_dir_fd=self.fd)
        except IsADirectoryError:
            self._evict(new)
            os.rename(old, new, src_dir_fd=self.fd, dst_dir_fd=self.fd)

    def _evict(self, name: str) -> None:
        try:
            os.unlink(name, dir_fd=self.fd)
        except IsADirectoryError:
            self.rename(name, f"stray.{os.urandom(4).hex()}")

    def remove(self, name: str) -> None:
        try:
            os.unlink(name, dir_fd=self.fd)
        except OSError:
            pass  # another wrapper was first, or it is litter that harms nobody


def _is_own(found: os.stat_result, widest_mode: int) -> bool:
    return (
        stat.S_ISREG(found.st_mode)
        and found.st_uid == os.geteuid()
        and found.st_nlink == 1
        and not stat.S_IMODE(found.st_mode) & ~widest_mode
    )
