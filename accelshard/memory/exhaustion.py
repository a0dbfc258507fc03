"""Whether a test failed for lack of device memory, by what it said and what the sampler saw.

A yes may forgive the failure, so any sign of another cause decides for no.
"""

from __future__ import annotations

import re

from accelshard.base.record import Record
from accelshard.devices.sticky_errors import sticky_error_in
from accelshard.memory.messages import DEVICE, HOST, UNCLEAR, shortages_in
from accelshard.memory.trace import Usage

_TAIL_BYTES = 64 << 20
_LONGEST_QUOTE = 300
# The parts of a device in use that show a shortage: alone, and with words that hint at one.
_FULL, _CROWDED = 0.9, 0.5
_HELD_BY_OTHERS = 0.1  # at least, since JAX and vLLM fill a device on purpose
_PYTHONS_ASSERTION = re.compile(
    r"\bAssertionError(?::.*|$)"
    r"|^(?:E +|(?:FAILED|ERROR) .* - |\S+\.py:\d+: )(?:assert |Failed: ).*",  # as pytest puts it
    re.MULTILINE,
)
_NATIVE_ASSERTION = re.compile(r"^.*(?:Check failed: |Assertion `|ASSERT FAILED).*", re.MULTILINE)
# XLA's tests assert that a status is OK. What the test prints next follows with no blank line.
_GOOGLETESTS_FAILURE = re.compile(r":\d+: Failure$(?:\n(?!\[|\S+: Failure$).+)*", re.MULTILINE)
_STATUS = re.compile(r"^ *(?:Which is|Actual|RESOURCE_EXHAUSTED|INTERNAL): .*", re.MULTILINE)
# The values that an assertion compared, which may be printed output: in pytest's explanation, in
# quotes, or in unittest's diff.
_COMPARED = re.compile(
    r"(?s:(?:^|\A(?:E +|\w+: ))assert .*)"
    r"""|'(?:\\.|[^'\\\n])*'?|"(?:\\.|[^"\\\n])*"?""",
    re.MULTILINE,
)
_LINE_OF_DIFF = re.compile(r"^[-+? ] .*", re.MULTILINE)
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
# In a log: code that a traceback quotes, and pytest's line that only names the exception.
_NO_MESSAGE = re.compile(r"^[> ]   (?!Which is: | *\| \S).*|^\S+\.py:\d+: \w+$", re.MULTILINE)
_MISTAKE = re.compile(
    r"\b(?:Attribute|FileNotFound|Import|Index|Key|ModuleNotFound|Name|Syntax|Type|ZeroDivision)"
    r"Error: "
)


class Shortage(Record):
    """The evidence that a test ran out of device memory."""

    words: str = ""  # the line that says so, or else the failure's last
    fullness: float = 0.0  # the part of the device that was in use, if no message says so
    room: int = 0  # the bytes that were not enough for it; 0: unknown


def of_assertion(message: str) -> Shortage | None:
    """Judge an assertion by its own message, since what the test printed may have been handled."""
    own = _COMPARED.sub("", _COLOUR.sub("", message))
    if "\n- " in own or "\n+ " in own:
        own = _LINE_OF_DIFF.sub("", own)
    lines = shortages_in(own)
    if DEVICE not in lines or _shows_other_cause(own.partition("\n")[2], lines):
        return None
    return _shortage(lines[DEVICE])


def of_error(message: str, output: str, usage: Usage) -> Shortage | None:
    """Judge any other failure. Its output counts, since an engine may be a child process."""
    text = message = _COLOUR.sub("", message)
    if DEVICE not in (lines := shortages_in(text)) and output:
        lines = shortages_in(text := f"{message}\n{_COLOUR.sub('', output)}")
    is_full = usage.part >= _FULL and usage.of_others >= _HELD_BY_OTHERS
    is_hinted = usage.part >= _CROWDED and UNCLEAR in lines
    if DEVICE in lines:
        found = _shortage(lines[DEVICE])
    elif (is_full or is_hinted) and not _MISTAKE.search(message):
        words = lines.get(UNCLEAR) or message.strip().rpartition("\n")[2]
        found = _shortage(words).replace(fullness=usage.part)
    else:
        return None
    return None if _shows_other_cause(text, lines) else found.replace(room=usage.room)


def of_log(path: str, start: int, usage: Usage) -> Shortage | None:
    """Judge a failed test by the tail of its log, from no earlier than byte `start`."""
    try:
        with open(path, "rb") as log:
            log.seek(max(start, log.seek(0, 2) - _TAIL_BYTES))
            text = _COLOUR.sub("", log.read().decode(errors="replace"))
    except OSError:
        return None
    return of_error(_NO_MESSAGE.sub("", text), "", usage)


def _shows_other_cause(text: str, lines: dict[str, str]) -> bool:
    """Look for the host's memory, a faulty kernel, or an assertion that is about something else."""
    assertions = {
        *(_COMPARED.sub("", line) for line in _PYTHONS_ASSERTION.findall(text)),
        *_NATIVE_ASSERTION.findall(text),
        *("\n".join(_STATUS.findall(block)) for block in _GOOGLETESTS_FAILURE.findall(text)),
    }
    are_about_memory = all(DEVICE in shortages_in(each) for each in assertions)
    return HOST in lines or not are_about_memory or bool(sticky_error_in(text))


def _shortage(line: str) -> Shortage:
    words = " ".join(line.removeprefix("E ").split()) or "no message"
    return Shortage(words=words[:_LONGEST_QUOTE] + "..." * (len(words) > _LONGEST_QUOTE))
