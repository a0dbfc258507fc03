"""What a Bazel test leaves in its test.warnings, which Bazel's caches keep with its result."""

from __future__ import annotations

from accelshard.base.record import Record
from accelshard.memory import advice

RETRIED = f"accelshard: the test {advice.RETRIED}"
_SHORTFALL = "accelshard: the lease may be too small for "


class Shortfall(Record):
    """Cases of a pytest that need, or may need, more than their target's lease has."""

    cases: tuple[str, ...] = ()
    need: str = ""  # encoded
    fewest: int = 1  # the fewest devices that `all` may come to
    is_optional: bool = False  # the lease was enough, unless the host has more
    skipped_on: int = 0  # in place of a need: they skipped themselves on this many devices

    @property
    def line(self) -> str:
        return _SHORTFALL + self.encode()


def warn(warnings_file: str, lines: list[str]) -> None:
    """Append lines to a test's warnings file, or raise OSError."""
    with open(warnings_file, "a") as file:
        file.write("".join(f"\n{line}\n" for line in lines))  # the test may have left half a line


def shortfalls_in(text: str) -> list[Shortfall]:
    found = []
    for line in text.split("\n"):
        if line.startswith(_SHORTFALL):
            try:
                found.append(Shortfall.decode(line.removeprefix(_SHORTFALL)))
            except ValueError:
                found.append(Shortfall(cases=("a case whose name is lost",)))
    return found
