"""The workspace's names for repositories."""

import pytest

from accelshard.bazel.repositories import read_aliases, spellings

MODULE = """
module(name = "project", repo_name = "own")
NAME = "kernels"
bazel_dep(name = NAME, repo_name = "k")
bazel_dep(name = "plain", repo_name = None)
bazel_dep(name = "taken")
include("//deps:more.MODULE.bazel")
include("//:missing.MODULE.bazel")
"""
INCLUDED = """
tools = use_extension("//:tools.bzl", "tools")
use_repo(tools, "same", short = "long", unknown = "a" + "b", **{"with-dash": "other"})
include("//deps:more.MODULE.bazel")
"""


@pytest.mark.parametrize(("workspace", "added"), [("old", {"old": ""}), ("taken", {})])
def test_every_way_to_rename_a_repository_is_read(tmp_path, workspace, added):
    (tmp_path / "WORKSPACE").write_text(f'workspace(name = "{workspace}")')
    (tmp_path / "MODULE.bazel").write_text(MODULE)
    (tmp_path / "deps").mkdir()
    (tmp_path / "deps/more.MODULE.bazel").write_text(INCLUDED)
    renamed = {"project": "", "own": "", "k": "kernels", "short": "long", "with-dash": "other"}
    assert read_aliases(tmp_path) == renamed | added


@pytest.mark.parametrize("text", [b"module(", b"\0\xff", b"(" * 5000], ids=["open", "nul", "deep"])
def test_a_file_that_does_not_parse_is_passed_over(tmp_path, text):
    (tmp_path / "WORKSPACE.bazel").write_text('workspace(name = "old")')
    (tmp_path / "MODULE.bazel").write_bytes(text)
    assert read_aliases(tmp_path) == {"old": ""}


@pytest.mark.parametrize(
    ("pattern", "added"),
    [("@k//a/...", ["@kernels//a/..."]), ("@own//:t", ["//:t"]), ("@@k//:t", []), ("//k:k", [])],
)
def test_only_an_apparent_name_gains_a_spelling(pattern, added):
    assert spellings(pattern, {"k": "kernels", "own": ""}) == (pattern, *added)
