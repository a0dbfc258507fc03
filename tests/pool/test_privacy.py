"""Other users see a program's or a target's name, or a --label. The owner sees everything."""

import json
import os
import shutil
import signal

import pytest

from accelshard.results import history

from support import past, release, users
from support.machine import ACCELSHARD, Holder, eventually

SECRET = "hunter2"
SUITE = f"""
    import pytest

    @pytest.mark.parametrize("url", ["postgres://ci:{SECRET}@db.invalid"])
    def test_load(url): pass
"""
HOLD = f"#!/bin/sh\n{Holder.COMMAND[2]}\n"
_PACKAGES = ("filelock", "jinja2", "markupsafe", "platformdirs", "psutil", "pygments", "rich")


@pytest.fixture(autouse=True)
def _open_umask(machine, as_root):
    """No file may owe its privacy to the umask. `as_user` has the opposite one."""
    machine.simulate("1xh100")
    before = os.umask(0)
    yield
    os.umask(before)


@pytest.fixture
def installed(machine):
    """Gives a command that any user can run, and moves to a folder that they can enter."""
    machine.cwd = folder = machine.state.parent
    machine.env["ACCELSHARD_SYSROOT"] = str(folder)
    return users.install_for_all(folder, packages=_PACKAGES)


def exposed(machine):
    """The files in which another user finds the secret."""
    command = ["grep", "-rlsD", "skip", SECRET, machine.state]
    return machine.call(*users.as_user(2, command)).stdout.split()


def output(machine, command, *arguments):
    result = machine.call(*command, *arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout


def labels(machine, command):
    """Those of the live leases and tickets, and then those of the past leases and waits."""
    status = json.loads(output(machine, command, "status", "--json"))
    report = json.loads(output(machine, command, "report", "--format", "json"))
    rows = status["leases"] + status["waiting"] + report["runs"] + report["gave_up"]
    return [row["label"] for row in rows]


def test_only_the_owner_and_root_see_arguments(machine, installed):
    owner, other = (users.as_user(number, installed) for number in (1, 2))
    hold = ["--exclusive", "--", machine.write(f"{SECRET}/hold", HOLD, 0o755), f"{SECRET},é"]
    whole = f"hold {SECRET},é"
    Holder(machine.spawn(*owner, "exec", *hold)).granted().release()
    Holder(machine.spawn(*owner, "exec", *hold)).granted()
    assert f"held by {whole} (" in Holder(machine.spawn(*owner, "exec", *hold)).queued().line
    assert machine.call(*owner, "exec", "--wait", "0", *hold).returncode == 75
    assert exposed(machine) == []
    assert labels(machine, owner) == labels(machine, [ACCELSHARD]) == [whole] * 4
    assert labels(machine, other) == ["hold"] * 4
    line = machine.call(*other, "exec", "--wait", "0", "--", "true").stderr
    assert (line.count(" hold (61001"), SECRET in line) == (2, False)


@pytest.mark.parametrize(
    ("arguments", "variables", "public", "whole"),
    [
        (["--", "python", "-m", "this", SECRET], {}, "python", f"python -m this {SECRET}"),
        (["--", "sh", "-c", f": {SECRET}"], {}, "sh", "sh"),
        (["--label", "nightly", "--", "echo", SECRET], {}, "nightly", "nightly"),
        (["--", "echo", SECRET], {"TEST_TARGET": "//a:b"}, "//a:b", "//a:b"),
        (
            ["--", "echo", SECRET],
            {"TEST_SHARD_INDEX": "1", "TEST_TOTAL_SHARDS": "2"},
            "echo (shard 1/2)",
            f"echo {SECRET} (shard 1/2)",
        ),
    ],
)
def test_others_see_the_same_lease_under_its_public_name(
    machine, installed, arguments, variables, public, whole
):
    machine.ok("exec", *arguments, **variables)
    assert exposed(machine) == []
    [run] = machine.runs()
    report = output(machine, users.as_user(2, installed), "report", "--format", "json")
    assert (run["label"], json.loads(report)["runs"]) == (whole, [run | {"label": public}])
    assert bool(list(machine.state.glob("private.*"))) == (public != whole)


@pytest.mark.parametrize(
    "command",
    [
        "accelshard pytest -n 1",
        "accelshard exec -- pytest {node}",
        "accelshard exec --shards 2 -- pytest {node}",
        "pytest --accelshard",
    ],
)
@pytest.mark.sampled
def test_node_ids_are_private(machine, installed, command):
    machine.write("tests/test_it.py", SUITE)
    node = f"tests/test_it.py::test_load[postgres://ci:{SECRET}@db.invalid]"
    output(machine, command.format(node=node).split(), "--ignore=site", "--ignore=state")
    assert exposed(machine) == []
    assert [case["label"] for run in machine.runs() for case in run["cases"]] == [node]
    for form in ("text", "html"):
        assert "pytest" in output(machine, users.as_user(2, installed), "report", "--format", form)


def test_reviews_and_rotated_files_are_private(machine):
    review = f"limit=the longest test {SECRET}{'x' * history.MAX_FILE_BYTES}"
    past.append(machine, history.PastRun(started=1, ended=2, run="r", review=review, status=0))
    assert (machine.state / "private.runs.0.old").exists()
    assert exposed(machine) == []
    assert SECRET in past.report(machine)["review"]["limit"]


def test_a_private_label_lasts_as_long_as_its_lease(machine):
    holder = Holder(machine.start("exec", "--", *Holder.COMMAND))
    holder.granted()
    assert not list(machine.state.glob("*.label"))
    command = ["--", machine.write("hold", HOLD, 0o755), SECRET]
    holder = Holder(machine.start("exec", *command)).granted()
    before = machine.status()
    shutil.rmtree(machine.state, ignore_errors=True)
    eventually(lambda: machine.status() == before)
    assert exposed(machine) == []
    os.killpg(holder.process.pid, signal.SIGKILL)
    eventually(lambda: len(machine.status()["leases"]) == 1)
    assert not list(machine.state.glob("*.label"))


@pytest.mark.parametrize("commit", [None, *release.COMMITS.values()])
def test_a_private_file_that_is_given_a_public_name_stays_private(machine, commit):
    """Any user can rename files in the state directory."""
    writer = release.install(machine.folder / "release", commit) if commit else [ACCELSHARD]
    public = machine.state / ("history.0" if commit else "history.0.public")
    hold = machine.write("hold", HOLD, 0o755)
    machine.ok("exec", "--", "echo", SECRET)
    Holder(machine.start("exec", "--", hold, SECRET)).granted()
    for private in ("private.history.0", "*.label"):
        next(machine.state.glob(private)).rename(public)
        output(machine, writer, "exec", "--", "true")
        assert exposed(machine) == []


@pytest.mark.parametrize("commit", release.COMMITS.values())
def test_an_earlier_releases_history_is_hidden_and_none_is_lost(machine, commit):
    released = release.install(machine.folder / "release", commit)
    output(machine, released, "exec", "--", "echo", SECRET)
    (machine.state / "history.0").rename(machine.state / "history.0.old")
    for _ in range(2):  # it makes its file readable again
        output(machine, released, "exec", "--", "echo", SECRET)
        assert exposed(machine)
        machine.ok("exec", "--", "true")
        assert exposed(machine) == []
    whole = f"echo {SECRET}"
    assert [run["label"] for run in machine.runs()] == [whole, whole, "true", whole, "true"]
