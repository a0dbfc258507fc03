"""The processes that a test leaves running, and a test that loses its wrapper."""

import os
import signal
import sys

from support.gpus import Gpus
from support.machine import ACCELSHARD, PATIENCE, eventually, is_running, read_line


def test_leaks_are_ended_and_reported_before_the_lease_is_freed(machine):
    machine.simulate("1xh100", slots=1)
    polite = "trap 'echo terminated; exit' TERM; echo $$; while :; do sleep 0.05; done"
    stubborn = "trap '' TERM; echo $$; exec sleep 600"
    script = '(setsid sh -c "$0" &); (sh -c "$1" &); read _'
    wrapper = machine.start("/bin/sh", "-c", script, stubborn, polite)
    pids = [read_line(wrapper.stdout) for _ in range(2)]
    waiter = machine.request().queued()
    wrapper.stdin.close()
    waiter.granted()
    assert not any(map(is_running, pids))
    assert wrapper.stdout.read() == b"terminated\n"
    assert b"that the test leaked" in wrapper.stderr.read()


def test_a_log_writer_may_finish_after_those_that_use_a_device_were_ended(machine):
    """It reads until they have all gone, one with a node open and one that the driver lists."""
    listed = Gpus(machine).program("allocate(1); open('up', 'w'); until(lambda: False)")
    script = f"""
        exec > >(cat > draft; sleep 0.5; mv draft log)
        echo kept; sleep 600 3> {machine.sysroot}/dev/kfd & "$@" &
        until [ -e up ]; do sleep 0.05; done
    """
    result = machine.run("exec", "--", "bash", "-c", script, "bash", *listed)
    assert "ended 2 processes that the test leaked" in result.stderr
    assert (result.returncode, (machine.cwd / "log").read_text()) == (0, "kept\n")


def test_leaks_are_found_when_proc_belongs_to_another_pid_namespace(machine, as_root):
    script = f"sleep 600 3> {machine.sysroot}/dev/kfd &"
    result = machine.call("unshare", "--pid", "--fork", ACCELSHARD, "/bin/sh", "-c", script)
    assert "ended 1 process" in result.stderr


def test_the_callers_own_children_are_no_leaks(machine):
    result = machine.call("bash", "-c", f"exec {ACCELSHARD} /bin/echo kept > >(cat)")
    assert result.stdout == "kept\n"
    assert "leaked" not in result.stderr


def test_a_test_that_closed_its_descriptors_keeps_its_lease_when_the_wrapper_is_killed(machine):
    machine.simulate("1xh100", slots=1)
    code = "import os; os.closerange(3, 1024); print(os.getpid(), flush=True); input()"
    wrapper = machine.start("exec", "--", sys.executable, "-c", code)
    test = int(read_line(wrapper.stdout))
    waiter = machine.request().queued()
    wrapper.kill()
    wrapper.wait(PATIENCE)
    assert machine.is_full()
    assert [lease["pid"] for lease in machine.status()["leases"]] == [wrapper.pid]
    os.kill(test, signal.SIGKILL)
    waiter.granted()
    eventually(lambda: machine.call("pgrep", "-g", wrapper.pid, "-r", "R,S").returncode)


def test_a_leak_is_ended_and_frees_the_lease_after_the_wrapper_was_killed(machine):
    machine.simulate("1xh100", slots=2)
    neighbour = machine.hold()
    wrapper = machine.start("/bin/sh", "-c", "(setsid sleep 600 & echo $!); read _")
    leak = int(read_line(wrapper.stdout))
    waiter = machine.request().queued()
    wrapper.kill()
    wrapper.stdin.close()
    waiter.granted()
    assert (is_running(leak), is_running(neighbour.test_pid)) == (False, True)
