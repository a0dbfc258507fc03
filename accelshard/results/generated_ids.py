"""Recognises pytest ids that probably differ in every process, so that no two shards share them."""

from __future__ import annotations

import re
from collections.abc import Iterable

# Ordinary numbers, such as 2147483647 or 0.333333333333, must not match: suites are full of them.
_GENERATED = re.compile(
    r"0x[0-9a-f]{9,}"  # an address
    r"|(?<![0-9a-z.])\d{14,15}(?!\d)"  # the same, from id()
    r"|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"  # a UUID
    r"|(?<![0-9a-f.])(?=\d*[a-f])[0-9a-f]{12,}"  # a digest or a token
    r"|(?<![\d.])1[6-9]\d{8}(?:\d{3}){0,3}(?:\.\d+)?(?!\d)"  # the time since 1970
    r"|(?:20\d\d-?\d\d-?\d\d[ t_-]\d\d[:_-]?\d\d[:_-]?|\d\d:\d\d:)\d\d(?:\.\d+)?",  # a time of day
    re.IGNORECASE,
)


def without_parameters(node_id: str) -> str:
    return node_id.partition("[")[0]


def without_generated(node_id: str) -> str:
    function, bracket, parameters = node_id.partition("[")
    return function + bracket + _GENERATED.sub("*", parameters)


def generated_functions(node_ids: Iterable[str]) -> set[str]:
    """Give the functions of which any case has an id that looks generated."""
    parts = (node_id.partition("[") for node_id in node_ids)
    return {function for function, _, parameters in parts if _GENERATED.search(parameters)}
