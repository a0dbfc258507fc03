"""One result of a check."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    level: Literal["ok", "warning", "error"]  # an error would break a run
    subject: str
    text: str
    fix: str = ""
