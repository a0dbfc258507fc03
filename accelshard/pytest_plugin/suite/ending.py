"""How a worker ended after its last report. xdist does not look, where plain pytest would fail."""

from __future__ import annotations

import signal
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

from accelshard.base.errors import outcome
from accelshard.base.record import Record

_SUFFIX = ".ending"


class _Ending(Record):
    status_from_hook: int = 0  # a failing one that the worker had not reported
    traceback: str = ""


def note(survey_file: str, result: Any, reported_status: int | None) -> None:
    """In the worker, with the result of its whole pytest."""
    try:
        status = int(result.get_result() or 0)
        ending = _Ending(status_from_hook=0 if status == reported_status else status)
    except KeyboardInterrupt:
        return  # as from execnet, which waits only 5 s
    except BaseException:
        ending = _Ending(traceback=traceback.format_exc())
    with suppress(Exception):  # the suite may have mocked anything
        Path(survey_file + _SUFFIX).write_text(ending.encode())


def fault_in(survey_file: Path, status: int | None, has_run: bool) -> str:
    """Empty if there was none. `status` is that of its process, or None if we ended that."""
    file = Path(f"{survey_file}{_SUFFIX}")
    if not file.exists():  # it crashed as it cleaned up, or was too slow and execnet ended it
        return outcome(status) if status and status not in (1, -signal.SIGINT) else ""
    ending = _Ending.decode(file.read_text())
    if ending.status_from_hook and has_run:
        advice = "if it judges the whole run, have it skip workers, which have `config.workerinput`"
        return f"a hook set its exit status to {ending.status_from_hook}; {advice}"
    return ending.traceback or (outcome(status) if status else "")
