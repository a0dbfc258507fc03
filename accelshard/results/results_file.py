"""The file in a results folder that holds one job's journals. Only that job's processes write it.

After the first line, which gives the format, a line is a checksum, the number of the journal that
it belongs to, and one of that journal's lines. Each is written whole, at the file's end.
"""

from __future__ import annotations

import os
import zlib

from accelshard.base.errors import Error

FORMAT = 1
SUFFIX = ".journal"
COMMAND = -1  # the number of the command's own journal; its pytests' count from 0
_TITLE = "accelshard results, format "
FIRST_LINE = f"{_TITLE}{FORMAT}\n"
_TORN = " (torn)"  # ends a line whose writer was killed in the middle of it


def checked(number: int, lines: str) -> str:
    numbered = (f"{number} {line}" for line in lines.split("\n")[:-1])
    return "".join(f"{zlib.crc32(line.encode()):08x} {line}\n" for line in numbered)


class ResultsFile:
    """Appends one journal's lines to a file that `folder.start_job` has made."""

    def __init__(self, path: str, number: int = COMMAND) -> None:
        self._path, self._number = path, number
        try:
            self._file = open(os.open(path, os.O_RDWR | os.O_APPEND), "r+b", buffering=0)  # noqa: SIM115
            self._file.seek(-1, os.SEEK_END)
            if self._file.read(1) != b"\n":
                self._file.write(f"{_TORN}\n".encode())
        except OSError as error:
            raise unwritable(path, error) from None

    def add(self, lines: str) -> None:
        unwritten = checked(self._number, lines).encode()
        try:
            while unwritten:
                unwritten = unwritten[self._file.write(unwritten) :]
        except OSError as error:
            raise unwritable(self._path, error) from None

    def close(self) -> None:
        try:
            self._file.close()  # a network file system reports a full disk only now
        except OSError as error:
            raise unwritable(self._path, error) from None


def unwritable(path: str, error: OSError) -> Error:
    cause = f"cannot keep results in {path}: {error.strerror}"
    return Error(cause, "mend that, or give --results another folder")


def check_first_line(path: str, line: str) -> None:
    version = line.removeprefix(_TITLE).strip()
    if not (line.startswith(_TITLE) and version.isdecimal()):
        what = "is not a journal of accelshard's" if line else "is empty"
        raise Error(f"{path} {what}", "fetch it again, or move it out of the folder")
    if int(version) > FORMAT:
        raise Error(f"{path} has format {version}, of a later release", "upgrade accelshard here")


def journals_in(path: str, text: str) -> list[str]:
    """Give the text of each journal in what follows a file's first line. Raise Error for damage."""
    journals: dict[str, list[str]] = {}
    *lines, _unfinished = text.split("\n")
    for position, line in enumerate(lines, 2):
        check, _, numbered = line.partition(" ")
        if check == f"{zlib.crc32(numbered.encode()):08x}":
            number, _, entry = numbered.partition(" ")
            journals.setdefault(number, []).append(f"{entry}\n")
        elif not line.endswith(_TORN):
            raise damaged(path, f"line {position} is not as it was written")
    return list(map("".join, journals.values()))


def damaged(path: str, how: str) -> Error:
    return Error(f"{path} is damaged: {how}", "fetch it again, or delete it and run that job again")
