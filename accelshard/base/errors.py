"""What accelshard says to its user, and its own exit statuses."""

import os
import sys

TESTS_FAILED = 1  # as pytest has it
GAVE_UP = 75
FAILED = 125
CANNOT_RUN = 126
NOT_FOUND = 127


class Error(Exception):
    """A problem that the user can fix. It is shown as one line; anything else is a bug."""

    def __init__(self, cause: str, fix: str, status: int = FAILED) -> None:
        super().__init__(cause, fix, status)
        self.cause = cause
        self.fix = fix
        self.status = status

    def __str__(self) -> str:
        separator = " " if self.cause.endswith("?") else "; "
        return self.cause + separator + self.fix


def printable(text: str) -> str:
    """Make text one line with no terminal escapes, since labels come from other users."""
    return "".join(char if char.isprintable() else " " for char in text)


def counted(number: int, noun: str) -> str:
    plural = "es" if noun.endswith("s") else "s"
    return f"{number} {noun}{'' if number == 1 else plural}"


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, seconds = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes} m {seconds:02} s"
    return f"{minutes // 60} h {minutes % 60:02} m"


def outcome(status: int) -> str:
    if not status:
        return "passed"
    return f"exit {status}" if status > 0 else f"signal {-status}"


def write_whole(descriptor: int, data: bytes) -> None:
    """Write all of `data`, even to a pipe that a CI runner has left non-blocking."""
    unwritten = memoryview(data)
    while unwritten:
        try:
            written = os.write(descriptor, unwritten)
            unwritten = unwritten[written:]
        except BlockingIOError:
            import select

            select.select([], [descriptor], [])


def say(message: str) -> None:
    # With stderr closed at start, descriptor 2 is one of our own files.
    if sys.__stderr__ is not None:
        try:
            write_whole(2, f"accelshard: {printable(message)}\n".encode())
        except OSError:
            pass  # a reader that went away must not fail the test


def some(names: list[str], most: int = 20) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return " ".join(names[:most]) + more
