"""Has pytest-html or pytest-json-report write one file, by replaying the shards' reports to it."""

from __future__ import annotations

import json
import os
import subprocess
from pathlib import Path

from accelshard.base import children
from accelshard.base.errors import say
from accelshard.devices.masks import write_masks
from accelshard.merging import bare_pytest
from accelshard.merging.requests import REPLAY_FLAGS, Reports
from accelshard.results.journal import Journal
from accelshard.results.outcome import Outcome
from accelshard.results.sessions import collected_by


def replay(
    kind: str, path: Path, pytests: list[Journal], unwritten: dict[str, Outcome], **plan: float
) -> None:
    """Write one report for all the shards, or raise ValueError.

    `unwritten` has the results that a shard had no time to report.
    """
    requests = {each: request for each in pytests if (request := each.last(Reports))}
    # The first shard's counts are used, so it must be one that has collected.
    pytests = sorted(requests, key=lambda each: each.selected is None)
    request, setup = requests[pytests[0]], json.loads(requests[pytests[0]].setup)
    setup |= plan | {
        "logs": {requests[each].path: len(each.selected or ()) for each in pytests},
        "collected": len(frozenset().union(*(collected_by(each) or () for each in pytests))),
        "unwritten": {
            n: [o.result, o.details or o.message, o.seconds] for n, o in unwritten.items()
        },
    }
    *switches, flag = REPLAY_FLAGS[kind]
    arguments = [f"-p{name}" for name in (*setup["plugins"], "accelshard.pytest_plugin.replay")]
    arguments += [f"-o{name}={value}" for name, value in setup["settings"].items()]
    arguments += [*switches, f"{flag}={path}", f"--rootdir={setup['root']}"]
    search_path = os.pathsep.join([request.variables["PYTHONPATH"], children.HOME])
    request = request.replace(variables={"PYTHONPATH": search_path})
    environ = dict(os.environ) | write_masks([], [], {}, "auto")  # it has no lease
    child = bare_pytest.run(request, arguments, environ, json.dumps(setup).encode())
    if child.returncode and setup["hooks"]:
        say(f"warning: {path} lacks what a conftest's hooks add: {_last_line(child)}")
        plain = json.dumps(setup | {"hooks": {}}).encode()
        child = bare_pytest.run(request, arguments, environ, plain)
    if child.returncode:
        raise ValueError(_last_line(child))


def _last_line(child: subprocess.CompletedProcess[bytes]) -> str:
    return (child.stdout + child.stderr).decode(errors="replace").strip().rpartition("\n")[2]
