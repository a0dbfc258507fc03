"""What a case's markers say of the devices that it needs."""

from __future__ import annotations

from functools import reduce

import pytest

from accelshard.base.errors import Error
from accelshard.needs.need import UNSTATED, Need
from accelshard.needs.spelling import TEST_SETTINGS, parse_need

OURS, JAX = "accelerator", "multiaccelerator"
_KEYS = [setting.replace("-", "_") for setting in TEST_SETTINGS]


def need_of(mark: pytest.Mark) -> Need:
    if mark.args or mark.kwargs.keys() - _KEYS:
        keys = ", ".join(f"{key}=" for key in _KEYS)
        raise Error(f"the accelerator marker takes only {keys}", "remove the rest")
    settings = {k.replace("_", "-"): v for k, v in mark.kwargs.items() if v is not None}
    return parse_need(settings, lambda key: f"the accelerator marker's {key.replace('-', '_')}")


def ours_nearest_first(item: pytest.Item) -> list[pytest.Mark]:
    """pytest lists a parameter's own marker after the function's."""
    on_parameters = getattr(getattr(item, "callspec", None), "marks", ())
    return [mark for mark in (*on_parameters, *item.iter_markers(OURS)) if mark.name == OURS]


def joint_need(marks: list[pytest.Mark]) -> Need:
    """For each setting, the first that states it wins."""
    return reduce(Need.over, map(need_of, marks), UNSTATED)
