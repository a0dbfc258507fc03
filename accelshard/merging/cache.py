"""pytest's record of failures, for --lf. Shards only read it; their wrapper updates it."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

from accelshard.base import files
from accelshard.base.errors import Error
from accelshard.results.journal import Session

FAILED_KEY, SEEN_KEY = "cache/lastfailed", "cache/nodeids"


def failures_after(sessions: list[Session], before: Iterable[str]) -> list[str]:
    """A case that a crash kept from running counts as failed, or a retry would pass without it."""
    failures = set(before)
    for session in sessions:
        failures -= {*session.finished, *session.mended}
        failures |= {case for case, result in session.results.items() if result.is_failure}
        if session.is_cut_short:
            failures |= session.unfinished
    return sorted(failures)


def update(shards: list[list[Session]], never_collected: list[str]) -> None:
    """`shards` has each one's sessions."""
    first_folders = {shard[0].cache_folder for shard in shards if shard}
    for folder in {session.cache_folder for shard in shards for session in shard} - {""}:
        users = [[s for s in shard if s.cache_folder == folder] for shard in shards]
        missed = never_collected if folder in first_folders else []
        with suppress(Error):  # pytest has already warned of a cache that cannot be written
            _rewrite(Path(folder, "v", FAILED_KEY), partial(_failed, users, missed))
            _rewrite(Path(folder, "v", SEEN_KEY), partial(_seen, users))


def _failed(shards: list[list[Session]], missed: list[str], before: list[str]) -> dict[str, bool]:
    # Where two shards ran one case, a pass in one does not cancel a failure in the other.
    fresh = [case for sessions in shards for case in failures_after(sessions, [])]
    settled = {case for shard in shards for s in shard for case in (*s.finished, *s.mended)}
    unsettled = {*before, *missed} - settled
    return dict.fromkeys(sorted(unsettled.union(fresh)), True)


def _seen(shards: list[list[Session]], before: list[str]) -> list[str]:
    return sorted({*before, *(case for shard in shards for s in shard for case in s.dealt or ())})


def _rewrite(path: Path, change: Callable[[list[str]], object]) -> None:
    files.rewrite(path, lambda: json.dumps(change(_names_in(path)), indent=2).encode())


def _names_in(path: Path) -> list[str]:
    try:
        return list(map(str, json.loads(path.read_bytes())))
    except (OSError, ValueError, TypeError):
        return []
