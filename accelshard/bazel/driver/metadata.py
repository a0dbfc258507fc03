"""The tests that were left out, as build metadata, since Bazel has no event for them."""

from __future__ import annotations

import textwrap

from accelshard.base.errors import printable
from accelshard.bazel.driver.plan import Plan

_KEY = "ACCELSHARD_LEFT_OUT"
# The kernel takes 128 KiB in one argument and 2 MiB in all, and a character may take four bytes.
_LONGEST_VALUE, _MOST_BYTES = 30_000, 1_000_000


def left_out_flags(plan: Plan) -> list[str]:
    """Give one entry with the count, and numbered ones that each have a reason and its labels."""
    if not (total := sum(map(len, plan.left_out.values()))):
        return []
    values, room, unnamed = [], _MOST_BYTES, 0
    # The rarest reasons first, since they are the likeliest to be news.
    for why, labels in sorted(plan.left_out.items(), key=lambda each: len(each[1])):
        reason = textwrap.shorten(printable(why.reason), 1000)
        lists = [""]
        for label in labels:
            if (room := room - len(label.encode()) - 1) < 0:
                unnamed += 1
            elif len(lists[-1]) < _LONGEST_VALUE:
                lists[-1] += f" {label}"
            else:
                lists.append(f" {label}")
        values += [f"{reason}:{named}" for named in lists if named]
        room -= len(reason.encode()) * len(lists)
    entries = {_KEY: f"{total}, of which {unnamed} are not listed" if unnamed else str(total)}
    entries |= {f"{_KEY}_{number}": value for number, value in enumerate(values, 1)}
    return [f"--build_metadata={key}={value}" for key, value in entries.items()]
