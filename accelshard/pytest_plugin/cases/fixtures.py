"""The fixtures that a case uses, which pytest tells only through a private attribute."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import pytest


def definitions_of(item: pytest.Item | None) -> dict[str, Sequence[Any]]:
    """Give each fixture's definitions by its name. The last one overrides the others."""
    return getattr(getattr(item, "_fixtureinfo", None), "name2fixturedefs", {})
