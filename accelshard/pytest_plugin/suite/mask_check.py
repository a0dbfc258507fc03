"""In a worker: noticing who changes the lease's masks."""

from __future__ import annotations

import os
from collections.abc import Callable, Generator
from os import environ, fsdecode, putenv
from typing import Any

import pytest

from accelshard.devices.masks import mask_variables
from accelshard.wrapper.launch import original_environment

Masks = dict[str, str | None]  # None: it is unset


class MaskCheck:
    def __init__(self, ask: Callable[..., None]) -> None:
        self._ask = ask
        leased = original_environment()
        self._masks: Masks = {name: leased[name] for name in mask_variables() if name in leased}
        self._seen: Masks = {}  # during the running case
        self._has_fixture_changed_them = False

    def _changed(self) -> Masks:
        return {n: now for n, then in self._masks.items() if (now := environ.get(n)) != then}

    def start(self) -> Masks:
        """Give what conftests and imports have changed, for which no case is to blame."""
        changed = self._changed()
        self._masks |= changed
        os.putenv = self._putenv  # type: ignore[assignment]
        return changed

    def _putenv(self, name: bytes, value: bytes) -> None:
        """os.environ calls this, so a change is seen even if the case undoes it."""
        putenv(name, value)
        variable, text = fsdecode(name), fsdecode(value)
        if text and self._masks.get(variable, text) != text:
            self._seen[variable] = text

    @pytest.hookimpl(hookwrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Generator[None, Any, None]:
        before = self._changed()
        yield
        if (changed := self._changed()) == before:
            return
        self._has_fixture_changed_them |= fixturedef.scope != "function"
        is_for_all = fixturedef.scope == "session" or getattr(fixturedef, "_autouse", False)
        is_conftests = getattr(fixturedef.func, "__module__", "").endswith("conftest")
        if is_for_all and is_conftests:
            self._ask("fixture_sets_masks", fixture=fixturedef.argname, masks=changed)

    def pytest_runtest_teardown(self) -> None:
        self._seen |= self._changed()  # which has those that are unset too

    def findings(self) -> dict[str, Any]:
        """After a case."""
        left = self._changed()
        seen, self._seen = self._seen | left, {}
        is_left = bool(left) and not self._has_fixture_changed_them
        return {"masks": seen, "has_left_masks": is_left} if seen else {}
