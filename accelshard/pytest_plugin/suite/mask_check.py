"""In a worker: noticing who changes the lease's masks."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from os import environ, fsdecode, fsencode, putenv, unsetenv
from traceback import walk_stack
from typing import Any

from accelshard.devices.masks import mask_variables
from accelshard.wrapper.launch import original_environment

Masks = dict[str, str | None]  # None: it is unset


class MaskCheck:
    def __init__(self, ask: Callable[..., None]) -> None:
        self._ask = ask
        leased = original_environment()
        self._masks: Masks = {name: leased[name] for name in mask_variables() if name in leased}
        self._seen: Masks = {}  # during the running case
        self._by_wider_fixture: Masks = {}
        self._is_touched = False
        self._encoded_names = set(map(fsencode, self._masks))

    def _changed(self) -> Masks:
        return {n: now for n, then in self._masks.items() if (now := environ.get(n)) != then}

    def start(self) -> Masks:
        """Give what conftests and imports have changed, for which no case is to blame."""
        changed = self._changed()
        self._masks |= changed
        os.putenv = partial(self._note, putenv)
        os.unsetenv = partial(self._note, unsetenv)
        return changed

    def _note(self, change: Callable[..., None], name: Any, *value: Any) -> None:
        """os.environ calls this, so a change is seen even if the case undoes it."""
        change(name, *value)
        if name in self._encoded_names:
            self._is_touched = True
            # Unsetting is also a step in restoring the environment, so it is judged at the end.
            if value and fsdecode(value[0]) not in ("", self._masks[fsdecode(name)]):
                self._seen |= (changed := {fsdecode(name): fsdecode(value[0])})
                if hook := _calling_hook():
                    self._ask("conftest_sets_masks", culprit=f"the hook {hook}", masks=changed)

    @contextmanager
    def around_fixture(self, fixturedef: Any, request: Any) -> Iterator[None]:
        """For one that is wider than a case, or is used automatically."""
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
            self._seen |= self._changed()

    def findings(self) -> dict[str, Any]:
        """After a case."""
        left = self._changed() if self._is_touched else {}
        seen, self._seen, self._is_touched = self._seen | left, {}, bool(left)
        is_left = bool(left) and left != self._by_wider_fixture
        return {"masks": seen, "has_left_masks": is_left} if seen else {}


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
