"""In a worker: noticing who changes the lease's masks."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial, wraps
from os import environ, fsdecode, fsencode, putenv, unsetenv
from subprocess import Popen
from traceback import walk_stack
from typing import Any

from accelshard.wrapper.launch import original_environment

Masks = dict[str, str | None]  # None: it is unset
_PLACE_OF_ENV = 7  # among the arguments of Popen._execute_child


class MaskCheck:
    def __init__(
        self, names: Iterable[str], tell: Callable[..., None], ask: Callable[..., None]
    ) -> None:
        self._tell, self._ask = tell, ask
        leased = original_environment()
        self._masks: Masks = {name: leased[name] for name in names if name in leased}
        self._told: list[Masks] = []  # during the running case
        self._by_wider_fixture: Masks = {}
        self._is_touched = False
        self._encoded_names = set(map(fsencode, self._masks))

    def _changed(self) -> Masks:
        return {n: now for n, then in self._masks.items() if (now := environ.get(n)) != then}

    def _picked_in(self, variables: Mapping[Any, Any]) -> Masks:
        """Give the masks that name other devices than they did."""
        given = {
            fsdecode(name): fsdecode(text)
            for name, text in variables.items()
            if fsencode(name) in self._encoded_names
        }
        return {name: text for name, text in given.items() if text not in ("", self._masks[name])}

    def _tell_once(self, changed: Masks) -> None:
        if changed and changed not in self._told:
            self._told.append(changed)
            self._tell("case_sets_masks", masks=changed)

    def start(self) -> Masks:
        """Give what conftests and imports have changed, for which no case is to blame."""
        changed = self._changed()
        self._masks |= changed
        os.putenv = partial(self._note, putenv)
        os.unsetenv = partial(self._note, unsetenv)
        self._watch_subprocesses()
        return changed

    def _note(self, change: Callable[..., None], name: Any, *value: Any) -> None:
        """Stand in for putenv and unsetenv, to see a change even if the case undoes it."""
        change(name, *value)
        if name in self._encoded_names:
            self._is_touched = True
            # Unsetting is also a step in restoring the environment, so it is judged at the end.
            if value and (picked := self._picked_in({name: value[0]})):
                if hook := _calling_hook():
                    self._ask("conftest_sets_masks", culprit=f"the hook {hook}", masks=picked)
                self._tell_once(picked)

    def _watch_subprocesses(self) -> None:
        """Check each subprocess's `env`, in which cases pick devices for servers and ranks."""
        popen: Any = Popen
        execute = popen._execute_child

        @wraps(execute)
        def execute_child(*arguments: Any) -> None:
            __tracebackhide__ = True
            execute(*arguments)
            self._tell_once(self._picked_in(arguments[_PLACE_OF_ENV] or {}))

        popen._execute_child = execute_child

    @contextmanager
    def around_fixture(self, fixturedef: Any, request: Any) -> Iterator[None]:
        """Watch the set-up of a fixture that is wider than a case, or is used automatically."""
        before = self._changed()
        yield
        if (changed := self._changed()) == before:
            return
        if fixturedef.scope != "function":
            self._by_wider_fixture = changed
        else:  # one that empties the environment for its case picks no device
            changed = {name: text for name, text in changed.items() if text is not None}
        is_for_all = fixturedef.scope == "session" or is_autouse(fixturedef, request)
        if is_for_all and getattr(fixturedef.func, "__module__", "").endswith("conftest"):
            culprit = f"the fixture {fixturedef.argname}"
            self._ask("conftest_sets_masks", culprit=culprit, masks=changed)

    def note_phase(self) -> None:
        if self._is_touched:
            self._tell_once(self._changed())

    def findings(self) -> dict[str, Any]:
        """Give the masks that the last case left changed, and start afresh for the next."""
        left = self._changed() if self._is_touched else {}
        self._told, self._is_touched = [], bool(left)
        return {"left_masks": left} if left and left != self._by_wider_fixture else {}


def is_autouse(fixturedef: Any, request: Any) -> bool:
    if hasattr(fixturedef, "_autouse"):
        return bool(fixturedef._autouse)
    by_node = request._fixturemanager._nodeid_autousenames  # before pytest 9
    return fixturedef.argname in by_node.get(fixturedef.baseid, ())


def _calling_hook() -> str:
    """Name the conftest's hook that is running, if nothing of pytest's has been called since."""
    for frame, _ in walk_stack(sys._getframe()):
        if (code := frame.f_code).co_name.startswith("pytest_"):
            return code.co_name if code.co_filename.endswith("conftest.py") else ""
    return ""
