"""Running one of our functions in a child, on accelshard's own Python and packages."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any, TypeVar

import accelshard
from accelshard.base.errors import Error

Result = TypeVar("Result")

HOME = os.path.dirname(os.path.abspath(accelshard.__path__[0]))
_BOOTSTRAP = (
    "import importlib, sys; _, module, function, argument, paths, *_ = sys.argv; "
    "sys.path += paths.split('\\n'); "
    "getattr(importlib.import_module(module), function)(argument)"
)


def command(function: Callable[[str], None], argument: str) -> list[str]:
    """Nothing of the test's is in the child's sight."""
    isolation = "-IS" if accelshard.library_path else "-I"
    python = accelshard.interpreter or sys.executable
    called = [function.__module__, function.__name__, argument]
    paths = "\n".join([HOME, *accelshard.library_path])
    return [python, isolation, "-c", _BOOTSTRAP, *called, paths]


def call(function: Callable[..., Result], *arguments: object) -> Result:
    """For the plugin, whose Python may lack our packages. All that passes must fit in JSON."""
    if not accelshard.interpreter:  # no wrapper lent us to this Python, so we are installed in it
        return function(*arguments)
    child = subprocess.run(
        command(_serve, f"{function.__module__}:{function.__name__}"),
        input=json.dumps(arguments),
        capture_output=True,
        errors="replace",
        check=False,
    )
    if child.returncode:
        words = child.stderr.strip().rpartition("\n")[2]
        raise Error(f"{function.__name__} failed in a child: {words}", "install accelshard again")
    answer = json.loads(child.stdout)
    if "cause" in answer:
        raise Error(answer["cause"], answer["fix"])
    result: Result = answer["result"]
    return result


def _serve(name: str) -> None:
    module, _, function = name.partition(":")
    answer: dict[str, Any]
    try:
        answer = {"result": getattr(import_module(module), function)(*json.load(sys.stdin))}
    except Error as error:
        answer = {"cause": error.cause, "fix": error.fix}
    json.dump(answer, sys.stdout)
