"""Runs accelshard's commands in forks of a process that has already imported them.

Importing is most of a command's time, and the tests run them by the thousand. A fork has its own
variables, folder and pipes, and goes through the real entry point. The forms without options are
cheap, so they are always started afresh, as is whatever `machine.call` or `machine.start` runs.
"""

import functools
import gc
import importlib
import json
import os
import select
import signal
import subprocess
import sys
import threading
import time
import traceback

COMMANDS = "bazel bazelrc devices doctor exclusions exec merge pytest report status tags"
_USED_LATER = """filelock platformdirs accelshard.bazel.driver.run accelshard.cli.shard_output
    accelshard.devices.discovery accelshard.shards.run accelshard.wrapper.attempt"""
# Only a new process obeys these. PYTHONPATH is meant for tests, and accelshard ignores it.
_READ_AT_START = ("PYTHON", "LANG", "LC_", "LD_PRELOAD")


def can_run(arguments, environ):
    names = environ.keys() - {"PYTHONPATH"}
    needs_a_start = "input" in names or any(name.startswith(_READ_AT_START) for name in names)
    is_known = arguments and arguments[0] in COMMANDS.split() and arguments[:2] != ("exec", "--")
    return is_known and not needs_a_start


@functools.cache
def _server_of(_thread):
    """It ends with the tests, when its input closes."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-I", __file__], env={}, text=True, **pipes)


def run(command, environ, folder):
    server = _server_of(threading.get_ident())
    print(json.dumps([command, environ, str(folder)]), file=server.stdin, flush=True)
    return subprocess.CompletedProcess(command, *json.loads(server.stdout.readline()))


def _serve():
    for name in [*(f"accelshard.cli.{name}" for name in COMMANDS.split()), *_USED_LATER.split()]:
        importlib.import_module(name)
    gc.freeze()  # or a fork's collections would copy every page
    for request in sys.stdin:
        pipes = os.pipe(), os.pipe()
        if not (pid := os.fork()):
            _become(*json.loads(request), pipes)
        texts = _read_all(pipes, pid)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        print(json.dumps([status, *texts]), flush=True)


def _read_all(pipes, pid):
    for _, inlet in pipes:
        os.close(inlet)
    output = {outlet: b"" for outlet, _ in pipes}
    unfinished = list(output)
    deadline = time.monotonic() + 600  # only a failing test takes this long
    while unfinished and (left := deadline - time.monotonic()) > 0:
        for outlet in select.select(unfinished, [], [], left)[0]:
            output[outlet] += (chunk := os.read(outlet, 1 << 16))
            if not chunk:
                unfinished.remove(outlet)
    if unfinished:
        os.kill(pid, signal.SIGKILL)
    for outlet in output:
        os.close(outlet)
    return map(os.fsdecode, output.values())


def _become(command, environ, folder, pipes):
    status = 1
    try:
        from accelshard.__main__ import main
        from accelshard.wrapper import launch

        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        for stream, (outlet, inlet) in enumerate(pipes, 1):
            os.dup2(inlet, stream)
            os.close(inlet)
            os.close(outlet)
        os.chdir(folder)
        os.environ.update(environ)
        launch.original_environment = environ.copy  # /proc would give the server's
        time.tzset()
        sys.argv = command
        main()
    except SystemExit as reason:
        status = reason.code or 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


if __name__ == "__main__":
    _serve()
