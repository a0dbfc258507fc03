"""A slow, closed or full stdout, and a host that has run out of processes."""

import fcntl
import os
import select
import subprocess
import tempfile
from pathlib import Path

import pytest

from support import users
from support.machine import ACCELSHARD, PATIENCE, assert_refused, eventually

SHARD = ["--", "sh", "-c", 'touch "$TEST_SHARD_STATUS_FILE"; seq 100000']
COMMANDS = [
    ["--help"],
    ["--version"],
    ["devices"],
    ["devices", "--json"],
    ["status"],
    ["doctor"],
    ["tags"],
    ["exclusions"],
    ["bazelrc"],
    ["report"],
    ["report", "--format=html"],
    ["exec", "--shards=2", *SHARD],
]


@pytest.fixture(autouse=True)
def _gpus(machine):
    machine.simulate("2xh100")


@pytest.mark.parametrize("redirection", [">/dev/full", "<&- >&-"])
@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: " ".join(command[:2]))
def test_output_that_cannot_be_written_is_a_clear_failure(machine, command, redirection):
    result = machine.call("sh", "-c", f'exec "$@" {redirection}', "sh", ACCELSHARD, *command)
    assert result.returncode == 125
    assert result.stderr.splitlines()[-1].startswith("accelshard: cannot write to standard output")


@pytest.mark.parametrize(
    ("command", "ending", "times"),
    [
        (["devices", "--json", "--simulate=256xh100"], b'"simulated": true', 256),
        (["exec", "--shards=2", *SHARD], b"\n100000\n", 2),
        (["exec", "--shard=0/2", "--junit-xml=r.xml", *SHARD], b"\n100000\n", 1),
    ],
)
def test_a_late_reader_of_a_non_blocking_pipe_gets_everything(machine, command, ending, times):
    outlet, inlet = os.pipe()
    os.set_blocking(inlet, False)
    fcntl.fcntl(inlet, fcntl.F_SETPIPE_SZ, 4096)
    run = subprocess.Popen(
        [ACCELSHARD, *command], env=machine.env, cwd=machine.cwd, stdout=inlet, stderr=inlet
    )
    eventually(lambda: not select.select([], [inlet], [], 0)[1])
    os.close(inlet)
    with open(outlet, "rb") as pipe:
        assert pipe.read().count(ending) == times
    assert run.wait(PATIENCE) == 0


def test_shards_run_with_stdin_and_stderr_closed(machine):
    command = [ACCELSHARD, "exec", "--gpus=0", "--shards=2", *SHARD]
    result = machine.call("sh", "-c", 'exec "$@" <&- 2>&-', "sh", *command)
    assert (result.returncode, result.stdout.count("\n100000\n")) == (0, 2)


@pytest.fixture
def as_stranger(machine, as_root):
    """The command of a user who has no processes, no home and no passwd entry."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name:
        machine.cwd = Path(name)
        machine.cwd.chmod(0o777)
        del machine.env["HOME"], machine.env["ACCELSHARD_SYSROOT"]
        packages = ("rich", "psutil", "filelock", "platformdirs")
        command = users.install_for_all(machine.cwd, packages=packages)
        yield lambda number: users.as_user(number, command)


@pytest.mark.parametrize("limit", [1, 2, 6])
def test_a_low_limit_on_processes_is_a_clear_failure(machine, as_stranger, limit):
    shards = ["exec", "--shards=16", "--junit-xml=r.xml", "--", "sleep", "600"]
    result = machine.call("prlimit", f"--nproc={limit}", *as_stranger(100 + limit), *shards)
    assert "Traceback" not in result.stdout + result.stderr, result.stderr
    assert result.returncode == 125
    assert "raise the limit" in result.stderr
    assert limit == 1 or "<error" in (machine.cwd / "r.xml").read_text()


def test_so_it_is_for_discovery(machine, as_stranger):
    del machine.env["ACCELSHARD_SIMULATE"]
    result = machine.call("prlimit", "--nproc=1", *as_stranger(110), "exec", "--", "true")
    assert_refused(result, "raise the limit")


@pytest.mark.parametrize("command", [["doctor"], ["bazel", "test", "//..."]])
def test_a_user_with_no_home_gets_no_traceback(machine, as_stranger, command):
    machine.write("MODULE.bazel", "")
    result = machine.call(*as_stranger(111), *command, ACCELSHARD_BAZEL="false")
    assert "Traceback" not in result.stderr
    assert result.stdout or result.stderr.startswith("accelshard: ")
