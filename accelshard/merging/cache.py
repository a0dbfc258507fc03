"""pytest's record of failures, for --lf. Shards only read it; their wrapper updates it."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

from accelshard.base import files
from accelshard.base.errors import Error
from accelshard.merging.requests import CacheFolder, CollectsAgain
from accelshard.results.journal import Journal

FAILED_KEY, SEEN_KEY = "cache/lastfailed", "cache/nodeids"


def _folder(session: Journal) -> str:
    return (session.last(CacheFolder) or CacheFolder()).path


def _settled(session: Journal) -> set[str]:
    return session.finished.union(*(each.collectors for each in session.entries(CollectsAgain)))


def failures_after(sessions: list[Journal], before: Iterable[str]) -> list[str]:
    """Give the failures after these sessions.

    A case that a crash kept from running is one, or a retry would pass without it.
    """
    failures = set(before)
    for session in sessions:
        failures -= _settled(session)
        failures |= session.failures
        if session.is_cut_short:
            failures |= session.unfinished
    return sorted(failures)


def update(shards: list[list[Journal]], never_collected: list[str]) -> None:
    """Update pytest's records of failed and seen cases. `shards` has each shard's sessions."""
    first_folders = {_folder(shard[0]) for shard in shards if shard}
    for folder in {_folder(session) for shard in shards for session in shard} - {""}:
        users = [[s for s in shard if _folder(s) == folder] for shard in shards]
        missed = never_collected if folder in first_folders else []
        with suppress(Error):  # pytest has already warned of a cache that cannot be written
            _rewrite(Path(folder, "v", FAILED_KEY), partial(_failed, users, missed))
            _rewrite(Path(folder, "v", SEEN_KEY), partial(_seen, users))


def _failed(shards: list[list[Journal]], missed: list[str], before: list[str]) -> dict[str, bool]:
    # Where two shards ran one case, a pass in one does not cancel a failure in the other.
    fresh = [case for sessions in shards for case in failures_after(sessions, [])]
    settled = {case for shard in shards for s in shard for case in _settled(s)}
    unsettled = {*before, *missed} - settled
    return dict.fromkeys(sorted(unsettled.union(fresh)), True)


def _seen(shards: list[list[Journal]], before: list[str]) -> list[str]:
    return sorted(
        {*before, *(case for shard in shards for s in shard for case in s.selected or ())}
    )


def _rewrite(path: Path, change: Callable[[list[str]], object]) -> None:
    files.rewrite(path, lambda: json.dumps(change(_names_in(path)), indent=2).encode())


def _names_in(path: Path) -> list[str]:
    try:
        return list(map(str, json.loads(path.read_bytes())))
    except (OSError, ValueError, TypeError):
        return []
