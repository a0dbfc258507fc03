"""A test cannot tell that it is wrapped."""

import os
import pty
import signal
import sys

import pytest

from support.machine import ACCELSHARD, PATIENCE, assert_refused, eventually, read_line

# Says each signal that it gets, and ends on SIGUSR2. Real-time signals are never merged.
LISTENER = """
import os, signal, sys
heard = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGRTMIN, signal.SIGUSR2}
signal.pthread_sigmask(signal.SIG_BLOCK, heard)
if sys.argv[1:]:
    os.setpgid(0, 0)
print("ready", flush=True)
while (number := signal.sigwait(heard)) != signal.SIGUSR2:
    print(int(number), flush=True)
"""


@pytest.fixture(autouse=True)
def _one_gpu(machine):
    machine.simulate("1xh100", slots=1)


def listener(machine, *arguments):
    wrapper = machine.start("exec", "--", sys.executable, "-c", LISTENER, *arguments)
    assert read_line(wrapper.stdout) == "ready"
    # Until then, the wrapper cannot tell a signal to the group from its own.
    eventually(lambda: "cat" in machine.call("ps", "-o", "comm=", "--ppid", wrapper.pid).stdout)
    return wrapper


@pytest.mark.parametrize("form", [[], ["exec", "--"], ["--gpus", "1"], ["exec", "--wait=9", "--"]])
def test_arguments_and_streams_pass_untouched(machine, form):
    arguments = ["a b", "", "--help", "--", "--gpus", "*", "\udcff\n"]
    script = machine.write(
        "t", "#!/bin/sh\nprintf '[%s]' \"$@\"; cat; echo oops >&2; exit 7", 0o755
    )
    result = machine.run(*form, script, *arguments, input="in\udcfe")
    assert result.stdout == "".join(f"[{argument}]" for argument in arguments) + "in\udcfe"
    assert result.returncode == 7
    announcement, rest = result.stderr.splitlines()
    assert (announcement[:18], rest) == ("accelshard: leased", "oops")


def test_the_environment_gains_only_documented_variables(machine):
    machine.env |= {"a.b": "\udcff", "BASH_FUNC_rlocation%%": "() { :\n}", "PYTHONPATH": "/x"}
    seen = machine.environment()
    assert {name: seen[name] for name in machine.env} == machine.env
    added = {"CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "ACCELSHARD_LEASE", "ACCELSHARD_SLOT"}
    assert seen.keys() - machine.env.keys() == added


@pytest.mark.parametrize("sign", ["BAZEL_TEST", "TEST_SRCDIR"])
@pytest.mark.parametrize("own", [None, "", "lib::/x"])
def test_under_bazel_the_plugins_folder_follows_the_tests_own_path(machine, sign, own):
    machine.env |= {sign: "1"} | ({} if own is None else {"PYTHONPATH": own})
    path = machine.environment()["PYTHONPATH"]
    *kept, added = path.split(":")
    # An empty entry of ours would put the working directory on the test's path.
    assert kept == (own.split(":") if own else [])
    importable = set(os.listdir(added)) - {"__pycache__"}
    assert importable == {"accelshard_site.py", "accelshard_site-0.dist-info"}
    assert machine.environment(PYTHONPATH=path)["PYTHONPATH"] == path


def test_only_the_run_that_leaves_bazels_premature_exit_file_fails(machine):
    machine.env |= {"BAZEL_TEST": "1", "TEST_PREMATURE_EXIT_FILE": "flag"}
    assert machine.run("/usr/bin/touch", "flag").returncode == 1
    machine.ok("/bin/true")  # as when a case of the test that made the file starts a run


@pytest.mark.parametrize("setup", [[], ["--ignore-signal=HUP,INT,CHLD", "--block-signal=USR1"]])
def test_signal_dispositions_are_those_of_an_unwrapped_test(machine, setup):
    show = ["grep", "-E", "^Sig(Blk|Ign)|Umask", "/proc/self/status"]
    wrapped = machine.call("env", *setup, ACCELSHARD, "exec", "--", *show)
    assert (wrapped.returncode, wrapped.stdout) == (0, machine.call("env", *setup, *show).stdout)


def test_descriptors_are_inherited_and_only_the_lease_is_added(machine):
    script = f"{ACCELSHARD} /bin/sh -c 'ls /proc/$$/fd; :' 7</dev/null 2>&-"
    assert machine.call("sh", "-c", script).stdout.split() == ["0", "1", "100", "7"]


@pytest.mark.parametrize("name", ["TERM", "KILL", "SEGV", "INT", "PIPE"])
def test_a_test_killed_by_a_signal_kills_the_wrapper_alike(machine, name):
    result = machine.run("/bin/sh", "-c", f"kill -{name} $$")
    assert result.returncode == -signal.Signals[f"SIG{name}"]
    assert not machine.is_full()


@pytest.mark.parametrize("own_group", [[], ["own group"]])
def test_each_signal_arrives_once_whether_sent_to_the_wrapper_or_its_group(machine, own_group):
    wrapper = listener(machine, *own_group)
    for number in (signal.SIGRTMIN, signal.SIGTERM, signal.SIGINT):
        for send in (os.kill, os.killpg, os.killpg, os.kill):
            send(wrapper.pid, number)
            assert read_line(wrapper.stdout) == str(int(number))
            # This one comes through the wrapper, so after any second copy of the first.
            wrapper.send_signal(signal.SIGHUP)
            assert read_line(wrapper.stdout) == "1"
    wrapper.send_signal(signal.SIGUSR2)
    assert (wrapper.wait(PATIENCE), wrapper.stdout.read()) == (0, b"")


def test_a_test_keeps_its_lease_while_it_cleans_up(machine):
    script = "trap 'echo tidying; read _; exit 3' TERM; echo ready; while :; do sleep 0.05; done"
    wrapper = machine.start("/bin/sh", "-c", script)
    read_line(wrapper.stdout)
    wrapper.terminate()
    assert read_line(wrapper.stdout) == "tidying"
    assert machine.is_full()
    wrapper.stdin.close()
    assert wrapper.wait(PATIENCE) == 3


def test_pdb_and_ctrl_c_work_on_a_terminal(machine):
    code = """
import time
import pdb; pdb.Pdb(nosigint=True).set_trace()
try:
    print("sleeping", flush=True); time.sleep(600)
except KeyboardInterrupt:
    input("interrupted> ")
"""
    controller, terminal = pty.openpty()
    redirected = f'exec "$@" <>{os.ttyname(terminal)} >&0 2>&0'  # which makes it our terminal
    command = [ACCELSHARD, "exec", "--", sys.executable, "-c", code]
    wrapper = machine.spawn("sh", "-c", redirected, "sh", *command)
    with open(controller, "r+b", buffering=0) as screen:
        for keys, reply in ((b"p 6 * 7\n", "42"), (b"c\n", "sleeping"), (b"\x03", None)):
            screen.write(keys)
            while reply and reply not in read_line(screen):
                pass
        seen = b""
        while b"interrupted> " not in seen:
            seen += screen.read(1)
        screen.write(b"\n")
        assert wrapper.wait(PATIENCE) == 0
    os.close(terminal)


def test_a_script_with_no_interpreter_line_is_run_by_the_shell(machine):
    machine.write("t", 'echo "$0 $1"', 0o755)
    assert machine.ok("./t", "a b") == "./t a b\n"


def test_a_program_that_cannot_start_has_the_shells_status(machine):
    machine.write("plain", "echo")
    machine.write("binary", "\x7fELF\0\0", 0o755)
    machine.write("crlf", "#!/bin/sh\r\necho", 0o755)
    assert_refused(machine.run("exec", "--", "no-such-program"), "not found", status=127)
    assert_refused(machine.run("./plain"), "chmod", status=126)
    assert machine.run("./binary").returncode == 126
    assert "line ends" in machine.run("./crlf").stderr


@pytest.mark.parametrize("form", [[], ["--gpus", "1"]])
def test_the_tests_modules_do_not_shadow_the_wrappers(machine, form):
    del machine.env["ACCELSHARD_SIMULATE"]
    machine.nvidia({})
    for module in ("signal", "select", "ctypes", "subprocess", "json", "click", "pynvml"):
        for folder in (".", "lib"):
            machine.write(f"{folder}/{module}.py", "raise SystemExit('shadowed')")
    output = machine.ok(*form, "/usr/bin/printenv", "PYTHONPATH", PYTHONPATH="lib::.")
    assert output == "lib::.\n"


@pytest.mark.parametrize("form", [[], ["exec", "--"]])
def test_the_forms_without_options_import_nothing_heavy(machine, form):
    del machine.env["ACCELSHARD_SIMULATE"]
    machine.nvidia({})
    machine.ok("/bin/true")
    lines = machine.run(*form, "/bin/true", PYTHONPROFILEIMPORTTIME="1").stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "accelshard.wrapper.attempt" in imported
    assert not imported & {"click", "rich", "filelock", "psutil", "pynvml", "amdsmi", "json"}


def test_a_deleted_working_directory_is_no_obstacle(machine):
    script = "mkdir gone; cd gone; rmdir ../gone; accelshard /bin/echo ran"
    assert machine.call("sh", "-c", script).stdout == "ran\n"
