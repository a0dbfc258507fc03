"""The files of a results folder: cut off, damaged, foreign and copied about."""

import os
from pathlib import Path

import pytest

from accelshard.base.errors import Error
from accelshard.results.journal import End, add_to_results

from support.kept import KILLED, ran
from support.machine import assert_refused


def test_a_file_that_is_cut_anywhere_is_no_pass_and_keeps_its_finished_cases(results):
    file = Path(results.job("", "a", "b"))
    whole = file.read_bytes()
    begun, a_has_ended = (whole.index(b"\n", whole.index(w)) for w in (b"-driver", b"test=a;res"))
    for length in range(0, len(whole), 3):
        file.write_bytes(whole[:length])
        if length <= begun:
            with pytest.raises(Error, match=file.name):
                results.verdict()
        else:
            assert results.verdict()[0] == 125
            assert ((0, "a") in results.merged().cases) == (length > a_has_ended)


def test_a_changed_byte_is_noticed_anywhere(results):
    file = Path(results.job("", "a", ran("b", "failed")))
    whole = file.read_bytes()
    for place in range(0, len(whole) - 1, 3):
        file.write_bytes(whole[:place] + bytes([whole[place] ^ 4]) + whole[place + 1 :])
        with pytest.raises(Error, match=file.name):
            results.verdict()


def test_a_line_that_a_killed_pytest_left_unfinished_is_no_damage(results):
    file = results.job("", "a", selected="ab", status=KILLED)
    with open(file, "a") as end:
        end.write("0123abcd 0 outcome test=b;res")
    add_to_results(file, End(status=-9))
    assert "it ended with signal 9, with 1 case to go" in results.verdict()[1]


def test_files_may_be_renamed_nested_and_given_other_line_ends(results):
    files = [results.job("", "a", ran("b", "failed")), results.job("", "b", resumes=True)]
    (results.path / ".DS_Store").touch()
    for number, file in enumerate(map(Path, files)):
        (folder := results.path / f"artifact {number}").mkdir()
        (folder / "j.journal").write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
        file.write_bytes(file.read_bytes().rpartition(b" end ")[0])  # an earlier copy
    assert results.verdict()[0] == 0


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("slurm-1.out", b"text", "is not a journal"),
        ("x.journal", os.urandom(4096), "is not a journal"),
        ("x.journal", b"", "is empty"),
        ("x.journal", b"accelshard results, format 1\n", "is damaged"),
        ("x.journal", b"accelshard results, format 2\n", "later release"),
    ],
    ids=["foreign", "binary", "empty", "bare", "later"],
)
def test_a_foreign_or_damaged_file_is_refused_by_name(results, machine, name, content, words):
    results.job("", "a", "b")
    (results.path / name).write_bytes(content)
    assert_refused(machine.run("merge", results.path), name, words)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("merge", "nothing to merge"),
        ("merge absent", "absent does not exist"),
        ("merge .", "no run has kept its results in ."),
        ("report . --since 1h", "clocks may differ"),
        ("pytest --resume", "add --results"),
        ("pytest --results=", "--results is empty"),
        ("pytest --results /proc/x", "cannot keep results in /proc/x"),
        ("exec --results r -- true", "add --shard"),
    ],
)
def test_a_bad_request_is_refused(machine, arguments, words):
    assert_refused(machine.run(*arguments.split()), words)
