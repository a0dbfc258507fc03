"""Runs accelshard's commands that only inspect, in forks of a process that has imported them.

Importing is nine tenths of their time, and the tests call them by the thousand. A fork has its
own variables, folder and streams, and goes through the real entry point.
"""

import functools
import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback

COMMANDS = ("bazelrc", "devices", "doctor", "exclusions", "report", "status", "tags")
# Only a new process obeys these. PYTHONPATH is meant for tests, and accelshard ignores it.
_READ_AT_START = ("PYTHON", "LANG", "LC_", "LD_PRELOAD")
_lock = threading.Lock()


def can_run(arguments, environ):
    needs_a_start = any(name.startswith(_READ_AT_START) for name in environ.keys() - {"PYTHONPATH"})
    return bool(arguments) and arguments[0] in COMMANDS and not needs_a_start


@functools.cache
def _server():
    """It ends with the tests, when its input closes."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-I", __file__], env={}, text=True, **pipes)


def run(command, environ, folder):
    with _lock:
        server = _server()
        print(json.dumps([command, environ, str(folder)]), file=server.stdin, flush=True)
        return subprocess.CompletedProcess(command, *json.loads(server.stdout.readline()))


def _serve():
    from accelshard.__main__ import main

    for name in COMMANDS:
        importlib.import_module(f"accelshard.cli.{name}")
    for request in sys.stdin:
        with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as errors:
            if not (pid := os.fork()):
                signal.alarm(600)  # only a failing test takes this long
                _become(main, *json.loads(request), out, errors)
            status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            texts = [os.fsdecode(os.pread(file.fileno(), 1 << 28, 0)) for file in (out, errors)]
        print(json.dumps([status, *texts]), flush=True)


def _become(main, command, environ, folder, out, errors):
    status = 1
    try:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(out.fileno(), 1)
        os.dup2(errors.fileno(), 2)
        os.chdir(folder)
        os.environ.update(environ)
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
