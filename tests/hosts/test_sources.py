"""What counts as the same sources."""

import shutil
import subprocess

import pytest

from accelshard.base.errors import Error
from accelshard.results.sources import importable, origin_of


def git(folder, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    subprocess.run(["git", *identity, *arguments], cwd=folder, check=True, capture_output=True)


def write(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with (folder / name).open("a") as file:
            file.write("1\n")


def commit(folder):
    for command in ("init", "add -A", "commit -m text"):
        git(folder, *command.split())


@pytest.fixture(params=["git", "plain"])
def project(request, tmp_path):
    write(folder := tmp_path / "project", "test_a.py", "lib/kernel.cu", "lib/data.json")
    if request.param == "git":
        commit(folder)
    return folder


@pytest.mark.parametrize(
    "name", ["test_a.py", "lib/kernel.cu", "new/conftest.py", "lib/build/__init__.py"]
)
def test_a_change_to_code_is_named(project, name):
    before = origin_of(project)
    write(project, name)
    assert before.difference(origin_of(project)) == f"different sources ({name})"


def test_another_checkout_is_the_same_despite_what_runs_leave(project, tmp_path):
    copy = shutil.copytree(project, tmp_path / "elsewhere")
    write(copy, "ran.log", "out/r.xml", "env/pyvenv.cfg", "env/lib/x.py", ".tox/x.py")
    assert origin_of(copy) == origin_of(project)


def test_in_git_any_tracked_file_counts_but_for_the_durations(tmp_path):
    write(tmp_path, "data.json", "a/test_a.py", ".accelshard-durations.json", "sub/x.txt")
    commit(tmp_path / "sub")
    commit(tmp_path)
    first = origin_of(tmp_path)
    write(tmp_path, ".accelshard-durations.json")
    assert origin_of(tmp_path) == first
    assert "the folder of the tests" in first.difference(origin_of(tmp_path / "a"))
    for name in ("sub/x.txt", "data.json"):
        before = origin_of(tmp_path)
        write(tmp_path, name)
        assert name in before.difference(origin_of(tmp_path))
    commit(tmp_path)
    assert "different commits" in first.difference(origin_of(tmp_path))


def test_a_link_to_a_folder_of_tests_is_followed_once(tmp_path):
    write(tmp_path, "project/conftest.py", "elsewhere/test_a.py")
    (tmp_path / "project/tests").symlink_to("../elsewhere")
    (tmp_path / "elsewhere/again").symlink_to(".")
    files = [line.split()[1] for line in origin_of(tmp_path / "project").files]
    assert files == ["conftest.py", "tests/test_a.py"]


def test_a_checkout_that_git_distrusts_is_not_taken_for_a_plain_folder(tmp_path, monkeypatch):
    write(tmp_path, "data.json")
    commit(tmp_path)
    monkeypatch.setenv("GIT_TEST_ASSUME_DIFFERENT_OWNER", "1")
    for scope in ("GLOBAL", "SYSTEM"):
        monkeypatch.setenv(f"GIT_CONFIG_{scope}", "/dev/null")
    with pytest.raises(Error, match=r"safe\.directory"):
        origin_of(tmp_path)


def test_a_project_in_a_folder_that_git_ignores_is_read_whole(tmp_path):
    write(tmp_path, "scratch/test_a.py")
    (tmp_path / ".gitignore").write_text("scratch")
    commit(tmp_path)
    before = origin_of(tmp_path / "scratch")
    write(tmp_path, "scratch/test_a.py")
    assert before != origin_of(tmp_path / "scratch")


@pytest.mark.parametrize("name", ["pkg/a.py", "pkg/ops.so", "torch-2.1.dist-info/METADATA"])
def test_what_python_can_import_from_elsewhere_counts_too(tmp_path, name):
    write(tmp_path, "pkg/__init__.py")
    before = importable([str(tmp_path)], ())
    write(tmp_path, name)
    assert importable([str(tmp_path)], ()) != before
