"""Recorded case durations, and the balanced split that they allow."""

from __future__ import annotations

import heapq
import json
import math
import os
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from accelshard import files
from accelshard.errors import Error

FILE_NAME = ".accelshard-durations.json"
PYTEST_SPLIT_FILE_NAME = ".test_durations"
MAX_FILE_BYTES = 256 << 20
_PART_SUFFIX = ".accelshard-part"
_LEAST_SECONDS = 1e-4  # or all the cases recorded as zero would go to one shard


def split(cases: Iterable[str], durations: dict[str, float], shards: int) -> dict[str, int]:
    """Each case's shard: longest first, onto the least loaded. The cases' order plays no part."""
    # In collection order for as long as possible: reading memory out of order is most of the cost.
    names = list(cases)
    recorded = list(map(durations.get, names))
    known = [seconds for seconds in recorded if seconds is not None]
    mean = math.fsum(known) / len(known) if known else 1.0  # exact, so the same in any order
    weights = [max(mean if seconds is None else seconds, _LEAST_SECONDS) for seconds in recorded]
    by_name = sorted(range(len(names)), key=names.__getitem__)
    loads = [(0.0, shard) for shard in range(min(shards, len(names)))]
    placed = [0] * len(names)
    for case in sorted(by_name, key=weights.__getitem__, reverse=True):
        load, placed[case] = loads[0]
        heapq.heapreplace(loads, (load + weights[case], placed[case]))
    return dict(zip(names, placed, strict=True))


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
            if not (isinstance(case, str) and type(seconds) in (int, float) and 0 <= seconds < 1e9):
                raise ValueError(f"{case!r} has {seconds!r}, not a number of seconds")
    except (ValueError, TypeError, RecursionError) as error:
        raise Error(
            f"{name} is not a durations file: {error}",
            "restore it, or delete it and record again with --accelshard-store-durations",
        ) from None
    return durations


def update(path: Path, recorded: dict[str, float]) -> None:
    """Cases that did not run keep their figures."""
    files.rewrite(path, lambda: _encode((read(path) if path.exists() else {}) | recorded))


def record(file: str, recorded: dict[str, float]) -> None:
    """Store a run's figures, which exist nowhere else."""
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
    """Where a shard records, so as not to change the file that its siblings are reading."""
    return path.with_name(f"{path.name}.{index}-of-{total}{_PART_SUFFIX}")


def merge(sources: list[Path], path: Path) -> tuple[int, int]:
    """Gives the numbers of cases and of parts. With no sources, it uses up the parts beside."""
    beside = [] if sources else _parts_beside(path)
    parts = [part for source in sources or beside for part in _read_parts(source)]
    if not parts:
        raise Error(
            "found no recorded durations", "run the shards with --accelshard-store-durations"
        )
    recorded = {case: seconds for part in parts for case, seconds in part.items()}
    update(path, recorded)
    for file in beside:
        file.unlink()
    return len(recorded), len(parts)


def _parts_beside(path: Path) -> list[Path]:
    return [p for p in path.parent.glob(f"*{_PART_SUFFIX}") if p.name.startswith(f"{path.name}.")]


def _read_parts(source: Path) -> Iterator[dict[str, float]]:
    """The parts in a file, or under a directory such as bazel-testlogs, oldest first."""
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
