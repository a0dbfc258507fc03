"""Writes the report files that were asked for, from what the shards left, even after a crash."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from xml.etree.ElementTree import Element

from accelshard.base import files
from accelshard.base.errors import Error, say
from accelshard.base.values import for_shard
from accelshard.merging import cache, junit, replay, transcript
from accelshard.merging.requests import REPLAY_FLAGS, DurationsFile, OutputFile
from accelshard.merging.shard import Shard
from accelshard.results import durations
from accelshard.results.journal import Journal
from accelshard.results.outcome import ERROR, SKIPPED, Outcome
from accelshard.results.sessions import collected_by

Sources = dict[int, tuple[Shard, Journal, Path]]  # by shard: its last pytest to write the file


def merge(shards: list[Shard], junit_xml: Path | None, *, is_final: bool = True) -> bool:
    """Write every report file, and say whether all were written. One failure stops no other."""
    steps: list[Callable[[], None]] = []
    wanted: dict[str, list[Shard]] = defaultdict(list)
    if junit_xml:
        for shard in shards:
            wanted[for_shard(str(junit_xml), shard.index)].append(shard)
    steps += [partial(_write_junit, Path(path), these) for path, these in wanted.items()]
    steps.append(lambda: cache.update([each.pytests for each in shards], _never_collected(shards)))
    outputs: dict[tuple[str, str], Sources] = defaultdict(dict)
    for shard in shards:
        for session in shard.pytests:
            for file in session.entries(OutputFile):
                sources = outputs[file.format, file.destination]
                sources[shard.index] = shard, session, Path(file.part)
    has_passed = not any(shard.job.problem for shard in shards)
    for (kind, destination), sources in outputs.items():
        if kind == "junit":
            steps.append(partial(_write_pytests_junit, Path(destination), sources, len(shards)))
        else:
            steps.append(partial(_write, kind, Path(destination), sources, has_passed, is_final))
    successes = list(map(_succeeds, steps))
    return all(successes)


def _never_collected(shards: list[Shard]) -> list[str]:
    """List the cases that the other shards left to one which failed before it could name them."""
    firsts = {shard.index: shard.pytests[0] for shard in shards if shard.pytests}
    selections = {
        index: each.selected for index, each in firsts.items() if each.selected is not None
    }
    if not any(s.job.problem and not (s.was_stopped or s.index in selections) for s in shards):
        return []
    suite = frozenset().union(*(collected_by(each) or () for each in firsts.values()))
    return sorted(suite.difference(*selections.values()))


def merge_durations(shards: list[Shard]) -> bool:
    def merge_part(shard: Shard, path: Path) -> None:
        part = durations.part_of(path, shard.index, shard.total)
        durations.update(path, durations.read(part))
        part.unlink()

    parts = [
        (shard, Path(file.path))
        for shard in shards
        for file in {file for session in shard.pytests for file in session.entries(DurationsFile)}
    ]
    return all(_succeeds(partial(merge_part, *part)) for part in parts)


def _succeeds(step: Callable[[], None]) -> bool:
    try:
        step()
    except Error as error:
        say(str(error))
        return False
    return True


def _write_junit(path: Path, shards: list[Shard]) -> None:
    junit.write(path, [suite for shard in shards for suite in _suites(shard)])


def _suites(shard: Shard) -> list[Element]:
    suites = [suite for session in shard.pytests for suite in _session_suites(shard, session)]
    xml, log = shard.file("xml"), shard.file("log")
    if xml.exists() and xml.stat().st_size:
        # It may be a copy of a pytest's own file, and a script may have edited it since.
        latest = _read(shard, xml)
        copied = {_identity(suite) for suite in latest}
        suites = [suite for suite in suites if _identity(suite) not in copied] + latest
    elif shard.pytests and not suites:  # pytest's junitxml plugin is off
        suites = [junit.suite_of(str(shard), session.results) for session in shard.pytests]
    elif log.exists() and not shard.pytests:
        results, running = transcript.read(log)
        suites.append(junit.suite_of(str(shard), results | _as_ended(shard, running)))
    if shard.job.problem and not shard.was_stopped and not junit.shows_failure(suites):
        suites.append(_error_suite(shard, shard.job.problem))
    return suites


def _error_suite(shard: Shard, message: str) -> Element:
    return junit.suite_of(str(shard), {str(shard): Outcome(result=ERROR, message=message)})


def _identity(suite: Element) -> object:
    return suite.get("timestamp") or suite


def _session_suites(shard: Shard, session: Journal) -> list[Element]:
    if session.is_cut_short:  # pytest's own file, if any, shows the running case as a pass
        return [junit.suite_of(str(shard), _partial_results(shard, session))]
    return _read(shard, shard.xml_of(session)) if shard.xml_of(session).exists() else []


def _read(shard: Shard, xml: Path) -> list[Element]:
    suites, damage = junit.read(xml)
    if damage:
        problem = f"its XML does not parse ({damage}), so cases may be missing from the report"
        say(f"warning: {shard}: {problem}")
        suites.append(_error_suite(shard, problem))
    return suites


def _partial_results(shard: Shard, session: Journal) -> dict[str, Outcome]:
    """Give the results of a pytest that was cut short, from its journal."""
    results = session.results | _as_ended(shard, session.running)
    results |= {name: result for name, result in session.results.items() if result.has_failed}
    if not shard.was_stopped and not session.running:
        results[str(shard)] = Outcome(
            result=ERROR, message=shard.job.problem or "pytest was cut short"
        )
    return results


def _as_ended(shard: Shard, running: set[str]) -> dict[str, Outcome]:
    if shard.was_stopped:
        result = Outcome(result=SKIPPED, message="stopped, since another shard failed")
    else:
        result = Outcome(
            result=ERROR, message=f"was running when {shard} ended: {shard.job.problem or 'early'}"
        )
    return dict.fromkeys(sorted(running), result)


def _write_pytests_junit(path: Path, sources: Sources, total: int) -> None:
    """Write pytest's own --junitxml file, unless one pytest had it to itself and wrote it."""
    sessions = [(shard, session) for shard, session, _ in sources.values()]
    if total > 1 or any(session.is_cut_short for _, session in sessions):
        junit.write(path, [suite for pair in sessions for suite in _session_suites(*pair)])


def _write(kind: str, path: Path, sources: Sources, has_passed: bool, is_final: bool) -> None:
    parts = [part for _, _, part in sources.values() if part.is_file()]
    unwritten: dict[str, Outcome] = {}
    for shard, session, _ in sources.values():
        if session.is_cut_short:
            results, finished = _partial_results(shard, session), session.finished
            unwritten |= {name: each for name, each in results.items() if name not in finished}
    if parts in ([], [path]) and not any(each.is_cut_short for _, each, _ in sources.values()):
        return  # one shard had the file to itself
    try:
        if kind in REPLAY_FLAGS:
            pytests = [session for _, session, _ in sources.values()]
            statuses = (each.end.status for each in pytests if each.end and each.end.status)
            status = 0 if has_passed else min(statuses, default=1)
            seconds = max(shard.seconds for shard, _, _ in sources.values())
            replay.replay(kind, path, pytests, unwritten, status=status, seconds=seconds)
        elif kind != "lines":
            raise ValueError("accelshard does not know its format")
        elif is_final or path not in parts:  # or it would be merged again, as that shard's part
            files.rewrite(path, lambda: b"".join(map(Path.read_bytes, parts)))
    except ValueError as error:
        if is_final:
            advice = f"; read each shard's, such as {parts[0]}" if parts else ""
            say(f"warning: {path} is not merged: {error}{advice}")
        return
    for part in parts:
        if is_final and part != path:
            part.unlink()
