"""Makes the pytest plugin available to a test's Python, which may not have it installed."""

from __future__ import annotations

import os

from accelshard.wrapper.environment import PYTEST_VARIABLE

LOAD_PLUGIN = ("-p", "accelshard")
_PLUGIN_PATH = os.path.join(os.path.dirname(os.path.dirname(__file__)), "pytest_plugin", "site")
_PYTESTS = {"pytest", "py.test", "-mpytest"}
_NO_TESTS_RUN = {"install", "--version", "-V"}
_TURNED_OFF = {"no:accelshard", "-pno:accelshard"}
_AUTOLOAD_OFF = "PYTEST_DISABLE_PLUGIN_AUTOLOAD"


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
    options = [*command, *environ.get("PYTEST_ADDOPTS", "").split()]
    is_autoload_off = environ.get(_AUTOLOAD_OFF) or "--disable-plugin-autoload" in options
    if not is_autoload_off or _TURNED_OFF.intersection(options):
        return command
    program = os.path.basename(command[0])
    if program in _PYTESTS:
        return [command[0], *LOAD_PLUGIN, *command[1:]]
    if program.startswith("python") and command[1:3] == ["-m", "pytest"]:
        return [*command[:3], *LOAD_PLUGIN, *command[3:]]
    return command


def expects_pytest(command: list[str], environ: dict[str, str], excluding: bool) -> bool:
    """Say whether the plugin should load for a command. Of a script, nobody can tell."""
    words = _words(command)
    runs_pytest = words & _PYTESTS and words.isdisjoint(_NO_TESTS_RUN)
    is_expected = runs_pytest or (excluding and environ.get(_AUTOLOAD_OFF))
    is_unwanted = not excluding and words & _TURNED_OFF
    is_inner = environ.keys() & {PYTEST_VARIABLE, "PYTEST_XDIST_WORKER"}
    is_for_another = "accelshard" in words and "-p" not in words  # which has a folder of its own
    return bool(is_expected and not (is_unwanted or is_inner or is_for_another))
