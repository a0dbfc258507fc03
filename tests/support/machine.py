"""Running accelshard as a user does, on a host that the test describes."""

import contextlib
import functools
import json
import os
import re
import select
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

from support import preloaded, stand_ins

ROOT = Path(__file__).parents[2]
ACCELSHARD = str(Path(sys.executable).with_name("accelshard"))
PATIENCE = 120  # only a failing test waits this long
PRINT_ENVIRONMENT = ["env", "-0"]
_PLUGINS = ROOT / "tests/support/plugins"
_QUICK_EXIT = {"PYTHONPATH": str(_PLUGINS), "PYTEST_PLUGINS": "quick_exit"}


@functools.cache
def _prepare_quick_start():
    """Anew in each run, since a package may have been upgraded."""
    subprocess.run([sys.executable, "-I", _PLUGINS / "sitecustomize.py"], check=True)


def eventually(condition):
    """For states that send no event."""
    deadline = time.monotonic() + PATIENCE
    while True:
        asked = time.monotonic()
        if value := condition():
            return value
        now = time.monotonic()
        assert now < deadline, "the condition never held"
        # Asking may start a process, which would take a core from what we wait for.
        time.sleep(min(0.02 + 2 * (now - asked), 1))


def read_line(stream):
    line = b""
    while not line.endswith(b"\n"):
        assert select.select([stream], [], [], PATIENCE)[0], f"no more than {line!r} came"
        if not (byte := os.read(stream.fileno(), 1)):
            break
        line += byte
    return line.decode().strip()


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def assert_refused(result, *words, status=125):
    assert result.returncode == status, result.stderr
    assert result.stdout == ""
    [line] = result.stderr.splitlines()
    assert line.startswith("accelshard: ")
    for word in words:
        assert word in line


class Holder:
    """A test that says what it was shown, then keeps its lease until it is told to end."""

    COMMAND = ("sh", "-c", 'echo "$$ $CUDA_VISIBLE_DEVICES"; read _; exit 0')

    def __init__(self, process):
        self.process = process

    def granted(self):
        pid, _, self.mask = read_line(self.process.stdout).partition(" ")
        assert pid, self.process.stderr.read()
        self.test_pid = int(pid)
        return self

    def queued(self):
        self.line = read_line(self.process.stderr)
        assert "waiting for" in self.line
        return self

    def variables(self):
        """Its test's environment. A run that is given it is inside the lease."""
        entries = Path(f"/proc/{self.test_pid}/environ").read_text().split("\0")
        return dict(entry.split("=", 1) for entry in entries if entry)

    def release(self):
        self.process.stdin.close()
        self.process.wait(PATIENCE)


class Machine:
    def __init__(self, folder, state, libraries):
        self.folder = folder
        self.state = state
        self.libraries = libraries  # a function, since most tests need no compiler
        self.cwd = folder / "project"
        self.sysroot = folder / "sysroot"
        self.driver = folder / "driver"
        for path in (self.cwd, self.sysroot / "dev", self.driver):
            path.mkdir(parents=True)
        self.env = {
            "PATH": f"{Path(sys.executable).parent}:/usr/local/bin:/usr/bin:/bin",
            "HOME": str(folder),
            "ACCELSHARD_STATE_DIR": str(state),
            "ACCELSHARD_SYSROOT": str(self.sysroot),
        }
        self._started = []

    def simulate(self, spec, slots=None):
        self.env["ACCELSHARD_SIMULATE"] = spec
        if slots:
            self.env["ACCELSHARD_SLOTS_PER_DEVICE"] = str(slots)
        return self

    def nvidia(self, *gpus, **driver):
        """Install a stand-in NVML with these GPUs. Gives their UUIDs."""
        self.env["LD_LIBRARY_PATH"] = str(self.driver)
        return stand_ins.install_nvml(self.libraries(), self.driver, gpus, driver)

    def amdsmi(self, *gpus, **driver):
        self.env["ROCM_PATH"] = str(self.driver)
        stand_ins.install_amdsmi(self.libraries(), self.driver, gpus, driver)

    def runtime(self, name, *devices, **driver):
        """Install a stand-in for `cuda`, `hip` or `ze` with these devices."""
        self.env["ROCM_PATH" if name == "hip" else "LD_LIBRARY_PATH"] = str(self.driver)
        stand_ins.install_runtime(self.libraries(), self.driver, name, devices, driver)

    def drm(self):
        self.env["LD_PRELOAD"] = str(self.libraries() / "drm.so")

    def load_no_plugins(self):
        """A pytest loads none of those installed unless it is told to, and so starts sooner."""
        _prepare_quick_start()
        self.env |= _QUICK_EXIT | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}

    def load_plugins(self, *modules):
        """A pytest loads only ours, xdist and these."""
        self.load_no_plugins()
        self.env["PYTEST_PLUGINS"] += ",".join(
            ["", "accelshard.pytest_plugin", "xdist.plugin", *modules]
        )

    def load_installed_plugins(self):
        """A pytest loads all those installed, but otherwise starts and ends as quickly."""
        self.load_no_plugins()
        del self.env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"]

    def autoload_plugins(self):
        """A pytest finds its plugins as a user's does. A machine begins like this."""
        for name in (*_QUICK_EXIT, "PYTEST_DISABLE_PLUGIN_AUTOLOAD"):
            self.env.pop(name, None)

    def use_package_index(self):
        """Let pip find the settings that it has outside the test."""
        settings = re.compile(r"HOME$|PIP_|SSL_|REQUESTS_|(?i:(https?|no)_proxy)")
        self.env |= {name: value for name, value in os.environ.items() if settings.match(name)}

    def discoveries(self):
        return (self.driver / "calls").stat().st_size

    def write(self, name, text, mode=0o644):
        path = self.cwd / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"))
        path.chmod(mode)
        return path

    def _environment(self, variables):
        environ = self.env | variables
        if "quick_exit" in environ.get("PYTEST_PLUGINS", ""):  # rewriting takes a tenth of a start
            environ["PYTEST_ADDOPTS"] = f"--assert=plain {environ.get('PYTEST_ADDOPTS', '')}"
        return environ

    def call(self, *command, input="", **variables):
        return subprocess.run(
            list(map(str, command)),
            env=self._environment(variables),
            cwd=self.cwd,
            input=input,
            capture_output=True,
            errors="surrogateescape",
            timeout=5 * PATIENCE,
        )

    def run(self, *arguments, **variables):
        if preloaded.can_run(arguments, environ := self._environment(variables)):
            return preloaded.run([ACCELSHARD, *map(str, arguments)], environ, self.cwd)
        return self.call(ACCELSHARD, *arguments, **variables)

    def ok(self, *arguments, **variables):
        result = self.run(*arguments, **variables)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def spawn(self, *command, **variables):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = subprocess.Popen(
            command, env=self._environment(variables), cwd=self.cwd, start_new_session=True, **pipes
        )
        self._started.append(process)
        return process

    def start(self, *arguments, **variables):
        return self.spawn(ACCELSHARD, *arguments, **variables)

    def request(self, *options, **variables):
        return Holder(self.start("exec", *options, "--", *Holder.COMMAND, **variables))

    def hold(self, *options, **variables):
        return self.request(*options, **variables).granted()

    def environment(self, *options, **variables):
        """What a test sees."""
        output = self.ok("exec", *options, "--", *PRINT_ENVIRONMENT, **variables)
        return dict(entry.split("=", 1) for entry in output.split("\0") if entry)

    def mask(self, *options, **variables):
        return self.environment(*options, **variables).get("CUDA_VISIBLE_DEVICES")

    def is_full(self, *options, **variables):
        result = self.run("exec", "--wait", "0", *options, "--", "true", **variables)
        assert result.returncode in (0, 75), result.stderr
        return result.returncode == 75

    def devices(self, *options, **variables):
        return json.loads(self.ok("devices", "--json", *options, **variables))["devices"]

    def usable(self, **variables):
        return [device["index"] for device in self.devices(**variables) if device["usable"]]

    def status(self):
        return json.loads(self.ok("status", "--json"))

    def runs(self):
        return json.loads(self.ok("report", "--format", "json"))["runs"]

    def stop_all(self):
        for process in self._started:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
            with contextlib.suppress(BrokenPipeError), process:
                pass
