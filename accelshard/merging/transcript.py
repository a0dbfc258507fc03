"""The results in the output of googletest or absltest, which write their XML only at the end."""

from __future__ import annotations

import re
from collections import deque
from pathlib import Path

from accelshard.results.outcome import Outcome

_LINE = re.compile(r"\[ (RUN     |      OK| FAILED | SKIPPED) \] (.+)")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_OUTCOMES = {"OK": "passed", "FAILED": "failed", "SKIPPED": "skipped"}
_LONGEST_LINE, _LINES_KEPT = 4096, 50


def read(log: Path) -> tuple[dict[str, Outcome], set[str]]:
    """Give the cases that a log shows as finished, and the one that was running."""
    results, running = {}, ""
    recent: deque[str] = deque(maxlen=_LINES_KEPT)
    with log.open(errors="replace") as file:
        while line := file.readline(_LONGEST_LINE):
            match = _LINE.search(_COLOUR.sub("", line))
            word, rest = (match[1].strip(), match[2].rstrip()) if match else ("", "")
            # What comes between is the case's own output, even if it starts another suite.
            if word == "RUN" and not running:
                running = rest
                recent.clear()
            elif running and word in _OUTCOMES and re.match(rf"{re.escape(running)}($|[ ,])", rest):
                results[running] = Outcome(
                    result=_OUTCOMES[word], message=word.lower(), details="".join(recent)
                )
                running = ""
            else:
                recent.append(line)
    return results, {running} if running else set()
