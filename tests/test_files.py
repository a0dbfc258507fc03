"""The files that accelshard rewrites."""

import json

import filelock
import pytest

from accelshard.base import files
from accelshard.base.errors import Error
from accelshard.results import durations

from support.machine import ACCELSHARD, PATIENCE, assert_refused


def test_a_reader_of_the_bazelrc_keeps_the_whole_old_one(machine):
    machine.simulate("1xh100").ok("bazelrc", "-o", "a.bazelrc")
    path = machine.cwd / "a.bazelrc"
    before = path.read_text()
    with path.open() as reader:
        machine.ok("bazelrc", "-o", path, "--prefix=new_")
        assert reader.read() == before
    assert "new_cpu" in path.read_text()


def test_a_write_that_fails_half_way_leaves_the_old_file(machine):
    machine.simulate("1xh100").ok("bazelrc", "-o", "a.bazelrc")
    before = (machine.cwd / "a.bazelrc").read_text()
    result = machine.call("prlimit", "--fsize=2000", ACCELSHARD, "bazelrc", "-o", "a.bazelrc")
    assert_refused(result, "cannot write a.bazelrc: File too large")
    assert [path.read_text() for path in machine.cwd.iterdir()] == [before]


@pytest.mark.oldest
def test_a_link_and_a_mode_are_kept_and_nothing_is_left_beside(machine):
    real = machine.write("shared/real.bazelrc", "", 0o640)
    (machine.cwd / "link").symlink_to(real)
    machine.ok("bazelrc", "-o", "link")
    assert (machine.cwd / "link").is_symlink()
    assert (real.stat().st_mode & 0o777, list(real.parent.iterdir())) == (0o640, [real])
    assert real.read_text() == machine.ok("bazelrc", "-o", "/dev/stdout") != ""


def test_neither_a_redirected_stream_nor_the_users_own_lock_is_in_the_way(machine):
    script = "(flock . accelshard bazelrc -o a; accelshard bazelrc -o /dev/stdout; echo end) >> log"
    machine.call("sh", "-ec", script)
    assert (machine.cwd / "log").read_text() == (machine.cwd / "a").read_text() + "end\n"


def test_a_file_that_is_mounted_is_written_in_place(machine, as_root):
    outside, _ = machine.write("outside", ""), machine.write("inside", "")
    script = "mount --bind outside inside && accelshard bazelrc -o inside"
    assert machine.call("unshare", "--mount", "sh", "-c", script).returncode == 0
    assert "test:cpu" in outside.read_text()


@pytest.mark.oldest
def test_merges_at_once_lose_nothing(machine):
    parts = [machine.write(f"{n}.json", json.dumps({f"case{n}": n})) for n in range(12)]
    many = {f"old{n}": 1 for n in range(30_000)}  # so that the merges overlap
    output = machine.write("all.json", json.dumps(many))
    merges = [machine.start("merge-durations", "-o", output, part) for part in parts]
    assert [merge.wait(PATIENCE) for merge in merges] == [0] * 12
    assert json.loads(output.read_text()) == many | {f"case{n}": n for n in range(12)}


@pytest.mark.oldest
def test_when_the_lock_is_refused_the_file_is_untouched_and_the_figures_kept(machine, monkeypatch):
    monkeypatch.setattr(files, "LOCK_PATIENCE", 0)
    path = machine.write(durations.FILE_NAME, '{"old": 1}')
    lock = filelock.FileLock(machine.cwd / f".{path.name}.lock")
    with lock, pytest.raises(Error, match=r"had it locked.*merge-durations"):
        durations.record(str(path), {"new": 2})
    assert path.read_text() == '{"old": 1}'
    machine.ok("merge-durations")
    assert json.loads(path.read_text()) == {"old": 1, "new": 2}
