"""The file of recorded case durations."""

from __future__ import annotations

import json
import math
import os
import zipfile
from collections.abc import Iterator
from functools import reduce
from pathlib import Path

from accelshard.base import files
from accelshard.base.errors import Error
from accelshard.results.outcome import EXPECTED_FAILURE, FAILED, PASSED, Outcome

FILE_NAME = ".accelshard-durations.json"
PYTEST_SPLIT_FILE_NAME = ".test_durations"
MAX_FILE_BYTES = 256 << 20
_PART_SUFFIX = ".accelshard-part"
UNMEASURED = 0  # the figure of a case that was skipped, which never replaces another
LEAST_SECONDS, _MOST_SECONDS = 0.0001, 1e8


def figure_for(outcome: Outcome) -> float:
    has_run = outcome.result in (PASSED, FAILED) or outcome.message == EXPECTED_FAILURE
    return max(round(outcome.seconds, 4), LEAST_SECONDS) if has_run else UNMEASURED


def read(path: Path) -> dict[str, float]:
    try:
        with path.open("rb") as file:
            return _parse(file.read(MAX_FILE_BYTES + 1), str(path))
    except OSError as error:
        raise Error(f"{path}: {error.strerror}", "under Bazel, list the file in `data`") from None


def _parse(content: bytes, name: str) -> dict[str, float]:
    try:
        if len(content) > MAX_FILE_BYTES:
            raise ValueError("it is over the limit of 256 MiB")
        durations = dict(json.loads(content))  # early pytest-split wrote a list of pairs
        for case, seconds in durations.items():
            is_number = type(seconds) is int or (type(seconds) is float and math.isfinite(seconds))
            if not (isinstance(case, str) and is_number):
                raise ValueError(f"{case!r} has {seconds!r}, not a number of seconds")
    except (ValueError, TypeError, RecursionError) as error:
        raise Error(
            f"{name} is not a durations file: {error}",
            "restore it, or delete it and record again with --accelshard-store-durations",
        ) from None
    # Under a frozen clock, release 701dc07 and pytest-split record years, of either sign.
    return {case: seconds for case, seconds in durations.items() if 0 <= seconds < _MOST_SECONDS}


def _combined(older: dict[str, float], newer: dict[str, float]) -> dict[str, float]:
    measured = {case: seconds for case, seconds in newer.items() if seconds != UNMEASURED}
    return newer | older | measured


def update(path: Path, recorded: dict[str, float]) -> None:
    """Write new durations into the file. Cases that did not run keep their figures."""
    files.rewrite(path, lambda: _encode(_combined(read(path) if path.exists() else {}, recorded)))


def record(file: str, recorded: dict[str, float]) -> None:
    """Store a run's durations. They exist nowhere else, so if the file is locked, write a part."""
    path = Path(file)
    try:
        update(path, recorded)
    except files.LockedError as error:
        kept = path.with_name(f"{path.name}.{os.urandom(4).hex()}{_PART_SUFFIX}")
        kept.write_bytes(_encode(recorded))
        fix = f"this run's durations are in {kept}, for `accelshard merge-durations`"
        raise Error(error.cause, fix) from None


def _encode(durations: dict[str, float]) -> bytes:
    return f"{json.dumps(durations, indent=1, sort_keys=True)}\n".encode()


def part_of(path: Path, index: int, total: int) -> Path:
    """Give the file in which a shard records, so as not to change what the others are reading."""
    return path.with_name(f"{path.name}.{index}-of-{total}{_PART_SUFFIX}")


def merge(sources: list[Path], path: Path) -> tuple[int, int]:
    """Merge parts into `path`, and count cases and parts. With no sources, use up those beside."""
    beside = [] if sources else _parts_beside(path)
    parts = [part for source in sources or beside for part in _read_parts(source)]
    if not parts:
        raise Error(
            "found no recorded durations", "run the shards with --accelshard-store-durations"
        )
    recorded = reduce(_combined, parts)
    update(path, recorded)
    for file in beside:
        file.unlink()
    return len(recorded), len(parts)


def _parts_beside(path: Path) -> list[Path]:
    return [p for p in path.parent.glob(f"*{_PART_SUFFIX}") if p.name.startswith(f"{path.name}.")]


def _read_parts(source: Path) -> Iterator[dict[str, float]]:
    """Read the parts in a file, or under a directory such as bazel-testlogs, oldest first."""
    if source.is_dir():
        found = [*source.rglob(f"*{_PART_SUFFIX}"), *source.rglob("outputs.zip")]
        for path in sorted(found, key=os.path.getmtime):
            yield from _read_parts(path)
    elif zipfile.is_zipfile(source):  # Bazel 7 zips undeclared outputs
        with zipfile.ZipFile(source) as archive:
            for name in archive.namelist():
                if name.endswith(_PART_SUFFIX):
                    yield _parse(archive.open(name).read(MAX_FILE_BYTES + 1), f"{source}/{name}")
    else:
        yield read(source)
