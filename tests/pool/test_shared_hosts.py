"""Other users, containers, and a state directory that is not left in peace."""

import fcntl
import os
import re
import shutil
import signal
import subprocess
import sys

import pytest

from support import stand_ins, users
from support.machine import ACCELSHARD, PATIENCE, ROOT, Holder, assert_refused, eventually


@pytest.mark.parametrize("order", [(1, 2), (2, 1)])
def test_two_users_share_one_pool(machine, as_root, order):
    folder = machine.state.parent
    machine.driver = folder / "driver"
    machine.nvidia({}, {})
    machine.cwd, machine.env["ACCELSHARD_SYSROOT"] = folder, str(folder)
    command = [*users.install_for_all(folder), "exec", "--exclusive", "--", *Holder.COMMAND]
    first, second = (users.as_user(number, command) for number in order)
    with users.protected_regular():
        holders = [Holder(machine.spawn(*user)).granted() for user in (first, second)]
        assert [holder.mask for holder in holders] == ["0", "1"]
        waiter = Holder(machine.spawn(*second)).queued()
        assert f"({61000 + order[0]}, pid {holders[0].process.pid})" in waiter.line
        os.killpg(holders[0].process.pid, signal.SIGKILL)
        assert waiter.granted().mask == "0"
    assert len(list(machine.state.glob("inventory.*.lock"))) == 2
    assert len(list(machine.state.glob("lease.*.info"))) == 2


def test_containers_are_told_apart_by_their_cards_not_their_indices(machine):
    def container(name, uuid):
        folder = machine.folder / name
        stand_ins.install_nvml(machine.libraries(), folder, [{"uuid": uuid}], {})
        return {"LD_LIBRARY_PATH": str(folder)}

    assert machine.hold("--exclusive", **container("a", "GPU-aa")).mask == "0"
    assert machine.mask("--wait", "0", **container("b", "GPU-bb")) == "0"
    assert machine.is_full(**container("c", "GPU-aa"))


def test_leases_and_waiters_come_back_after_the_directory_is_deleted(machine):
    holder = machine.simulate("1xh100", slots=1).hold()
    waiter = machine.request().queued()
    before = machine.status()
    shutil.rmtree(machine.state, ignore_errors=True)
    eventually(lambda: machine.status() == before)
    holder.release()
    waiter.granted()


def remove_files_of_leases(machine):
    """As systemd's RemoveIPC does when the holder's user logs out."""
    for path in machine.state.glob("lease.*"):
        path.unlink()


@pytest.mark.parametrize(
    ("number", "whole_directory"), [(signal.SIGKILL, False), (signal.SIGSTOP, True)]
)
def test_waiters_remember_a_holder_whose_files_are_removed(machine, number, whole_directory):
    holder = machine.simulate("1xh100", slots=1).hold()
    waiters = [machine.request("--wait", seconds).queued() for seconds in ("4", "5")]
    holder.process.send_signal(number)  # so that the files never come back
    if whole_directory:
        shutil.rmtree(machine.state, ignore_errors=True)
    else:
        remove_files_of_leases(machine)
    assert [waiter.process.wait(PATIENCE) for waiter in waiters] == [75, 75]


def test_so_does_the_kernel_for_those_who_never_saw_it(machine):
    holder = machine.simulate("2xh100", slots=1).hold()
    holder.process.send_signal(signal.SIGSTOP)
    remove_files_of_leases(machine)
    other = machine.hold()
    assert (other.mask, other.variables()["ACCELSHARD_SLOT"]) == ("1", "1")
    waiter = machine.request().queued()
    assert "files in the state directory were just removed" in waiter.line
    os.killpg(holder.process.pid, signal.SIGKILL)
    assert waiter.granted().mask == "0"


def test_garbage_over_a_live_lease_blocks_rather_than_frees_and_is_mended(machine):
    holder = machine.simulate("2xh100", slots=1).hold()
    holder.process.send_signal(signal.SIGSTOP)
    [description] = machine.state.glob("lease.*.info")
    description.write_bytes(b"\xff\x00 shares=")
    assert machine.is_full()
    holder.process.send_signal(signal.SIGCONT)
    assert machine.mask() == "1"


@pytest.mark.parametrize("kind", ["garbage", "symlink", "hardlink", "directory", "fifo"])
def test_whatever_is_planted_under_our_names_is_harmless(machine, kind):
    machine.nvidia({})
    holder = machine.hold()
    names = {path.name for path in machine.state.iterdir()}
    holder.release()
    names |= {path.name for path in machine.state.iterdir()}
    victim = machine.state.parent / "victim"
    victim.write_text("precious")
    plant = {
        "garbage": lambda path: path.write_bytes(bytes(range(256)) + b"\n"),
        "symlink": lambda path: path.symlink_to(victim),
        "hardlink": lambda path: os.link(victim, path),
        "directory": lambda path: (path / "inside").mkdir(parents=True),
        "fifo": os.mkfifo,
    }[kind]
    for name in names | {name.replace("lease", "ticket") for name in names}:
        (machine.state / name).unlink(missing_ok=True)
        plant(machine.state / name)
    assert machine.mask("--exclusive", "--wait", "0") == "0"
    assert machine.status()["leases"] == []
    assert len(machine.runs()) == 1
    assert victim.read_text() == "precious"


def test_an_inventory_that_another_user_could_have_written_is_not_believed(machine):
    machine.nvidia({})
    machine.mask()
    [inventory] = [p for p in machine.state.glob("inventory.*") if p.suffix != ".lock"]
    inventory.write_text(inventory.read_text().replace("index=0", "index=5"))
    inventory.chmod(0o666)
    assert machine.mask() == "0"


def test_a_process_stopped_inside_the_ledgers_lock_blocks_nobody(machine):
    machine.simulate("4xh100", slots=1).mask()
    descriptor = os.open(machine.state, os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    requests = [machine.request() for _ in range(4)]
    assert sorted(request.granted().mask for request in requests) == ["0", "1", "2", "3"]
    os.close(descriptor)


def test_without_locks_nothing_runs(machine):
    machine.nvidia({})
    preload = str(machine.libraries() / "no_locks.so")
    assert_refused(machine.run("/bin/echo", LD_PRELOAD=preload), "No locks available")
    assert "No locks available" in machine.run("doctor", LD_PRELOAD=preload).stdout
    assert machine.mask() == "0"


def test_a_full_file_system_is_a_clear_error_until_there_is_room(machine, as_root):
    machine.simulate("1xh100").state.mkdir()
    script = f"""
        mount -t tmpfs -o size=64k tmpfs {machine.state}
        cat /dev/zero > {machine.state}/filler 2> /dev/null
        {ACCELSHARD} /bin/echo full; echo $?
        rm {machine.state}/filler
        {ACCELSHARD} /bin/echo room"""
    result = machine.call("unshare", "--mount", "sh", "-c", script)
    assert result.stdout == "125\nroom\n"
    assert "No space left on device" in result.stderr


def test_a_bad_state_directory_is_an_error_with_no_fallback(machine):
    machine.simulate("1xh100")
    file = machine.write("file", "")
    (machine.cwd / "link").symlink_to(machine.folder)
    for path, cause in ((file, "Not a dir"), (machine.cwd / "link", "link"), ("here", "relative")):
        assert_refused(machine.run("/bin/echo", ACCELSHARD_STATE_DIR=str(path)), cause)


def test_a_later_releases_lease_is_taken_to_hold_everything(machine):
    holder = machine.simulate("2xh100").hold()
    holder.process.send_signal(signal.SIGSTOP)
    [description] = machine.state.glob("lease.*.info")
    description.write_text(description.read_text().replace("format=1", "format=2"))
    assert machine.is_full()


def test_a_few_hundred_mixed_requests_survive_random_kills_and_stops():
    command = [sys.executable, ROOT / "benchmarks/stress.py", "--leases", "300", "--seed", "1"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=5 * PATIENCE)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "0 over-capacity moments, 0 stuck waiters, 0 leftover leases" in result.stdout
    assert re.search(r"; [1-9]\d* backfilled", result.stdout)
