"""The verdict, on journals that the tests write."""

import itertools
import shutil

import pytest

from accelshard.base.errors import Error
from accelshard.pool.fit import CHOICE, FAULT, HARDWARE
from accelshard.results.job import Job, end_job
from accelshard.results.journal import (
    BAZEL_DRIVER,
    EXEC,
    PYTEST,
    SHARDS,
    End,
    Header,
    Journal,
    JournalWriter,
    LeftOut,
    Parameters,
    Problem,
    Selection,
    Start,
    line_of,
    read_journals,
)
from accelshard.results.outcome import Outcome
from accelshard.results.sessions import Collected
from accelshard.results.verdict import verdict

NUMBERS = itertools.count()
BOTH = Selection(tests=("a", "b"))
A, B = Outcome(test="a"), Outcome(test="b")
B_FAILS = Outcome(test="b", result="failed")


def journal(*entries, writer=PYTEST, **header):
    unique = str(next(NUMBERS))
    header = Header(writer=writer, process=unique, command=unique).replace(**header)
    return Journal("".join(map(line_of, [header, *entries])))


def job(*pytests, writer=EXEC, shard="", **end):
    return Job([*pytests, journal(End(**end), writer=writer, shard=shard)])


def left_out(cause):
    return LeftOut(tests=("b",), cause=cause, reason="why")


@pytest.mark.parametrize(
    ("pytests", "status"),
    [
        ([], 0),
        ([journal(BOTH, A, B, End())], 0),
        ([journal(BOTH, A, B)], 0),  # a hook skipped Python's slow exit
        ([journal(BOTH, End())], 0),  # --collect-only
        ([journal(BOTH, A, B_FAILS, End())], 0),  # the script has forgiven it
        ([journal(BOTH, A, B_FAILS, End(status=1, is_early=True))], 0),
        ([journal(BOTH, A, B_FAILS)], 1),
        ([journal(BOTH, A, B_FAILS, End(is_early=True))], 1),
        ([journal(BOTH, Start(test="a")), journal(BOTH, A, B, End())], 1),  # for another backend
        ([journal(BOTH, Start(test="a")), journal(BOTH, A, B, End(), is_last_failed=True)], 0),
        ([journal(BOTH, A), journal(Selection(tests=("b",)), B, End(), directory="other")], 125),
        ([journal(process="1"), journal(BOTH, A, B, End(), process="1")], 0),  # it called exec
        ([journal(BOTH, A, Start(test="b"))], 1),
        ([journal(BOTH, A, Start(test="b"), End(is_early=True))], 1),
        ([journal(BOTH, A, Start(test="b"), B.replace(is_final=False))], 1),
        ([journal(BOTH, A)], 125),
        ([journal()], 125),
        ([journal(End(is_early=True))], 125),
        ([journal(BOTH, A, Start(test="b")), journal(Selection(tests=("b",)), B, End())], 0),
        ([journal(BOTH, Start(test="a")), journal(Selection(tests=("b",)), B, End())], 1),
        ([journal(BOTH, A, B, End()), journal(BOTH, Start(test="a"))], 1),
        ([journal(command="x"), journal(BOTH, A, B, End(), command="x")], 0),
        ([journal(command="x"), journal(BOTH, A, B, End(), command="y")], 125),
        ([journal(BOTH, A, left_out(CHOICE), End(), require_all=True)], 0),
        ([journal(BOTH, A, left_out(HARDWARE), End())], 0),
        ([journal(BOTH, A, left_out(HARDWARE), End(), require_all=True)], 125),
        ([journal(BOTH, A, left_out(FAULT), End())], 125),
    ],
)
def test_a_command_that_exits_with_0_must_account_for_its_cases(pytests, status):
    found = verdict([job(*pytests)])
    assert found.status == status
    assert any(line.startswith("error: ") for line in found.lines) == bool(status)


@pytest.mark.parametrize("status", [3, -11])
def test_a_commands_own_failure_stands(status):
    found = verdict([job(journal(BOTH, Start(test="a")), status=status)])
    assert (found.status, found.lines) == (status, ())


def shard(*entries, **end):
    return job(journal(*entries, End()), writer=SHARDS, **end)


def pairing(digest):
    return Parameters(function="f", values="v", pairing=digest)


@pytest.mark.parametrize(
    ("shards", "status", "counts"),
    [
        ([shard(Collected.of("ab"), A), shard(Collected.of("ab"), B)], 0, "2 passed, 0 failed"),
        ([shard(Collected.of("ab"), A), shard(Collected.of("bc"), B)], 125, "2 passed, 0 failed"),
        ([shard(pairing("x")), shard(pairing("y"))], 125, "2 passed, 0 failed"),
        ([shard(Collected.of("ab"), A), shard(status=3)], 3, "1 passed, 1 failed"),
        ([shard(status=-2, was_stopped=True), shard(status=1)], 1, "0 passed, 1 failed, 1 stopped"),
        ([shard(), shard(ignored_sharding=True)], 125, "1 passed, 1 failed"),
        ([shard(), shard(is_early=True)], 1, "1 passed, 1 failed"),
        ([shard(), Job([journal(writer=SHARDS)])], 125, "1 passed, 1 failed"),
    ],
)
def test_shards_are_judged_together(shards, status, counts):
    found = verdict(shards)
    assert (found.status, found.lines[-1]) == (status, f"2 shards: {counts}")


@pytest.mark.parametrize(
    ("entries", "status", "counts"),
    [
        ([A, B, End()], 0, "2 passed"),
        ([A, B.replace(result="flaky"), End()], 0, "1 passed, 1 flaky"),
        ([A, B.replace(is_retry=True), End()], 0, "1 passed, 1 passed on retry"),
        ([A, B.replace(result="timeout"), End(status=3)], 3, "1 passed, 1 timed out"),
        ([A, B.replace(result="failed_to_build"), End()], 125, "1 passed, 1 failed to build"),
        ([A, B.replace(is_final=False), End()], 125, "1 passed, 1 not run"),  # a wrapper's word
        ([A, left_out(HARDWARE), End()], 0, "1 passed, 1 left out"),
        ([A, left_out(FAULT), End()], 125, "1 passed, 1 left out"),
        ([A, B, Problem(), Problem(status=1), End()], 1, "2 passed"),
        ([LeftOut(tests=("a", "b"), cause=HARDWARE), End(status=4)], 4, "2 left out"),
        ([LeftOut(tests=("a", "b"), cause=FAULT), End(status=4)], 125, "2 left out"),
    ],
)
def test_bazel_must_report_a_pass_for_each_test(entries, status, counts):
    found = verdict([Job([journal(BOTH, *entries, writer=BAZEL_DRIVER)])])
    assert (found.status, found.lines[-1]) == (status, f"2 tests: {counts}")


def test_a_journal_that_is_cut_anywhere_before_its_last_result_is_no_pass():
    entries = [Header(writer=PYTEST), BOTH, Start(test="a"), A, Start(test="b"), B]
    text = "".join(map(line_of, entries))
    for length in range(len(line_of(entries[0])), len(text) + 1):
        assert (verdict([job(Journal(text[:length]))]).status == 0) == (length == len(text))


def test_journals_are_judged_alike_in_another_folder(tmp_path):
    name = "t.py::a[x=1;y,\n \\ é \udcff]"
    JournalWriter(str(tmp_path / "here"), Header(writer=PYTEST)).add(
        Selection(tests=(name, "b")), B, Start(test=name)
    )
    here = verdict([end_job(str(tmp_path / "here"), Header(shard="1/2"), End())])
    shutil.move(tmp_path / "here", tmp_path / "there")
    assert verdict([Job(read_journals(str(tmp_path / "there")))]) == here
    assert (here.status, name in here.lines[0], "shard 1/2" in here.lines[0]) == (1, True, True)


def test_a_later_release_may_add_to_the_format_but_not_change_it(tmp_path):
    text = "journal format=1;writer=pytest;new=1\nnews of anything\nselected tests=a\n"
    (tmp_path / "0.journal").write_text(text + "outcome test=a;result=passed;new=1\nend \n")
    [read] = read_journals(str(tmp_path))
    assert (read.finished, read.is_cut_short) == ({"a"}, False)
    (tmp_path / "0.journal").write_text("journal format=2;release=9.0\n")
    with pytest.raises(Error, match=r"later release, 9\.0"):
        read_journals(str(tmp_path))
