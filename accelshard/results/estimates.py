"""The estimates file. Whatever is wrong with it costs time at worst, and never a run.

It is a JSON object with a `version` and a list of `estimates`. Each has `test`, `shard`, `arch` and
`learned`, in seconds since the epoch, and may have `seconds` and the fields of `peaks.Peak`.
"""

from __future__ import annotations

import hashlib
import json
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from accelshard.base import files
from accelshard.base.errors import Error, say
from accelshard.needs import WHOLE
from accelshard.pool.reserve import EVERYTHING
from accelshard.results.outcome import TIMEOUT, Allocation, Outcome
from accelshard.results.peaks import GUESSED, Peak, next_peak

VERSION = 1
MAX_ESTIMATES = 100_000  # past this, the ones that were learned longest ago go
MAX_FILE_BYTES = 128 << 20
_MAX_SECONDS = 10**7

Entry = dict[str, Any]  # kept whole, so that the keys which a later release adds survive
Entries = dict[tuple[str, str], dict[str, Entry]]  # by test and architecture, then by shard


class _DamagedError(Error):
    pass


def path_for(named: str, project: Path) -> Path:
    if named:
        return Path(os.path.expanduser(named))
    import platformdirs  # here, since pytest's own Python may lack it

    digest = hashlib.sha256(os.fsencode(project)).hexdigest()[:12]
    name = f"{project.name[:40]}-{digest}.json"
    folder = platformdirs.user_cache_path("accelshard") / "estimates"
    with suppress(OSError):  # `learn` says so, if nothing can be written there
        folder.mkdir(parents=True, exist_ok=True)
        folder.chmod(0o700)  # a case's parameters may be secrets
    return folder / name


class Estimates:
    def __init__(self, entries: Entries | None = None) -> None:
        self._entries = entries or {}

    @staticmethod
    def load(path: Path) -> Estimates:
        try:
            return Estimates(_read(path))
        except Error as error:
            say(f"warning: going on without estimates: {error}")
            return Estimates()

    def seconds(self, test: str, archs: Iterable[str]) -> dict[str, float]:
        """Give a test's seconds by shard, on the slowest architecture that it has run on."""
        return self._largest("seconds", test, archs)

    def peaks(self, test: str, archs: Iterable[str]) -> dict[str, int]:
        """Give a test's peak bytes by shard, the largest over the architectures."""
        return self._largest("peak_bytes", test, archs)

    def is_guess(self, test: str, archs: Iterable[str]) -> bool:
        """Say whether a case's peak has yet to be measured with no cached memory in the way."""
        entries = (self._entries.get((test, arch), {}).get("", {}) for arch in archs)
        return any(entry.get("basis") == GUESSED for entry in entries)

    def _largest(self, key: str, test: str, archs: Iterable[str]) -> dict[str, Any]:
        largest: dict[str, Any] = {}
        for arch in archs:
            for shard, entry in self._entries.get((test, arch), {}).items():
                if key in entry:
                    largest[shard] = max(entry[key], largest.get(shard, 0))
        return largest


def learn(path: Path, outcomes: list[Outcome]) -> None:
    run_overflowed = any(each.shortage and not _was_alone(each) for each in outcomes)

    def updated() -> bytes:
        try:
            entries = _read(path)
        except _DamagedError:
            path.replace(aside := path.with_name(f"{path.name}.damaged"))
            say(f"moved what was in {path} to {aside}")
            entries = {}
        # Of a test's several runs, a retry is noted last, and wins, or else the highest peak does.
        for outcome in sorted(outcomes, key=lambda each: (each.is_retry, each.peak or each.room)):
            _note(entries, outcome, run_overflowed)
        return _encode(entries)

    try:
        files.rewrite(path, updated)
    except Error as error:
        say(f"warning: this run's durations are not kept: {error}")


def _was_alone(outcome: Outcome) -> bool:
    return Allocation.decode(outcome.allocation).share == WHOLE


def _note(entries: Entries, outcome: Outcome, run_overflowed: bool) -> None:
    shards = entries.setdefault((outcome.test, outcome.arch), {})
    known = shards.get(outcome.shard, {})
    seconds = _seconds(known, outcome)
    known_peak = Peak(**{key: known[key] for key in Peak._fields if key in known})
    peak = next_peak(known_peak, outcome, run_overflowed)
    if not (seconds or peak.peak_bytes):
        return
    for shard in [shard for shard in shards if _total(shard) != _total(outcome.shard)]:
        del shards[shard]
    entry = shards[outcome.shard] = known | {
        "test": outcome.test,
        "shard": outcome.shard,
        "arch": outcome.arch,
        "learned": int(time.time()),
    }
    for key, figure in [("seconds", seconds), *zip(Peak._fields, peak, strict=True)]:
        if figure:
            entry[key] = figure
        else:
            entry.pop(key, None)


def _seconds(known: Entry, outcome: Outcome) -> float:
    seconds = max(round(outcome.seconds, 3), 0.001)
    if not outcome.has_failed:
        return seconds
    # It may have stopped early, so it says only how long it takes at least.
    earlier: float = known.get("seconds", 0)
    return max(seconds, earlier) if earlier or outcome.result == TIMEOUT else 0


def _total(shard: str) -> str:
    return shard.partition("/")[2]


def _encode(entries: Entries) -> bytes:
    listed = [entry for shards in entries.values() for entry in shards.values()]
    newest = sorted(listed, key=lambda entry: entry["learned"])[-MAX_ESTIMATES:]
    return json.dumps({"version": VERSION, "estimates": newest}).encode() + b"\n"


def _read(path: Path) -> Entries:
    entries: Entries = {}
    for entry in filter(_is_sound, _listed_in(path)):
        entries.setdefault((entry["test"], entry["arch"]), {})[entry["shard"]] = entry
    return entries


def _listed_in(path: Path) -> list[Any]:
    elsewhere = "name another file in ACCELSHARD_ESTIMATES"
    try:
        if not (path.is_file() and path.stat().st_size):
            return []
        if path.stat().st_size > MAX_FILE_BYTES:
            raise Error(f"{path} is over the limit of {MAX_FILE_BYTES >> 20} MiB", elsewhere)
        document = json.loads(path.read_bytes())
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}", elsewhere) from None
    except (ValueError, RecursionError):
        raise _DamagedError(f"{path} is damaged", "it is replaced once a test has run") from None
    match document:
        case {"version": int(version)} if version > VERSION:
            raise Error(f"{path} is from a later release", elsewhere)
        case {"version": 1, "estimates": list(listed)}:
            return listed
    raise Error(f"{path} is not an estimates file", elsewhere)


def _is_sound(entry: object) -> bool:
    match entry:
        case {"test": str(), "shard": str(), "arch": str(), "learned": int(), **figures}:
            seconds = figures.get("seconds", 1)
            counts = figures.get("peak_bytes", 1), figures.get("unmeasured", 1)
            return (
                isinstance(seconds, int | float)
                and 0 < seconds < _MAX_SECONDS
                and all(isinstance(count, int) and 0 < count <= EVERYTHING for count in counts)
            )
    return False
