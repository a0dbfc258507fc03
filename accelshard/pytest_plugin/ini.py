"""Reads a setting of pytest's configuration file that only some installations know."""

from __future__ import annotations

from typing import Any

import pytest


def ini_value(config: pytest.Config, name: str) -> Any:
    try:
        return config.getini(name)
    except ValueError:  # its plugin is not there, or is too old to have it
        return None
