"""The results in the output of googletest or absltest, which write their XML only at the end."""

from __future__ import annotations

import re
from collections import deque
from functools import partial
from itertools import chain
from pathlib import Path

from accelshard.results.outcome import Outcome

_LINE = re.compile(r"\[ (RUN     |      OK| FAILED | SKIPPED) \] (.+)")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_OUTCOMES = {"OK": "passed", "FAILED": "failed", "SKIPPED": "skipped"}
_LONGEST_LINE, _LINES_KEPT = 4096, 50


class Transcript:
    def __init__(self) -> None:
        self.running = ""
        self._unfinished = b""
        self._recent: deque[str] = deque(maxlen=_LINES_KEPT)

    def feed(self, output: bytes) -> list[Outcome]:
        """Read more of the output, and give the cases that it shows as finished."""
        *lines, unfinished = (self._unfinished + output).split(b"\n")
        self._unfinished = unfinished[-_LONGEST_LINE:]
        texts = (line[-_LONGEST_LINE:].decode(errors="replace") for line in lines)
        return list(filter(None, map(self._read_line, texts)))

    def _read_line(self, line: str) -> Outcome | None:
        match, running = _LINE.search(_COLOUR.sub("", line)), self.running
        word, rest = (match[1].strip(), match[2].rstrip()) if match else ("", "")
        # What comes between is the case's own output, even if it starts another suite.
        if word == "RUN" and not running:
            self.running = rest
            self._recent.clear()
        elif running and word in _OUTCOMES and re.match(rf"{re.escape(running)}($|[ ,])", rest):
            self.running, details = "", "".join(self._recent)
            return Outcome(
                test=running, result=_OUTCOMES[word], message=word.lower(), details=details
            )
        else:
            self._recent.append(f"{line}\n")
        return None


def read(log: Path) -> tuple[dict[str, Outcome], set[str]]:
    """Give the cases that a log shows as finished, and the one that was running."""
    transcript = Transcript()
    with log.open("rb") as file:
        chunks = chain(iter(partial(file.read, 1 << 16), b""), [b"\n"])
        results = {each.test: each for chunk in chunks for each in transcript.feed(chunk)}
    return results, {transcript.running} - {""}
