"""The plan, by which `accelshard bazel test` tells each wrapper what must stay out of its key.

Any flag or variable would be in every test's cache key, so the plan is a file in Bazel's output
base, which a wrapper finds from its own paths. It has a heading, and then a line for each test.
"""

from __future__ import annotations

import os

from accelshard.base import processes
from accelshard.base.errors import Error
from accelshard.base.record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

NAME = "accelshard-plan"
IN_PLAN = "in-accelshard-plan"  # in --test_env, stands for a value that the heading has


class Heading(Record):
    """The plan's first line, which holds for every test."""

    run: str = ""  # the same for every run in this output base
    recorded_run: str = ""  # its name in history
    place: str = ""
    grace: int = 0  # seconds from SIGTERM to SIGKILL
    samples: str = ""  # the sampler's folder
    retry_oom: bool = False
    variables: dict[str, str] = {}  # the run's masks, and the lease that it is inside
    state_dir: str = ""
    state_device: int = 0  # its file system, by which a private copy of it is told apart
    most_deferred: int = 0  # the wide tests that may wait for the end of the run
    writes_xml: bool = False  # no wrapper around ours can change the result


class Assignment(Record):
    """One test's line of the plan."""

    rules: str = ""  # encoded; they state this test's need
    slots_per_device: int = 0  # if the plan overrules the setting
    is_hidden: bool = False  # its env hides every device, whatever need it states
    timeout: int = 0  # 0: Bazel keeps the time
    rank: int = 0
    leaders: int = 0  # the tests of lower ranks that must not find it on their devices
    whole_devices: int = 0  # a test that takes any is called wide
    milliseconds: dict[str, int] = {}  # estimates, by shard
    reserves: dict[str, int] = {}  # bytes, by shard


def canonical(label: str) -> str:
    """Normalise a label: Bazel gives a repository one @ or two, and the main one up to two."""
    bare = label.lstrip("@")
    return bare if bare.startswith("//") else f"@@{bare}"


def encode(heading: Heading, assignments: dict[str, Assignment]) -> bytes:
    lines = [f"{label}\t{assignment.encode()}" for label, assignment in assignments.items()]
    return os.fsencode("\n".join([heading.encode(), *lines, ""]))


def look_up(label: str, binary: str, runfiles: str) -> tuple[Heading, Assignment]:
    for folder in _folders(binary, runfiles):
        text = _read_own(f"{folder}/{NAME}")
        if line := text.partition(os.fsencode(f"\n{label}\t"))[2].partition(b"\n")[0]:
            heading = text.partition(b"\n")[0]
            return Heading.decode(heading.decode()), Assignment.decode(line.decode())
    raise Error(
        f"the plan of `accelshard bazel test` is out of reach, or does not have {label}",
        "run the test through that command, where it can read Bazel's output base; "
        "for remote workers, use `accelshard bazelrc --remote`",
    )


def _folders(binary: str, runfiles: str) -> Iterator[str]:
    """Give the folders that may be the output base."""
    # Under --sandbox_base the runfiles lie elsewhere, but they still link to the output base.
    for path in [os.readlink(binary), runfiles] if os.path.islink(binary) else [runfiles]:
        while (path := os.path.dirname(path)).strip("/"):
            yield path
    # The hermetic sandbox has paths of its own, and the plan is mounted into it.
    for point, *_ in processes.mounts():
        if os.path.basename(point) == NAME:
            yield os.path.dirname(point)


def _read_own(path: str) -> bytes:
    """Read a file only if it is this user's: anyone may be able to write its folder, like /tmp."""
    try:
        if os.lstat(path).st_uid != os.geteuid():
            return b""
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""
