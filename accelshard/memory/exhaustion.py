"""Whether a test failed for lack of device memory, by what it said and what the sampler saw.

A yes may forgive the failure, so any sign of another cause decides for no.
"""

from __future__ import annotations

import re
from collections.abc import Callable

from accelshard.base.record import Record
from accelshard.memory.messages import DEVICE, HOST, UNCLEAR, shortages_in

_TAIL_BYTES = 64 << 20
_LONGEST_QUOTE = 300
# The parts of a device in use that show a shortage: alone, and with words that hint at one.
_FULL, _CROWDED = 0.9, 0.5
_PYTHONS_ASSERTION = re.compile(
    r"(?:AssertionError(?=:|$)|^(?:E +|(?:FAILED|ERROR) .* - |\S+\.py:\d+: )(?=assert |Failed: ))"
    r"(.*(?:\nE .*)*)",
    re.MULTILINE,
)
# googletest's, absl's and C's. XLA's tests assert that a status is OK, and so quote it.
_NATIVE_ASSERTION = re.compile(
    r"(?::\d+: Failure$)(?:\n(?!\[|\S+: Failure$).+)*|Check failed: .*|Assertion `.*' failed",
    re.MULTILINE,
)
# What pytest and unittest add to an assertion's message: the values, which may be printed output.
_COMPARED = re.compile(
    r"""(?ms)(?:^E? *|: )assert .*|^E? *[-+?] [^\n]*|'(?:\\.|[^'\n])*'|"(?:\\.|[^"\n])*\""""
)
# In a log: code that a traceback quotes, and pytest's line that only names the exception.
_NO_MESSAGE = re.compile(r"^[> ]   (?!Which is: ).*|^\S+\.py:\d+: \w+$", re.MULTILINE)
_CUT_SHORT = re.compile(r"^(?:FAILED|ERROR) .*\.\.\.$", re.MULTILINE)  # in pytest's summary
_MISTAKE = re.compile(
    r"\b(?:Attribute|FileNotFound|Import|Index|Key|ModuleNotFound|Name|Syntax|Type|ZeroDivision)"
    r"Error: "
)


class Shortage(Record):
    """The evidence that a test ran out of device memory."""

    words: str = ""  # the line that says so, or else the failure's last
    fullness: float = 0.0  # the part of the device that was in use, if no message says so


def of_assertion(message: str) -> Shortage | None:
    """Judge an assertion by its own message, since what the test printed may have been handled."""
    own = _COMPARED.sub("", message)
    lines = shortages_in(own)
    has_other_cause = HOST in lines or _has_failed_assertion(own.partition("\n")[2])
    return _shortage(lines[DEVICE]) if DEVICE in lines and not has_other_cause else None


def of_error(message: str, output: str, fullness: Callable[[], float]) -> Shortage | None:
    """Judge any other failure. Its output counts, since an engine may be a child process."""
    hint = ""
    for text in (message, output):
        lines = shortages_in(text)
        if HOST in lines or _has_failed_assertion(text):
            return None
        if DEVICE in lines:
            return _shortage(lines[DEVICE])
        hint = hint or lines.get(UNCLEAR, "")
    if _MISTAKE.search(message) or (part := fullness()) < (_CROWDED if hint else _FULL):
        return None
    return _shortage(hint or message.strip().rpartition("\n")[2]).replace(fullness=part)


def of_log(path: str, start: int, fullness: Callable[[], float]) -> Shortage | None:
    """Judge a failed test by the tail of its log, from no earlier than byte `start`."""
    try:
        with open(path, "rb") as log:
            log.seek(max(start, log.seek(0, 2) - _TAIL_BYTES))
            text = _NO_MESSAGE.sub("", log.read().decode(errors="replace"))
    except OSError:
        return None
    return of_error(_CUT_SHORT.sub("", text) if "\nE   " in text else text, "", fullness)


def _has_failed_assertion(text: str) -> bool:
    """Say whether the text reports an assertion that is not itself about device memory."""
    in_python = (of_assertion(found[1]) for found in _PYTHONS_ASSERTION.finditer(text))
    native = (DEVICE in shortages_in(found[0]) for found in _NATIVE_ASSERTION.finditer(text))
    return not (all(in_python) and all(native))


def _shortage(line: str) -> Shortage:
    words = " ".join(line.removeprefix("E ").split()) or "no message"
    return Shortage(words=words[:_LONGEST_QUOTE] + "..." * (len(words) > _LONGEST_QUOTE))
