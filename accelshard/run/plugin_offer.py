"""Offering the pytest plugin to a test's Python, and finding out whether it was taken."""

from __future__ import annotations

import os

from accelshard.errors import say

LOAD_PLUGIN = ("-p", "accelshard")
RECEIPT_VARIABLE = "ACCELSHARD_RECEIPT"  # a file that the plugin makes as it loads
_PLUGIN_PATH = os.path.join(os.path.dirname(os.path.dirname(__file__)), "pytest_plugin", "site")
_PYTESTS = {"pytest", "py.test", "-mpytest"}


def _words(command: list[str]) -> set[str]:
    return {os.path.basename(word) for argument in command for word in argument.split()}


def plugin_variables(
    command: list[str], environ: dict[str, str], excluding: bool
) -> dict[str, str]:
    """Offer the plugin to a Python that lacks it, wherever pytest may need it."""
    wanted = (
        excluding
        or _words(command) & _PYTESTS
        or environ.keys() & {"TEST_TOTAL_SHARDS", "TESTBRIDGE_TEST_ONLY"}
        # Under Bazel the command is a stub, which does not show whether it will call pytest.
        or environ.keys() & {"BAZEL_TEST", "TEST_SRCDIR"}
    )
    paths = environ["PYTHONPATH"].split(":") if environ.get("PYTHONPATH") else []
    if not wanted or _PLUGIN_PATH in paths:
        return {}
    return {"PYTHONPATH": ":".join([*paths, _PLUGIN_PATH])}


def with_plugin(command: list[str], environ: dict[str, str]) -> list[str]:
    """Name the plugin to a pytest that will not look for it.

    Only where the command is pytest itself: one that cannot see PYTHONPATH would refuse to start.
    """
    words = _words([*command, environ.get("PYTEST_ADDOPTS", "")])
    is_off = environ.get("PYTEST_DISABLE_PLUGIN_AUTOLOAD") or "--disable-plugin-autoload" in words
    if not is_off or words & {"no:accelshard", "-pno:accelshard"}:
        return command
    program = os.path.basename(command[0])
    if program in _PYTESTS:
        return [command[0], *LOAD_PLUGIN, *command[1:]]
    if program.startswith("python") and command[1:3] == ["-m", "pytest"]:
        return [*command[:3], *LOAD_PLUGIN, *command[3:]]
    return command


def expects_plugin(command: list[str]) -> bool:
    words = _words(command)
    return bool(words & _PYTESTS) and words.isdisjoint({"install", "--version", "-V"})


class Receipt:
    def __init__(self, environ: dict[str, str]) -> None:
        folder = environ.get("TEST_TMPDIR") or environ.get("TMPDIR") or "/tmp"
        self._path = os.path.abspath(f"{folder}/accelshard-{os.urandom(8).hex()}")
        self._can_tell = os.access(folder, os.W_OK)
        self.variables = {RECEIPT_VARIABLE: self._path}

    def check(self, status: int) -> None:
        try:
            os.unlink(self._path)
        except OSError:
            if self._can_tell and status >= 0:
                say(
                    "warning: pytest did not load accelshard's plugin, so no case was excluded, "
                    "and any workers shared one lease; keep PYTHONPATH and drop python's -I and "
                    "-E, or install accelshard beside pytest; with autoload off, add -p accelshard"
                )
